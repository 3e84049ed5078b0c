"""Reads JSON with comments and trailing commas, as VS Code and most agents do."""

import json
import re
from typing import Any

# A string is matched so that it is passed over.
_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?\*/|(/\*.*)", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])", re.DOTALL)
_TOKEN = re.compile(_STRING + r"(\s*:)?|[][{}]", re.DOTALL)


def _blanked(match: re.Match[str]) -> str:
    return match[0] if match.lastindex else re.sub(r"[^\n]", " ", match[0])


def _plain(text: str) -> str:
    """Put spaces in place of comments and trailing commas, so that all else keeps its line and column."""
    return _LAST_COMMA.sub(_blanked, _COMMENT.sub(_blanked, text))


def loads(text: str) -> Any:
    """Parse a document, or raise what `json.loads` does. One with only comments is an empty object."""
    try:
        return json.loads(text)  # many times quicker, and most files need no more
    except ValueError:
        return json.loads(plain, strict=False) if (plain := _plain(text)).strip() else {}


def line_of(text: str, keys: tuple[str, ...]) -> int:
    """Return the line on which a valid document last has this path of keys, or else 1."""
    path: list[str | None] = []
    found = 0
    for token in _TOKEN.finditer(_plain(text)):
        if token[2]:
            path[-1] = json.loads(token[1], strict=False)
            found = token.start() if len(path) == len(keys) and tuple(path) == keys else found
        elif not token[1]:
            path.append(None) if token[0] in "[{" else path.pop()
    return text.count("\n", 0, found) + 1
