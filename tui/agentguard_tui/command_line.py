"""Splits what is typed into a Command field. After an agent's name and flags, the rest is one prompt, as typed."""

import os
import re
import shlex
from typing import NamedTuple

from agentguard.errors import AgentGuardError


class _Syntax(NamedTuple):
    """What an agent's `--help` says, as words separated by spaces. Any other flag takes one value."""

    switches: str  # flags that take no value, or whose value is the prompt
    commands: str = ""  # subcommands with one argument at most, so more words make a sentence
    groups: str = ""  # subcommands with subcommands or many arguments
    prompting: str = ""  # subcommands that take a prompt
    lists: str = ""  # flags that take all the words after them
    prompt_flags: str = ""  # if a bare argument is no prompt: the flags that take one, the first of which is added


AGENTS = {
    "claude": _Syntax(
        switches="-p --print -c --continue --verbose --bare --brief --chrome --no-chrome --ide --fork-session --bg"
        " --background --tmux --restricted --safe-mode --strict-mcp-config --disable-slash-commands"
        " --no-session-persistence --include-partial-messages --include-hook-events --replay-user-messages"
        " --dangerously-skip-permissions --allow-dangerously-skip-permissions",
        commands="agents attach doctor gateway import install logs purge respawn rm setup-token stop kill ultrareview"
        " update upgrade",
        groups="auth auto-mode mcp plugin plugins",
        lists="--add-dir --allowedTools --allowed-tools --disallowedTools --disallowed-tools --tools --betas --file"
        " --mcp-config",
    ),
    "codex": _Syntax(
        switches="--oss --search --json --yolo --full-auto --last --all --uncommitted --ephemeral --trust --worktree"
        " --strict-config --no-alt-screen --no-daemon --approve-for-me --skip-git-repo-check --ignore-user-config"
        " --ignore-rules --dangerously-bypass-approvals-and-sandbox --dangerously-bypass-hook-trust",
        commands="agents login logout completion update doctor archive unarchive delete apply help",
        groups="mcp plugin app-server exec-server remote-control sandbox features",
        prompting="exec e review resume fork",
        lists="-i --image",
    ),
    "gemini": _Syntax(
        switches="-p --prompt -i --prompt-interactive -y --yolo -s --sandbox -d --debug",
        groups="mcp extensions skills hooks",
        lists="-e --extensions --include-directories --allowed-tools",
    ),
    "opencode": _Syntax(
        switches="--prompt -c --continue --fork --share --print-logs",
        commands="models serve web stats export import attach upgrade",
        groups="auth agent mcp session github debug",
        prompting="run",
        lists="-f --file",
        prompt_flags="--prompt",
    ),
    "copilot": _Syntax(
        switches="-i --interactive -p --prompt -s --silent --continue --yolo --allow-all --allow-all-tools",
        commands="help login update version init",
        groups="mcp plugin",
        lists="--allow-tool --deny-tool --allow-url --deny-url",
        prompt_flags="--interactive -i -p --prompt",
    ),
    "aider": _Syntax(
        switches="-m --message --msg --yes --yes-always --architect --no-auto-commits --no-git --verbose",
        prompt_flags="--message -m --msg",
    ),
}
_WORD = re.compile(r"""\s*((?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+)(?=\s|$)""")
_SESSION_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def split(line: str) -> list[str]:
    """Return the command's arguments. Any program but an agent is split as a shell would."""
    words, rest = _take([], line)
    if words and (syntax := AGENTS.get(os.path.basename(words[0]))):
        words, rest = _take_options(syntax, words, rest)
        if _is_prompt(syntax, words, rest):
            return _append_prompt(syntax, words, rest)
    try:
        return words + shlex.split(rest)
    except ValueError as error:
        raise AgentGuardError(f"cannot read the command: {str(error).lower()}.", "Quote it as for a shell.") from None


def with_prompt(line: str, prompt: str) -> list[str]:
    """Return the arguments for a line that names one of AGENTS, and a prompt. It follows any that the line has."""
    words, rest = _take([], line)
    words, rest = _take_options(syntax := AGENTS[os.path.basename(words[0])], words, rest)
    if _is_prompt(syntax, words, rest):
        return _append_prompt(syntax, words, f"{rest}\n\n{prompt}")
    if rest and not any(word in syntax.lists.split() for word in words) and not syntax.prompt_flags:
        raise AgentGuardError(f"the command has {rest}, so there is no place for a prompt.", "Leave one of them out.")
    words = split(line)
    words += ["--"] if rest and not syntax.prompt_flags and "--" not in words else []
    # After a space, a prompt is neither a flag nor a subcommand.
    is_word = prompt.startswith("-") or prompt in f"{syntax.commands} {syntax.groups} {syntax.prompting}".split()
    return _append_prompt(syntax, words, f" {prompt}" if is_word else prompt)


def _append_prompt(syntax: _Syntax, words: list[str], prompt: str) -> list[str]:
    has_place = not syntax.prompt_flags or set(words) & {*f"{syntax.prompt_flags} {syntax.prompting}".split()}
    return [*words, *([] if has_place else syntax.prompt_flags.split()[:1]), prompt]


def _take(words: list[str], rest: str) -> tuple[list[str], str]:
    """Move one word from the text to the list, unless it has an open quote."""
    if not (word := _WORD.match(rest)):
        return words, rest.strip()
    return [*words, *shlex.split(word[1])], rest[word.end() :].strip()


def _take_options(syntax: _Syntax, words: list[str], rest: str) -> tuple[list[str], str]:
    """Move flags with their values, and subcommands that take a prompt, to the list."""
    while rest and words[-1] not in ("--", *syntax.lists.split()):
        first = rest.split()[0]
        is_command = first in syntax.prompting.split() and words[-1] not in ("-p", "--prompt", "review")
        if not (first.startswith("-") or is_command or _SESSION_ID.fullmatch(first)) or not _WORD.match(rest):
            break
        words, rest = _take(words, rest)
        takes_none = first in ("--", *syntax.switches.split(), *syntax.lists.split()) or "=" in first
        if first.startswith("-") and not takes_none and not rest.startswith("-"):
            words, rest = _take(words, rest)
    return words, rest


def _is_prompt(syntax: _Syntax, words: list[str], rest: str) -> bool:
    if not rest or words[-1] in syntax.lists.split() or (rest.startswith("-") and words[-1] != "--"):
        return False
    first, *others = rest.split()
    if rest[0] in "'\"" and (quoted := _take([], rest))[0]:
        return bool(quoted[1]) and not quoted[1].startswith("-")  # else the user has quoted the prompt
    if words[-1] in ("--", "-p", "--print", *syntax.prompting.split(), *syntax.prompt_flags.split()):
        return True
    if first in syntax.groups.split():
        return False
    if first in syntax.commands.split():
        return len(others) > 1 and not any(word.startswith("-") for word in others[:2])
    # The bare arguments of these agents are files or a directory.
    return not syntax.prompt_flags or (bool(others) and not re.search(r"[./]", first) and others[0][0] != "-")
