"""Finds the ignored paths of which a task gets private copies."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from agentguard.gate.protected_paths import Patterns, Rule
from agentguard.git.command import Git
from agentguard.git.unchanged_files import UnchangedFiles, unchanged_files
from agentguard.git.working_copy import first_link, folders_of, ignored_roots
from agentguard.guest.copy_ignored import is_output


def carried(user: Git, patterns: Iterable[str]) -> list[str]:
    """List the ignored paths that `filesystem.carry` names, leaving out those inside others."""
    return ignored_and_carried(user, patterns)[1]


def ignored_and_carried(user: Git, patterns: Iterable[str], *, always: bool = False) -> tuple[list[str], list[str]]:
    """List the ignored paths, and those that are carried. With no pattern, git runs for `.env`, DVC or `always`."""
    wanted = Patterns(Rule(pattern, "carried") for pattern in patterns)
    if not (wanted.rules or always) and not any(
        name.startswith((".env", ".dvc")) for name in os.listdir(user.directory)
    ):
        return [], []
    roots = set(ignored := ignored_roots(user))
    found = set(filter(wanted.reason, roots))
    # git does not look into an ignored directory, so a path inside one is found by its name alone.
    for path in (re.sub(r"\\(.)", r"\1", pattern.strip("/")) for pattern, _ in wanted.rules):
        real = first_link(user.directory, path) == path and os.path.lexists(os.path.join(user.directory, path))
        if real and roots.intersection(folders_of(path)):
            found.add(path)
    return ignored, outermost(found)


def outermost(found: set[str]) -> list[str]:
    """List the paths that are not inside another."""
    return sorted(path for path in found if not found.intersection(folders_of(path)))


def source_times(user: Git, base: str, patterns: Iterable[str], carried_paths: Iterable[str]) -> UnchangedFiles | None:
    """Return the times with which carried build output stays fresh. With no such output, ask git nothing."""
    named = Patterns(Rule(pattern, "carried") for pattern in patterns)
    output = (path for path in carried_paths if named.reason(path) and not os.path.basename(path).startswith(".env"))
    return unchanged_files(user, base) if any(is_output(one, f"{user.directory}/{one}") for one in output) else None


def unmatched(flags: Mapping[str, Any], carried_paths: list[str]) -> list[str]:
    """Return a notice for each `--carry` that has brought nothing."""

    def brings(pattern: str) -> bool:
        wanted, path = Patterns([Rule(pattern, "carried")]), pattern.strip("/")
        return any(wanted.reason(one) or one in folders_of(path) for one in carried_paths)

    return [
        f"--carry {pattern.strip('/')} names nothing that git ignores. Uncommitted files come with --dirty."
        for pattern in flags.get("filesystem", {}).get("carry", ())
        if not brings(pattern)
    ]


def interpreters(root: str, carried_paths: Iterable[str]) -> list[str]:
    """List the Python interpreters that the carried virtual environments link to."""
    found = []
    for path in (os.path.join(root, folder, "bin/python") for folder in carried_paths):
        step = path
        for _ in range(8):
            if step.startswith(root + "/") and os.path.islink(step):
                step = os.path.normpath(os.path.join(os.path.dirname(step), os.readlink(step)))
        found += [step] if step != path else []
    return found
