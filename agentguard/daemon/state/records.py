"""Encodes a task's record and its frozen part, and keeps a copy of each in the task's directory.

The database and the copy hold the same text: the fields, `version`, and `saved`, the time of writing in nanoseconds.
"""

import contextlib
import json
import os
import time
from typing import Any, TypeVar

import msgspec

from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.util import atomic

FORMAT = 1

_FILES: dict[type, str] = {Task: "record.json", TaskConfig: "frozen.json"}
_T = TypeVar("_T", Task, TaskConfig)


def encode(value: Task | TaskConfig) -> str:
    # The standard library's JSON, since a path need not be UTF-8 and only this one can carry it.
    return json.dumps({"version": FORMAT, "saved": time.time_ns(), **msgspec.to_builtins(value)})


def decode(text: str, kind: type[_T]) -> _T:
    return msgspec.convert(json.loads(text), kind)


def decode_if_sound(text: str | None, kind: type[_T]) -> _T | None:
    """Decode a record, or return None if it is missing or damaged."""
    try:
        return decode(text, kind) if text else None
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None


def saved_at(text: str) -> int:
    """Return when a sound text was written, or 0 if by a release that kept no copies."""
    saved: Any = json.loads(text).get("saved")
    return saved if isinstance(saved, int) else 0


def write_copy(directory: str, kind: type[Task | TaskConfig], text: str) -> None:
    """Write the copy, or leave none: an earlier one would pass for the present state.

    The earlier one goes first, since ext4 flushes a file that is renamed over another.
    """
    path = os.path.join(directory, _FILES[kind])
    with contextlib.suppress(OSError):
        os.unlink(path)
    with contextlib.suppress(OSError):
        atomic.replace(path, text.encode())


def read_copy(directory: str, kind: type[Task | TaskConfig]) -> str | None:
    """Return the copy's text, unless it is missing, is not JSON or has another format."""
    try:
        with open(os.path.join(directory, _FILES[kind]), encoding="utf-8") as file:
            text = file.read()
        return text if json.loads(text)["version"] == FORMAT else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
