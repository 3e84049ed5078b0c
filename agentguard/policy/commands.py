"""Which programs a policy lets a task start. It matches text, so it guards against mistakes and is no boundary."""

import os
import shlex
from collections.abc import Sequence

from agentguard.policy import globs
from agentguard.policy.schema import CommandsPolicy
from agentguard.policy.verdicts import Question, Verdict


def has_rules(commands: CommandsPolicy) -> bool:
    return bool(commands.ask or commands.deny) or commands.unknown != "allow"


def _first_match(patterns: Sequence[str], lines: Sequence[str]) -> str | None:
    """Return the first pattern that matches any of the lines. `git *` also covers a bare `git`."""
    for pattern in patterns:
        if any(globs.fits(pattern, line) or line == pattern.removesuffix(" *") for line in lines):
            return pattern
    return None


def line_of(path: str, argv: Sequence[str]) -> str:
    """Format a command as a shell line, with the program's name and not its directory."""
    by_descriptor = not path or path.startswith(("/proc/self/", "/dev/fd/"))
    return shlex.join([os.path.basename(argv[0] if by_descriptor and argv else path), *argv[1:]])


def decide(commands: CommandsPolicy, path: str, argv: Sequence[str], *, whole: bool) -> Verdict:
    """Return the verdict on a command. `whole` is false if its arguments were not read in full.

    `deny` comes first, then an entry of `allow` that is the exact command, then `ask`, and then `allow`.
    """
    line = line_of(path, argv)
    spellings = [line, " ".join([path, *map(shlex.quote, argv[1:])])]
    # The caller chooses argv[0], so it is enough to refuse a program, but not to allow it.
    every = [*spellings, line_of("", argv)]
    if pattern := _first_match(commands.deny, every):
        return Verdict("deny", f"commands.deny has {pattern}", "take it out of commands.deny")
    if whole and line in commands.allow:
        return Verdict("allow", "commands.allow has it")
    if pattern := _first_match(commands.ask, every):
        verdict = Verdict("ask", f"commands.ask has {pattern}")
    elif pattern := _first_match(commands.allow, spellings):
        return Verdict("allow", f"commands.allow has {pattern}")
    else:
        verdict = Verdict(commands.unknown, "commands.allow lacks it", "add it to commands.allow", unknown=True)
    if verdict.action == "ask" and not whole:
        return Verdict("deny", f"{verdict.reason}, and its arguments cannot be shown whole")
    # Without the directory: after a no, a shell tries the next one on PATH.
    question = Question("command", line, "", "It runs inside the sandbox, with the task's rights.")
    if "*" not in line:
        question = question._replace(covers="this very command, each time", grant={"allow": [line]}, table="commands")
    return verdict._replace(question=question)
