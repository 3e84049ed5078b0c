"""JSON by the C code of the standard library, without its package, which is slow to import.

That code has no fixed interface, so where it does not work as expected, the package is taken after all.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn


class _Defaults:
    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_int, parse_float, parse_constant = int, float, float


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"{type(value).__name__} has no form in JSON")


def _codec() -> tuple[Callable[[object], str], Callable[[str], Any]]:
    try:
        code = __import__("_json")
        scan = code.make_scanner(_Defaults)
        write = code.make_encoder(None, _refuse, code.encode_basestring_ascii, None, ": ", ", ", False, False, True)
        if scan("".join(write({"a": [1]}, 0)), 0)[0] == {"a": [1]}:
            return lambda value: "".join(write(value, 0)), lambda text: scan(text, 0)[0]
    except (ImportError, AttributeError, TypeError):
        pass
    import json

    return json.dumps, json.loads


_dumps, _loads = _codec()


def encode(value: object) -> bytes:
    return _dumps(value).encode()


def decode(data: bytes) -> Any:
    """Only for what `encode` has made."""
    return _loads(data.decode())
