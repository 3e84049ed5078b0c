"""The format of a record, and appending one."""

import contextlib
import datetime
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentguard.protocol import frames

FORMAT = 1
MAX_LINE = 1024 * 1024
OWN_KEYS = frozenset({"v", "seq", "time", "task", "event", "prev", "hash"})

_HASH_START, _HASH_END = b',"hash":"', b'"}\n'
_SUFFIX = len(_HASH_START) + 64 + len(_HASH_END)


class ChainHead(NamedTuple):
    """The end of a log: its record count, last hash and size."""

    records: int
    hash: str
    size: int  # of the file, in bytes

    @classmethod
    def of_empty(cls, path: str) -> "ChainHead":
        """Return an empty log's head. It hashes the file's name, so that one log cannot pass for another."""
        return cls(0, digest(os.fsencode(os.path.basename(path))), 0)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read(line: bytes) -> dict[str, Any] | None:
    """Parse a record. Return None unless the line is whole and its hash is that of its bytes before `,"hash"`."""
    content = line[:-_SUFFIX]
    if line[-_SUFFIX:] != _HASH_START + digest(content).encode() + _HASH_END:
        return None
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("seq"), int) else None


def records(path: str, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each whole record of a file, with the offset of its end. A missing file has none."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(start)
        for line in iter(lambda: file.readline(MAX_LINE), b""):
            if record := read(line):
                yield record, file.tell()


def follows(record: dict[str, Any], head: ChainHead) -> bool:
    return (record["seq"], record.get("prev")) == (head.records + 1, head.hash)


class Log:
    """An audit log that is open for appending. Its methods raise OSError."""

    def __init__(self, path: str, task: str, head: ChainHead) -> None:
        """Open a log at the last saved `head`. The chain goes on from there even if the file has been truncated."""
        self.head = head
        self._task = task
        self._fd = os.open(path, os.O_CREAT | os.O_RDWR | os.O_APPEND, 0o600)
        try:
            self._catch_up()
        except OSError:
            self.close()
            raise

    def _catch_up(self) -> None:
        """Advance the head over records written since it was saved, and close off a torn last line."""
        size, line = os.fstat(self._fd).st_size, b""
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(self.head.size)
            for line in iter(lambda: file.readline(MAX_LINE), b""):
                if (record := read(line)) and follows(record, self.head):
                    self.head = ChainHead(record["seq"], record["hash"], file.tell())
        self.head = self.head._replace(size=size)
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            self._write(b"\n")
            if (record := read(line + b"\n")) and follows(record, self.head):
                self.head = ChainHead(record["seq"], record["hash"], self.head.size)  # it lacked only the newline
            elif line:
                self.append("torn", {"line": digest(line + b"\n")})

    def _write(self, data: bytes) -> None:
        try:
            frames.write_all(self._fd, data)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self.head.size)
            raise
        self.head = self.head._replace(size=self.head.size + len(data))

    def append(self, event: str, fields: dict[str, Any], time: str | None = None) -> bytes:
        time, number = time or now(), self.head.records + 1
        record = {"v": FORMAT, "seq": number, "time": time, "task": self._task, "event": event}
        content = json.dumps({**record, **fields, "prev": self.head.hash}, separators=(",", ":")).encode()[:-1]
        if len(content) + _SUFFIX > MAX_LINE:
            return self.append(event, {"too_long": len(content), "sha256": digest(content)})
        own = digest(content)
        self._write(line := content + _HASH_START + own.encode() + _HASH_END)
        self.head = ChainHead(number, own, self.head.size)
        return line

    def close(self) -> None:
        os.close(self._fd)
