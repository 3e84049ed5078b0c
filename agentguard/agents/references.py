"""Finds the paths that an agent's instructions, settings and scripts name. Nothing here reads the disk."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

DOCUMENTS = (".md", ".mdc", ".markdown", ".mdx", ".rst")
SCRIPTS = (
    *(".sh", ".bash", ".zsh", ".fish", ".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".tsx", ".rb", ".pl", ".php"),
    *(".lua", ".jq", ".awk", ".nu"),
)

_CODE = re.compile(r"^ {0,3}(`{3,}|~{3,}).*?(?:^ {0,3}\1|\Z)|`[^`\n]*`", re.MULTILINE | re.DOTALL)
_IMPORT = re.compile(r"(?<![^\s(*_\ufeff])@((?:\\ |[^\s\\#]){1,1000})")
_IN_HOME = r"/((?:[\w.@+-]+/)*[\w.@+-]*\w)"
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-((?:[^{}]|\{\w+\})*))?\}|\$(\w+)|\{env:(\w+)\}")
_TOP_LEVEL = re.compile(r"\$\(git rev-parse --show-toplevel[^)]*\)")
_OUTPUT = re.compile(r">>?\s*(?:\"[^\"]*\"|[^\s;|&]+)")
_SEPARATORS = re.compile(r"[\s;|&<>()=`\"']+")
_FILE_VALUE = re.compile(r"\{file:([^}]+)\}")
_COMMAND_KEY = re.compile(r"command|bash|\w+Command|(lint|test)-cmd")
_NAME = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_RELATIVE = re.compile(r"(?<![\w.])\.\.?/[\w./-]*\w")


class Command(NamedTuple):
    """A command that settings have the agent run."""

    key: tuple[str, ...]  # of the table that holds it
    line: str
    arguments: tuple[str, ...]
    directory: str


def imports(text: str) -> list[str]:
    """List the paths of a Markdown text's `@path` imports, which do not count inside code."""
    if "@" not in text:
        return []
    found = (path.replace("\\ ", " ").rstrip(".,;:!?)*") for path in _IMPORT.findall(_CODE.sub("", text)))
    return list(dict.fromkeys(path for path in found if path and "\0" not in path))


def in_home(text: str, home: str) -> list[str]:
    """List the paths below HOME that a text mentions, relative to it."""
    found: list[str] = []
    for start in ("~", "$HOME", "${HOME}", '$HOME"', home):
        found += re.findall(re.escape(start) + _IN_HOME, text) if f"{start}/" in text else ()
    return list(dict.fromkeys(found))


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Fill in the variables that are known, and the defaults of the others."""

    def value(found: re.Match[str]) -> str:
        name = found[1] or found[3] or found[4]
        return variables.get(name) or (found[0] if found[2] is None else expand(found[2], variables))

    return _VARIABLE.sub(value, _TOP_LEVEL.sub("${CLAUDE_PROJECT_DIR}", text))


def commands(value: Any, key: tuple[str, ...] = ()) -> Iterator[Command]:
    """Yield the commands in settings, at any depth: hooks, servers, status lines. Disabled ones are passed over."""
    if isinstance(value, list):
        for item in value:
            yield from commands(item, key)
    elif isinstance(value, dict) and value.get("enabled", True) and not value.get("disabled"):
        for name, item in value.items():
            if _COMMAND_KEY.fullmatch(str(name)) and (given := _strings(item)):
                rest = (*given[1:], *_strings(value.get("args")))
                yield Command(key or (str(name),), given[0], rest, "".join(_strings(value.get("cwd"))))
            else:
                yield from commands(item, (*key, str(name)))


def words(command: Command, variables: Mapping[str, str]) -> list[str]:
    """Split a command into the words that may be paths. What it writes to is not among them."""
    found: list[str] = []
    for word in (expand(one, variables) for one in (*_split(_OUTPUT.sub("", command.line)), *command.arguments)):
        parts = _SEPARATORS.split(_OUTPUT.sub("", word))  # it may be a line for `sh -c`, or `--option=PATH`
        found += [word, *parts] if len(parts) > 1 else [word]
    whole = [expand(command.line, variables)] if " " in command.line else []  # a server's program is not quoted
    return [word.removeprefix("file://") for word in (*whole, *found) if word and "\0" not in word]


def file_values(value: Any) -> Iterator[str]:
    """Yield the path of each `{file:PATH}` in settings."""
    if isinstance(value, str):
        yield from _FILE_VALUE.findall(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from file_values(item)


def names_in(script: str) -> set[str]:
    """Return the words by which a script may name a file beside it, or a module."""
    whole = set(_NAME.findall(script))
    return whole | {part for name in whole if "." in name for part in name.split(".")}


def relative_paths(script: str) -> list[str]:
    return list(dict.fromkeys(_RELATIVE.findall(script)))


def _strings(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line) if '"' in line or "'" in line or "\\" in line else line.split()
    except ValueError:
        return line.split()
