"""Reads and validates one layer of policy, with errors that name the key and the fix."""

import codecs
import difflib
import functools
import hashlib
import math
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect

from agentguard.errors import AgentGuardError
from agentguard.policy.key_checks import CHECKS, NEVER_QUOTED
from agentguard.policy.schema import FORMAT, Policy
from agentguard.util import installation

MAX_BYTES = 1024 * 1024
FLAGS = "the command line"

_SCHEMA = inspect.type_info(Policy)
_TOML_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class Layer:
    """The validated values of one policy file, or of the flags."""

    origin: str
    values: dict[str, Any]
    digest: str = ""  # the SHA-256 of the file that it was read from

    @property
    def name(self) -> str:
        return self.origin.rpartition("/")[2].removesuffix(".toml")


def read(path: str) -> Layer | None:
    """Read the layer in a file. Return None if there is no such file."""
    try:
        with installation.open_file(path) as file:
            content = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise AgentGuardError(f"cannot read {path}: {error.strerror}.", "Make it a readable file.") from None
    return parse(path, content)


def encoding_of(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"


@functools.lru_cache(maxsize=32)
def parse(origin: str, content: bytes) -> Layer:
    if len(content) > MAX_BYTES:
        raise AgentGuardError(f"{origin} is larger than {MAX_BYTES} bytes.", "Check that it is the right file.")
    try:
        values = tomllib.loads(content.decode(encoding_of(content)))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise AgentGuardError(f"{origin}: line {line} is not UTF-8.", "Save the file as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise AgentGuardError(f"{origin} is not valid TOML: {error}.", "Correct that line.") from None
    return Layer(origin, checked(origin, values).values, hashlib.sha256(content).hexdigest())


def checked(origin: str, values: dict[str, Any]) -> Layer:
    """Validate values against the schema, and return them as a layer."""
    if isinstance(version := values.get("version"), int) and version > FORMAT:
        raise AgentGuardError(f"{origin} has format {version}; this release reads {FORMAT}.", "Upgrade agentguard.")
    try:
        _check(values, _SCHEMA, "", "")
    except AgentGuardError as failure:
        raise AgentGuardError(f"{origin}: {failure.message}", failure.fix) from None
    return Layer(origin, values)


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def leaves(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not a table, with its dotted key."""
    for name, value in table.items():
        yield from leaves(value, join(prefix, name)) if isinstance(value, dict) else [(join(prefix, name), value)]


def _check(value: object, kind: inspect.Type, key: str, rule: str) -> None:
    """Validate a value. `key` is its name as written; `rule` is the same with `*` for the keys of free tables."""
    if isinstance(kind, inspect.UnionType):
        kind = next((option for option in kind.types if _fits(value, option)), kind.types[0])
    if not _fits(value, kind):
        found = _TOML_NAMES.get(type(value), "a number" if isinstance(value, int | float) else "a date")
        if isinstance(kind, inspect.LiteralType):
            found = msgspec.json.encode(value).decode()
        elif isinstance(kind, inspect.IntType | inspect.FloatType) and type(value) in (int, float):
            found = str(value)
        raise AgentGuardError(f"{key} cannot be {found}.", f"Make it {_describe(kind)}.")
    if isinstance(value, dict):
        for name, item in value.items():
            if isinstance(kind, inspect.DictType):
                _check_text(name, key, f"{rule}.<key>")
                _check(item, kind.value_type, join(key, name), f"{rule}.*")
            elif isinstance(kind, inspect.StructType):
                _check(item, _field(kind, key, name), join(key, name), join(rule, name))
        for field in kind.fields if isinstance(kind, inspect.StructType) else ():
            if field.required and field.encode_name not in value:
                raise AgentGuardError(f"{key} has no {field.encode_name}.", f"Add it, as {_describe(field.type)}.")
    elif isinstance(value, list) and isinstance(kind, inspect.VarTupleType):
        for index, item in enumerate(value):
            _check(item, kind.item_type, f"{key}[{index}]", rule)
    elif isinstance(value, str):
        _check_text(value, key, rule)


def _check_text(text: str, key: str, rule: str) -> None:
    try:
        if "\0" in text:
            raise ValueError("take the NUL character out")
        if check := CHECKS.get(rule):
            check(text)
    except ValueError as error:
        shown = "the value" if rule in NEVER_QUOTED else repr(text)
        advice = str(error)
        raise AgentGuardError(f"{key}: {shown} is not valid.", f"{advice[:1].upper()}{advice[1:]}.") from None


def _fits(value: object, kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.LiteralType):
        return any(type(value) is type(option) and value == option for option in kind.values)
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        is_number = type(value) is int or (type(value) is float and isinstance(kind, inspect.FloatType))
        return is_number and isinstance(value, int | float) and (kind.ge or 0) <= value <= (kind.le or math.inf)
    return type(value) is _toml_type(kind)


def _toml_type(kind: inspect.Type) -> type:
    types: dict[type, type] = {
        inspect.StrType: str,
        inspect.BoolType: bool,
        inspect.VarTupleType: list,
        inspect.NoneType: type(None),
    }
    return types.get(type(kind), dict)


def _describe(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return " or ".join(msgspec.json.encode(option).decode() for option in kind.values)
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        least = f"{kind.ge or 0:f}".rstrip("0").rstrip(".")
        return f"a {'whole ' * isinstance(kind, inspect.IntType)}number from {least} to {kind.le}, without quotes"
    if isinstance(kind, inspect.VarTupleType) and isinstance(kind.item_type, inspect.StrType):
        return 'a list of strings, as in ["a", "b"]'
    if isinstance(kind, inspect.VarTupleType) and isinstance(kind.item_type, inspect.StructType):
        return "a list of tables: give each a heading in double brackets"
    return "a string, in quotes" if isinstance(kind, inspect.StrType) else _TOML_NAMES[_toml_type(kind)]


def _field(section: inspect.StructType, prefix: str, name: str) -> inspect.Type:
    fields = {field.encode_name: field.type for field in section.fields}
    if name in fields:
        return fields[name]
    unknown = f"unknown key {join(prefix, name)}."
    if close := difflib.get_close_matches(name.lower(), fields, n=1):
        raise AgentGuardError(unknown, f"The nearest valid key is {join(prefix, close[0])}.")
    if elsewhere := [key for key in _keys(_SCHEMA, "") if key.rpartition(".")[2] == name]:
        raise AgentGuardError(unknown, f"The nearest valid key is {elsewhere[0]}.")
    nearest = difflib.get_close_matches(name.lower(), fields, n=1, cutoff=0)[0]
    raise AgentGuardError(unknown, f"The nearest valid key is {join(prefix, nearest)}; all: {', '.join(fields)}.")


def _keys(kind: inspect.Type, prefix: str) -> Iterator[str]:
    if isinstance(kind, inspect.DictType):
        yield from _keys(kind.value_type, join(prefix, "NAME"))
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield join(prefix, field.encode_name)
            yield from _keys(field.type, join(prefix, field.encode_name))
