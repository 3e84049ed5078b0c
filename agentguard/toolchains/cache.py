"""Caches the tools' answers until a program, a variable or a config file changes."""

import contextlib
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from agentguard.toolchains.host_env import HostEnv, UnusableSettingError
from agentguard.util import atomic

VERSION = 1
# A shim can lead to another release with no change that a key would show.
KEEP = 7 * 24 * 3600
KEEP_FAILURE = 60
_IN_MEMORY = 64
_MAY_BE_SECRET = re.compile(r"[@?]")

Answer = dict[str, str]


class _Stored(msgspec.Struct):
    version: int
    expires: float
    answer: Answer


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    expires: float = 0
    answer: Answer = field(default_factory=dict)
    failure: str | None = None


_slots: dict[str, _Slot] = {}


def stamp(path: str) -> tuple[int, ...]:
    """Return the stat fields that change with a file, or () if it cannot be found."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(
    outside: HostEnv, question: str, files: Iterable[str], env: Mapping[str, str], ask: Callable[[], Answer]
) -> Answer:
    """Return the cached answer, or call `ask`, only once for concurrent callers.

    `files` and `env` must be all that the answer depends on.
    """
    facts = [question, {path: stamp(path) for path in files}, outside.variables(), sorted(env.items())]
    path = f"{outside.cache_dir}/{question}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]}.json"
    if len(_slots) >= _IN_MEMORY and path not in _slots:
        _slots.clear()
    slot = _slots.setdefault(path, _Slot())
    with slot.lock:
        if slot.expires < time.time():
            try:
                if not (stored := _load(path)):
                    stored = _Stored(VERSION, time.time() + KEEP, ask())
                    # The file's name is a hash of the variables, against which a password could be guessed.
                    if not any(map(_MAY_BE_SECRET.search, (*stored.answer.values(), *env.values()))):
                        _save(path, stored)
                slot.expires, slot.answer, slot.failure = stored.expires, stored.answer, None
            except UnusableSettingError as error:
                slot.expires, slot.failure = time.time() + KEEP_FAILURE, str(error)
        if slot.failure:
            raise UnusableSettingError(slot.failure)
        return slot.answer


def _load(path: str) -> _Stored | None:
    try:
        with open(path, "rb") as file:
            stored = msgspec.json.decode(file.read(), type=_Stored)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return stored if stored.version == VERSION and stored.expires > time.time() else None


def _save(path: str, stored: _Stored) -> None:
    folder = os.path.dirname(path)
    with contextlib.suppress(OSError):
        atomic.replace(path, msgspec.json.encode(stored))
        for entry in list(os.scandir(folder)):
            if ".json" in entry.name and entry.stat().st_mtime < time.time() - KEEP:
                os.unlink(entry.path)
