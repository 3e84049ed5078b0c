"""An agent's settings file as a table: reading it, choosing from it, merging and writing it."""

import fnmatch
import json
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from agentguard.policy.agent import SETTINGS_FORMATS, SettingsFilter
from agentguard.util import jsonc

Table = dict[str, Any]

_LIST = "[]"  # the key under which a file that is one list is handled
_MAX_DEPTH = 40
_MAX_VALUES = 1_000_000  # YAML's aliases can make a small file stand for any number


class SettingsFormatError(Exception):
    """A settings file cannot be used. The message is a clause, and quotes nothing: the file may hold a secret."""


def _format(path: str) -> str:
    return SETTINGS_FORMATS[os.path.splitext(path)[1]]


def parse(path: str, content: bytes) -> Table:
    kind = _format(path)
    try:
        text = content.decode("utf-8-sig")
        if kind == "JSON":
            document = jsonc.loads(text)
        else:
            document = tomllib.loads(text) if kind == "TOML" else msgspec.yaml.decode(text) or {}
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise SettingsFormatError(f"it is not valid {kind}") from None
    if kind == "YAML" and isinstance(document, list):
        document = {_LIST: document}
    if not isinstance(document, dict):
        raise SettingsFormatError("it is not a table of settings")
    _check_size(document)
    return document


def _check_size(document: Table) -> None:
    level: list[Any] = [document]
    for _ in range(_MAX_DEPTH):
        inner = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        if sum(map(len, inner)) > _MAX_VALUES:
            break
        if not (level := [value for values in inner for value in values]):
            return
    raise SettingsFormatError("it is nested too deeply")


def render(path: str, document: Table) -> str:
    if _format(path) == "JSON":
        return json.dumps(document, indent=2) + "\n"
    if _format(path) == "YAML":
        return os.fsdecode(msgspec.yaml.encode(document.get(_LIST, document)))
    import tomlkit

    return tomlkit.dumps(document)


def merge(below: Table, above: Table) -> Table:
    merged = dict(below)
    for name, value in above.items():
        both = isinstance(value, dict) and isinstance(below.get(name), dict)
        merged[name] = merge(below[name], value) if both else value
    return merged


def _find(document: Table, keys: Iterable[str], places: Mapping[str, str]) -> Iterator[tuple[list[str], Table]]:
    """Yield the key path of each value that a dotted key matches, and the table that holds it."""

    def below(table: Table, parts: list[str], way: list[str]) -> Iterator[tuple[list[str], Table]]:
        place = places.get(parts[0].removeprefix("${").removesuffix("}")) if parts[0].startswith("$") else None
        for name in list(table):
            if name == place if place else fnmatch.fnmatchcase(str(name), parts[0]):
                if len(parts) == 1:
                    yield [*way, name], table
                elif isinstance(table[name], dict):
                    yield from below(table[name], parts[1:], [*way, name])

    for key in keys:
        yield from below(document, key.split("."), [])


def select(document: Table, rules: SettingsFilter, places: Mapping[str, str], dropped: list[str]) -> Table:
    """Filter a document by `rules`, and append to `dropped` the keys that `rules.drop` removed."""
    if rules.keep:
        kept: Table = {}
        for way, table in _find(document, rules.keep, places):
            value = table[way[-1]]
            for name in reversed(way):
                value = {name: value}
            kept = merge(kept, value)
        document = kept
    for way, table in _find(document, rules.private, places):
        del table[way[-1]]
    for way, table in _find(document, rules.drop, places):
        del table[way[-1]]
        dropped.append(".".join(map(str, way)))
    return document


def servers(document: Table, rules: SettingsFilter, places: Mapping[str, str]) -> Iterator[tuple[str, object]]:
    """Yield the name and the settings of each enabled MCP server."""
    for way, table in _find(document, (f"{key}.*" for key in rules.servers), places):
        if isinstance(server := table[way[-1]], dict) and server.get("enabled", True) and not server.get("disabled"):
            yield way[-1], server


def values(document: Any, keys: Iterable[str]) -> Iterator[Any]:
    """Yield the values at dotted keys, in which `*` stands for any name, or any item of a list."""
    for key in keys:
        level = [document]
        for part in key.split("."):
            level = [item for value in level for item in _below(value, part)]
        yield from level


def _below(value: Any, part: str) -> list[Any]:
    if isinstance(value, dict):
        return [item for name, item in value.items() if part in ("*", name)]
    return value if isinstance(value, list) and part == "*" else []


def strings(document: Table, keys: Iterable[str]) -> Iterator[str]:
    """Yield the strings at dotted keys, and those in the lists there."""
    for value in values(document, keys):
        yield from (item for item in (value if isinstance(value, list) else [value]) if item and isinstance(item, str))


def extend(below: Table, above: Table) -> Table:
    """Merge two tables, joining the lists and the texts that both have."""
    merged = dict(below)
    for name, value in above.items():
        old = below.get(name)
        if isinstance(value, dict) and isinstance(old, dict):
            merged[name] = extend(old, value)
        elif isinstance(value, list) and old:
            merged[name] = [*(old if isinstance(old, list) else [old]), *value]
        else:
            merged[name] = f"{old}\n\n{value}" if isinstance(value, str) and isinstance(old, str) else value
    return merged
