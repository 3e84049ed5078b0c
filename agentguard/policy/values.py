"""Parsers and checks for policy values. A check raises ValueError, with advice as its text."""

import os
import re
from typing import Any

from msgspec import Struct, json

from agentguard.util.durations import NUMBER
from agentguard.util.durations import seconds as seconds

_SIZE_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    name: 1024**power
    for power, (decimal, binary) in enumerate(
        (("kilo", "kibi"), ("mega", "mebi"), ("giga", "gibi"), ("tera", "tebi")), start=1
    )
    for name in (
        *(decimal[0] + ending for ending in ("", "b", "i", "ib")),
        *(prefix + ending for prefix in (decimal, binary) for ending in ("byte", "bytes")),
    )
}


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of a policy's tables: frozen, and with no unknown keys."""


def as_table(section: Section) -> Any:
    """Convert a section to plain dicts and lists, as a file would have it."""
    return json.decode(json.encode(section))


def size(text: str) -> int:
    """Read a size in bytes. Each unit is 1024 of the one before, however it is spelled."""
    match = re.fullmatch(rf"({NUMBER})\s*([a-z]+)", text.strip().lower())
    if not match or not 1024 <= (count := float(match[1]) * _SIZE_UNITS.get(match[2], 0)) < 1 << 60:
        raise ValueError("write a size with its unit, such as 500M or 8G")
    return int(count)


def share(text: str, whole: int) -> int:
    """Read a size, or a percentage of `whole`, in bytes."""
    if not text.rstrip().endswith("%"):
        return size(text)
    if not (match := re.fullmatch(rf"({NUMBER})\s*%", text.strip())) or not 1 <= float(match[1]) <= 100:
        raise ValueError("write a percentage from 1% to 100%, or a size such as 8G")
    return int(whole * float(match[1]) // 100)


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def host_path(text: str) -> None:
    if not (text.startswith(("/", "~/")) or text == "~"):
        raise ValueError("start it with / or ~/")


def relative_path(text: str) -> None:
    if {"", ".", ".."} & set(text.split("/")):
        raise ValueError("write a relative path without . or .. in it")


def tree_pattern(text: str) -> None:
    relative_path(text.strip("/"))
    if re.search(r"(?<!\\)[\[{]|^!", text):
        raise ValueError(
            "only *, ** and ? are wildcards; list each form, or put a backslash before a literal [, { or !"
        )


def variable(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError("a variable's name has letters, digits and underscores")


def variable_pattern(text: str) -> None:
    variable(text.removesuffix("*"))
