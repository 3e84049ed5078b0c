"""Compares requests, ignoring volatile ids and times, and describes where they differ."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import parse_qsl

from agentguard.proxy.recording.format import Request

_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?(?: ?(?:Z|UTC|GMT|[+-]\d\d:?\d\d))?"
_DAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DATE = rf"\d{{4}}-\d\d-\d\d(?:[T ](?:{_CLOCK}|\d\d-\d\d-\d\d))?"
_STAMP = rf"{_DATE}|[12]\d{{9}}(?:\d{{3}}){{0,3}}(?:\.\d+)?"
_WRITTEN = rf"{_DAY}(?:\d\d? {_MONTH} \d{{4}}|{_MONTH} +\d\d?(?:, \d{{4}}| {_CLOCK}(?: \d{{4}})?)|{_MONTH} \d{{4}})"
_LASTED = r"\d{1,9}(?:\.\d{1,9})? ?(?:[mn]?s|secs?|seconds?)"
_ID = rf"{_UUID}|[0-9a-f]{{6,64}}"
# What agents tell their models of the task and the machine.
_SETTING = r"agentguard/[\w.-]+|tmp/tmp[\w.]{6,12}|OS Version: .*|token count: \d+|cch=\w+"


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![0-9A-Za-z])(?:{pattern})(?![0-9A-Za-z])")


_IN_TEXT = _words(f"{_UUID}|{_STAMP}|{_WRITTEN}|{_CLOCK}|{_LASTED}|{_ID}|{_SETTING}")
_IN_URL = _words(f"{_UUID}|{_STAMP}")  # there, a hash or a number names what is wanted
_IN_PATH = _words(f"{_UUID}|{_DATE}")  # and so does one that looks like a Unix time
_IDS = _words(_ID)
_VOLATILE_NAME = re.compile(
    r"_|nonce|(?:.*[_-])?(?:(?:request|trace|span|idempotency)[_-]?(?:id|key)|timestamp|duration|elapsed)(?:_?ms)?",
    re.IGNORECASE,
)
_ANY = "<volatile>"
_ABSENT = object()
_SHOWN = 60  # characters of each side of a difference


def _steady(value: Any, name: str = "") -> Any:
    """Replace the volatile ids and times in a JSON value with a constant."""
    if isinstance(value, dict):
        return {key: _steady(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_steady(item) for item in value]
    if _VOLATILE_NAME.fullmatch(name):
        return _ANY
    text = str(value)
    if isinstance(value, str) and not value.isdigit():
        return _IN_TEXT.sub(_ANY, value)
    return _ANY if _IN_URL.fullmatch(text) else value


def form(request: Request) -> dict[str, Any]:
    """Return the normalized fields by which a request is matched."""
    place, _, query = request.url.partition("?")
    parameters: dict[str, list[str]] = {}
    for name, value in parse_qsl(query, keep_blank_values=True, errors="surrogateescape"):
        parameters.setdefault(name, []).append(_ANY if _VOLATILE_NAME.fullmatch(name) else _IN_URL.sub(_ANY, value))
    try:
        body = _steady(json.loads(request.text))
    except (ValueError, RecursionError):
        body = {"sha256": request.sha256} if request.sha256 else _steady(request.text)
    return {
        "method": request.method,
        "url": _IN_PATH.sub(_ANY, place),
        "query": parameters,
        "headers": request.headers,
        "body": None if request.unread else body,
    }


def digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def exactly(request: Request) -> bytes:
    """Return a digest of the URL and the body's text, volatile parts included."""
    return digest([request.url, request.text])


def renamed(recorded: Request, now: Request) -> dict[bytes, bytes]:
    """Map the recorded request's ids to the new ones, for a response that repeats them, such as a commit's id."""
    old, new = (_IDS.findall(f"{one.url} {one.text}") for one in (recorded, now))
    pairs = set(zip(old, new, strict=True)) if len(old) == len(new) else set()
    return {
        before.encode(): after.encode()
        for before, after in pairs
        if len(before) == len(after) and not before.isdigit() and not before.isalpha() and before not in new
    }


def differences(recorded: Any, now: Any, where: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and both values of each difference between two JSON values."""
    if isinstance(recorded, dict) and isinstance(now, dict):
        for key in recorded | now:
            yield from differences(recorded.get(key, _ABSENT), now.get(key, _ABSENT), f"{where}.{key}".lstrip("."))
    elif isinstance(recorded, list) and isinstance(now, list):
        for index in range(max(len(recorded), len(now))):
            one, other = (items[index] if index < len(items) else _ABSENT for items in (recorded, now))
            yield from differences(one, other, f"{where}[{index}]")
    elif recorded != now:
        yield where, recorded, now


def _in_common(texts: Sequence[str]) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071  they are not paths


def distance(recorded: dict[str, Any], now: dict[str, Any]) -> tuple[int, int]:
    """Return a sort key for nearness: how many values differ, and then how early."""
    found = [(str(one), str(other)) for _, one, other in differences(recorded, now)]
    return len(found), -sum(_in_common(pair) for pair in found)


def describe(recorded: dict[str, Any], now: dict[str, Any], most: int = 3) -> str:
    found = list(differences(recorded, now))
    more = [f"{len(found) - most} more differences"] if len(found) > most else []
    return "; ".join([*(_one(*difference) for difference in found[:most]), *more])


def _one(where: str, recorded: Any, now: Any) -> str:
    texts = ["nothing" if value is _ABSENT else json.dumps(value) for value in (recorded, now)]
    start = max(0, _in_common(texts) - _SHOWN // 3) if max(map(len, texts)) > _SHOWN else 0
    was, new = ("..." * bool(start) + t[start : start + _SHOWN] + "..." * (len(t) > start + _SHOWN) for t in texts)
    return f"{where[:100]} was {was} and is now {new}"
