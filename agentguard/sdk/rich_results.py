"""Decodes the rich results that an interpreter has sent. A format that is not what it claims to be is dropped."""

import binascii
import json
import math
from typing import Any

from agentguard.sdk.results import RichResult

MAX_DEPTH = 64  # of JSON; serializers recurse

_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}


def _portable(value: Any, depth: int = 0) -> Any:
    """Return JSON that any serializer takes: null for NaN and infinity, and no lone surrogate."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {_portable(key): _portable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_portable(item, depth + 1) for item in value]
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _decoded(form: str, data: str) -> Any:
    if form in _SIGNATURES:
        if not (image := binascii.a2b_base64(data)).startswith(_SIGNATURES[form]):
            raise ValueError(f"it is not a {form.upper()} file")
        return image
    return _portable(json.loads(data)) if form == "json" else data


def decode(sent: list[dict[str, str]]) -> tuple[list[RichResult], list[str]]:
    """Return the results, and a line for each format that was dropped."""
    results, dropped = [], []
    for formats in sent:
        kept = {}
        for form, data in formats.items():
            try:
                kept[form] = _decoded(form, data)
            except (ValueError, RecursionError) as error:
                dropped.append(f"[agentguard: left out a result's {form}: {error}]\n")
        results.append(RichResult(**kept))
    return results, dropped
