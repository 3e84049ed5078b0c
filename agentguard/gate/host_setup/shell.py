"""Splits shell text into simple commands. It errs towards finding too many, and expands only what is certain."""

import functools
import re
import shlex
from collections.abc import Iterator, Mapping

# Stands for the value of a variable or a substitution that is not known.
UNKNOWN = "\ue000"

_TOP_LEVEL = re.compile(r"(?:\$\(|`)\s*(?:git rev-parse --show-toplevel|pwd)[^()`]*[)`]")
_GIT_DIR = re.compile(r"(?:\$\(|`)\s*git rev-parse --(?:absolute-git|git|git-common)-dir[^()`]*[)`]")
_SCRIPT_DIR = re.compile(
    r"""(?:\$\(|`)\s*dirname (?:-- )?"?\$\{?(?:0|BASH_SOURCE)[^()`]*[)`]|\$\{0(?:%/\*|:[Aa:]*h)\}"""
)
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|`([^`]*)`")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=]([^{}]*))?[^{}]*\}")
_PATH_ARRAY = re.compile(r"\b(f?path)\+?=\(([^()]*)\)")  # zsh's
_OPERATORS = ";&|()"
_MAX_NESTING = 8
_MAX_WORD = 8192
_MAX_CACHED = 16 * 1024


def simple_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each command, and of each command substitution."""
    return map(list, _parse_again(text)) if len(text) <= _MAX_CACHED else _parse(text)


@functools.lru_cache(128)
def _parse_again(text: str) -> list[list[str]]:
    """Parse a text of which the result is kept, since each export reads the user's start-up files."""
    return list(_parse(text))


def _parse(text: str) -> Iterator[list[str]]:
    text = _PATH_ARRAY.sub(lambda found: f"{found[1].upper()}={':'.join(found[2].split())}", text)
    for whole in text.replace("\\\n", " ").split("\n"):
        if not (line := whole.strip()) or line.startswith("#"):
            continue
        line = _SCRIPT_DIR.sub("${SCRIPT_DIR}", _GIT_DIR.sub("${PWD}/.git", _TOP_LEVEL.sub("${PWD}", line)))
        for _ in range(_MAX_NESTING):
            for found in _SUBSTITUTION.finditer(line):
                yield from _split(found[1] or found[2] or "")
            line = _SUBSTITUTION.sub(UNKNOWN, line)
        yield from _split(line)


def _split(line: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # a quotation that spans lines
        tokens = re.findall(r"""[;&|()]+|[^\s;&|()"']+""", line)
    words: list[str] = []
    for token in (*tokens, ";"):
        if token.strip(_OPERATORS) or not token:
            words.append(token)
        elif words:
            yield words
            words = []


def expand(word: str, variables: Mapping[str, str]) -> str:
    """Replace variables and a leading tilde."""
    word = re.sub(r"(?:^|(?<=[=:]))~(?=/|$)", "${HOME}", word)

    def value(found: re.Match[str]) -> str:
        default = found[3] and _VARIABLE.sub(value, found[3])
        return variables.get(found[1] or found[2]) or default or UNKNOWN

    return _VARIABLE.sub(value, word)[:_MAX_WORD]
