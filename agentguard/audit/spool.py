"""The file through which a runner's audit records reach the daemon, so that none is lost while there is no daemon.

Only the daemon writes the log itself. Each line is a JSON array: the time, the event and its fields.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from agentguard.audit import chain
from agentguard.protocol import frames

# The events that come from a runner, and from nowhere else.
EVENTS = frozenset(
    {"alert", "command", "connection", "request", "traffic", "credential", "exec", "python", "javascript", "file"}
    | {"recorded", "replayed", "usage"}
)


class SpooledRecord(NamedTuple):
    """One line of a spool."""

    time: str
    event: str
    fields: dict[str, Any]


class SpoolWriter:
    """Appends records to a new spool."""

    def __init__(self, path: str) -> None:
        self.lost = 0  # records that did not fit on the disk
        self._fd = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600)
        self._size = 0

    def append(self, event: str, fields: dict[str, Any]) -> None:
        line = json.dumps([chain.now(), event, fields]).encode() + b"\n"
        try:
            frames.write_all(self._fd, line)
            self._size += len(line)
        except OSError:
            self.lost += 1
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)


class SpoolReader:
    """Reads a spool as it grows."""

    def __init__(self, path: str, skipped: int) -> None:
        """`skipped` is the number of its records that the log has already."""
        self._path, self._skipped, self._offset = path, skipped, 0

    def records(self) -> Iterator[SpooledRecord]:
        """Yield the new records. One counts as taken only when the next is asked for."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            while (line := file.readline(8 * chain.MAX_LINE)).endswith(b"\n"):
                if record := _parse(line):
                    if self._skipped:
                        self._skipped -= 1
                    else:
                        yield record
                self._offset += len(line)


def _parse(line: bytes) -> SpooledRecord | None:
    try:
        record = msgspec.convert(json.loads(line), SpooledRecord)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    return record if record.event in EVENTS and chain.OWN_KEYS.isdisjoint(record.fields) else None
