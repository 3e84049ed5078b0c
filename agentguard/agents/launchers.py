"""Finds the program that a command line runs, behind launchers such as `env`, `npx` and `uvx`."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple


class Program(NamedTuple):
    """The word of a command line that names the program. Its own arguments follow it."""

    position: int
    name: str


class _Launcher(NamedTuple):
    valued: str = ""  # its options that take the next word
    operands: int = 0  # before the program
    separated: bool = False  # it takes options from anywhere before `--`


_NPX = _Launcher("-p --package --registry --cache --prefix --userconfig -w --workspace")
_UV = _Launcher("--from -w --with --with-editable --with-requirements -p --python --index --index-url --project")
_SEPARATED = _Launcher(separated=True)
_LAUNCHERS = {
    "env": _Launcher("-u --unset -C --chdir -a --argv0"),
    "nice": _Launcher("-n --adjustment"),
    "ionice": _Launcher("-c --class -n --classdata"),
    "nohup": _Launcher(),
    "time": _Launcher("-f --format -o --output"),
    "stdbuf": _Launcher("-i -o -e"),
    "timeout": _Launcher("-k --kill-after -s --signal", operands=1),
    "node": _Launcher("-r --require --import"),
    "python": _Launcher("-W -X"),
    "pipx run": _Launcher("--spec --python --index-url --pip-args"),
    "direnv exec": _Launcher(operands=1),
    "volta run": _Launcher("--node --npm --env"),
    **dict.fromkeys(("npx", "pnpx", "bunx", "bun x", "pnpm dlx", "pnpm exec", "yarn dlx", "yarn exec"), _NPX),
    **dict.fromkeys(("uvx", "uv tool run", "uv run", "poetry run", "asdf exec"), _UV),
    **dict.fromkeys(("npm exec", "npm x", "mise exec", "mise x"), _SEPARATED),
}
# The packages and the files that hold an agent under another name than its command's.
_OTHER_NAMES = {
    "claude": r"@anthropic-ai/claude-code(/cli\.js|/bin/claude\.exe)?|claude/versions/[\d.]+",
    "codex": r"@openai/codex(/bin/codex\.js)?",
    "gemini": r"@google/gemini-cli(/bundle/gemini\.js|/dist/index\.js)?",
    "opencode": r"opencode-ai(/bin/opencode\.exe)?",
    "aider": r"aider-chat|aider\.main",
    "copilot": r"@github/copilot(/npm-loader\.js|/index\.js)?",
}
_OTHER_NAME = re.compile("(?:^|[/:])(?:{})$".format("|".join(f"(?P<{k}>{v})" for k, v in _OTHER_NAMES.items())))
_VERSION = re.compile(r"(?<=[\w\]])(?:@|[=~<>]=)[^/]*$")


def find(argv: Sequence[str]) -> Program:
    """Return the program that runs in the end. If that cannot be told, return the last launcher."""
    position = 0
    while (inner := _behind(argv, position)) is not None:
        position = inner
    word = _VERSION.sub("", argv[position]) if position else argv[position]
    other = _OTHER_NAME.search(word)
    return Program(position, str(other.lastgroup) if other else os.path.basename(word))


def _behind(argv: Sequence[str], position: int) -> int | None:
    """Return the position of what the launcher at `position` runs, or None if that is no launcher."""
    first = re.sub(r"^python[\d.]*$", "python", os.path.basename(argv[position]))
    for count in (3, 2, 1):
        words = (first, *argv[position + 1 : position + count])
        if launcher := _LAUNCHERS.get(" ".join(words)):
            break
    else:
        return None
    position, operands = position + len(words), launcher.operands
    if launcher.separated:
        position = argv.index("--", position) if "--" in argv[position:] else len(argv)
    while position < len(argv):
        word = argv[position]
        if word in ("-c", "--call", "-S", "--split-string", "--eval") and word not in launcher.valued.split():
            return None  # the rest is one string
        if word.startswith("-") or (first == "env" and "=" in word):
            position += 2 if word in launcher.valued.split() else 1
        elif operands:
            position, operands = position + 1, operands - 1
        else:
            return position
    return None
