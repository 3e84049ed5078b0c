"""What the sections of a policy are made of. A check raises ValueError, with advice as its text."""

import os
import re
from typing import Any

from msgspec import Struct, json


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


def as_table(section: Section) -> Any:
    """As a file would have it, with lists for its tuples."""
    return json.decode(json.encode(section))


def seconds(duration: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd]?)", duration)
    if not match or not float(match[1]):
        raise ValueError("write a duration such as 90s, 10m or 2h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([KMGT])(?:I?B)?", text.upper())
    if not match or not 1024 <= (count := float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1)) < 1 << 60:
        raise ValueError("write a size with its unit, such as 500M or 8G")
    return int(count)


def share(text: str, whole: int) -> int:
    """A size, or a percentage of `whole`."""
    if not text.endswith("%"):
        return size(text)
    if not re.fullmatch(r"([1-9][0-9]?|100)%", text):
        raise ValueError("write a percentage from 1% to 100%, or a size such as 8G")
    return whole * int(text[:-1]) // 100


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
