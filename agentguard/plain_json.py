"""JSON by the C code of the standard library, without its package, which is slow to import."""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


class _Defaults:
    strict = True
    object_hook = object_pairs_hook = None
    parse_int, parse_float, parse_constant = int, float, float


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"{type(value).__name__} has no form in JSON")


_code: Any = _json
_scan = _code.make_scanner(_Defaults)
_encode = _code.make_encoder(None, _refuse, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True)


def encode(value: object) -> bytes:
    return "".join(_encode(value, 0)).encode()


def decode(data: bytes) -> Any:
    """Only for what `encode` has made."""
    return _scan(data.decode(), 0)[0]
