"""Converts between JSON values and D-Bus values."""

import re
from collections.abc import Mapping
from typing import Any

from dbus_fast import Variant

# A bus drops whoever sends it one of these, and a sandbox can put both kinds into a path or a diff.
_FORBIDDEN = re.compile("[\0\ud800-\udfff]")


def text(value: str) -> str:
    """Escape the NULs and surrogates that a D-Bus string cannot hold."""
    return _FORBIDDEN.sub(lambda found: ascii(found[0])[1:-1], value)


def table(fields: Mapping[str, Any]) -> dict[str, Variant]:
    """Convert a mapping to an `a{sv}`. Keys whose value is None are left out, since D-Bus has no null."""
    return {text(key): _variant(value) for key, value in fields.items() if value is not None}


def _variant(value: Any) -> Variant:
    if isinstance(value, str):
        return Variant("s", text(value))
    if isinstance(value, Mapping):
        return Variant("a{sv}", table(value))
    if isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            return Variant("as", [text(item) for item in value])
        if all(isinstance(item, Mapping) for item in value):
            return Variant("aa{sv}", [table(item) for item in value])
        return Variant("av", [_variant(item) for item in value if item is not None])
    return Variant({bool: "b", int: "x", float: "d"}[type(value)], value)


def typed(signature: str, value: Any) -> Any:
    """Convert a value to a D-Bus argument of this signature."""
    if signature == "a{sv}":
        return table(value)
    if signature in ("as", "aa{sv}"):
        return [typed(signature[1:], item) for item in value]
    return text(value) if signature == "s" else value


def plain(value: Any) -> Any:
    """Unwrap all variants in a value."""
    if isinstance(value, Variant):
        return plain(value.value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
