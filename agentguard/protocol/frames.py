"""The frame format in which the client, the daemon and the guest talk over one byte stream.

A frame is a kind (1 byte), a length (4 bytes, big-endian) and a payload. A MESSAGE is a JSON object;
the other kinds are raw bytes. No descriptor is ever passed, so any stream will do, a VM's too.
"""

from __future__ import annotations

import json
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

PROTOCOL = 1

MESSAGE = 0
STDIN = 1  # an empty one ends the input
STDOUT = 2
STDERR = 3
TERMINAL = 4  # what the command wrote to its pseudo-terminal
PACK = 5
RPC = 6  # a piece of a nested stream of frames: the answer to a request made while the command runs
EXEC_STREAM = 7  # an exec stream's number, then a piece of its nested stream of frames; an empty piece ends it

# In a task's history: what the guest needs to check out each submodule, parents first.
SUBMODULES = "submodules.json"
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
DAMAGED = "any commits: the worktree's git directory is damaged"  # an entry in an export's `left` list
LEFTOVER_SUBJECT = "Save work left uncommitted"

HEADER = struct.Struct("!BI")
CHUNK = 64 * 1024  # a pipe's capacity

EXEC_STREAM_NUMBER = struct.Struct("!I")
EXEC_STREAM_WINDOW = 1024 * 1024  # the bytes that an exec stream may send before the daemon grants more credit
INPUT_WINDOW = 8  # the pieces of input that may be in flight; the guest acknowledges each one
MAX_CODE_BYTES = 1_000_000
MAX_FILE_BYTES = 100_000_000


def frame(kind: int, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def message(fields: Mapping[str, object]) -> bytes:
    return frame(MESSAGE, json.dumps(fields).encode())


def write_all(fd: int, data: bytes) -> None:
    """Write everything, also to a descriptor that another program has made non-blocking."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            import select

            select.select([], [fd], [])


class BlockingChannel:
    """A blocking stream of frames to a trusted peer, which is the daemon."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._buffer = bytearray()

    def send(self, kind: int, payload: bytes) -> None:
        write_all(self.fd, frame(kind, payload))

    def send_message(self, **fields: object) -> None:
        write_all(self.fd, message(fields))

    def fill(self) -> None:
        """Read once into the buffer. Raise EOFError if the peer has gone."""
        try:
            data = os.read(self.fd, 4 * CHUNK)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data

    @property
    def has_unread(self) -> bool:
        return bool(self._buffer)

    def buffered(self) -> Iterator[tuple[int, bytes]]:
        """Yield and consume the complete frames in the buffer."""
        while len(self._buffer) >= HEADER.size:
            kind, length = HEADER.unpack_from(self._buffer)
            end = HEADER.size + length
            if len(self._buffer) < end:
                return
            payload = bytes(self._buffer[HEADER.size : end])
            del self._buffer[:end]
            yield kind, payload

    def receive(self) -> tuple[int, bytes]:
        while True:
            for found in self.buffered():
                return found
            self.fill()

    def receive_message(self) -> dict[str, Any]:
        """Return the next message, skipping other frames."""
        while True:
            kind, payload = self.receive()
            if kind == MESSAGE:
                fields: dict[str, Any] = json.loads(payload)
                return fields
