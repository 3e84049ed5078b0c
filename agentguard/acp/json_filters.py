"""The parts from which an allowlist of JSON is written.

A shape is a function from an untrusted value to the value that may pass. It raises ShapeError if nothing may.
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

Shape = Callable[[Any], Any]

MAX_ITEMS = 2000


class ShapeError(ValueError):
    """A value does not fit its shape."""


def _checked(fits: Callable[[Any], object]) -> Shape:
    def shape(value: Any) -> Any:
        if not fits(value):
            raise ShapeError
        return value

    return shape


def matching(pattern: str) -> Shape:
    compiled = re.compile(pattern)
    return _checked(lambda value: isinstance(value, str) and compiled.fullmatch(value))


def one_of(*words: str) -> Shape:
    return _checked(lambda value: value in words)


string = _checked(lambda value: isinstance(value, str))
boolean = _checked(lambda value: isinstance(value, bool))
count = _checked(lambda value: type(value) is int and 0 <= value < 2**32)
amount = _checked(lambda value: type(value) in (int, float) and 0 <= value < 2**53)
identifier = matching(r"[^\x00-\x1f\x7f-\x9f]{0,1024}")


def array(item: Shape) -> Shape:
    """Keep the items that fit, of the first MAX_ITEMS."""

    def shape(value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise ShapeError
        kept = []
        for one in value[:MAX_ITEMS]:
            with contextlib.suppress(ShapeError):
                kept.append(item(one))
        return kept

    return shape


def record(required: Mapping[str, Shape], /, **optional: Shape) -> Shape:
    """Keep the named keys of an object. An optional one that does not fit is left out."""

    def shape(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ShapeError
        kept = {key: field(value.get(key)) for key, field in required.items()}
        for key, field in optional.items():
            if value.get(key) is not None:
                with contextlib.suppress(ShapeError):
                    kept[key] = field(value[key])
        return kept

    return shape


def tagged(key: str, /, **kinds: Shape) -> Shape:
    """Choose an object's shape by its value for `key`."""
    tag = record({key: one_of(*kinds)})
    return lambda value: tag(value) | kinds[value[key]](value)


def either(first: Shape, second: Shape) -> Shape:
    def shape(value: Any) -> Any:
        try:
            return first(value)
        except ShapeError:
            return second(value)

    return shape
