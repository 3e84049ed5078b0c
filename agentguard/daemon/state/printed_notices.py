"""Remembers which notices each repository's runs have printed, so that each is printed once."""

import contextlib
import hashlib
import json
import os
from typing import Any

import msgspec

from agentguard.daemon.state.task import Task
from agentguard.util import atomic

_VERSION = 1
_MAX_KEPT = 1000  # for each repository; the oldest are printed again


class _Stored(msgspec.Struct):
    version: int = _VERSION
    printed: list[str] = []  # hashes


def _hash(item: object) -> str:
    return hashlib.sha256(json.dumps(msgspec.to_builtins(item)).encode()).hexdigest()[:32]


class PrintedNotices:
    """The notices and left-out items that have been printed for one task's repository."""

    def __init__(self, data_dir: str, task: Task) -> None:
        self._task, self._path = task, os.path.join(data_dir, "notices", f"{_hash(task.repository)}.json")
        try:
            with open(self._path, "rb") as file:
                self._stored = msgspec.json.decode(file.read(), type=_Stored)
        except (OSError, msgspec.DecodeError):
            self._stored = _Stored()

    def new(self) -> dict[str, Any]:
        """Return the task's `notices` and `left_out` without what has been printed before."""
        task, printed = self._task, set(self._stored.printed)
        return {
            "notices": [text for text in task.notices if text in task.run_notices or _hash(text) not in printed],
            "left_out": msgspec.to_builtins([item for item in task.left_out if _hash(item) not in printed]),
        }

    def record(self) -> None:
        """Record all of the task's as printed. If that fails they are printed again, which does no harm."""
        task, known = self._task, self._stored.printed
        standing = [*(text for text in task.notices if text not in task.run_notices), *task.left_out]
        added = [digest for digest in map(_hash, standing) if digest not in known]
        if added and self._stored.version == _VERSION:
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
                atomic.replace(self._path, msgspec.json.encode(_Stored(printed=[*known, *added][-_MAX_KEPT:])))
