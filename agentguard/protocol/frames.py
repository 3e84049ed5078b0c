"""The frame format in which the client, the daemon and the guest talk over one byte stream.

A frame is a kind (1 byte), a length (4 bytes, big-endian) and a payload. A MESSAGE is a JSON object;
the other kinds are raw bytes. No descriptor is ever passed, so any stream will do, a VM's too.
"""

from __future__ import annotations

import _json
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
STREAM = 6  # a frame of a `mux.NestedMux`: for exec streams, and for requests while the command runs

# In a task's history: what the guest needs to check out each submodule, parents first.
SUBMODULES = "submodules.json"
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
DAMAGED = "any commits: the worktree's git directory is damaged"  # an entry in an export's `left` list
LEFTOVER_SUBJECT = "Save work left uncommitted"
TITLED_LEFTOVER_BODY = "agentguard made this commit of the work that the task left uncommitted."

HEADER = struct.Struct("!BI")
CHUNK = 64 * 1024  # a pipe's capacity

INPUT_WINDOW = 8  # the pieces of input that may be in flight; the guest acknowledges each one
MAX_CODE_BYTES = 1_000_000
MAX_RESULTS = 50  # rich ones, of one call
MAX_RESULT_CHARACTERS = 10_000_000  # of them all
MAX_FILE_BYTES = 100_000_000
MAX_MEMORY_BYTES = 128 * 1024  # of one changed file of an agent's memory or instructions
MAX_MEMORY_FILES = 200


def frame(kind: int, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def _refuse_value(value: object) -> None:
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


# What json.dumps calls. Importing json takes 9 ms, which the command line spends only once its request is on its way.
_encode = _json.make_encoder(None, _refuse_value, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True)


def message(fields: Mapping[str, object]) -> bytes:
    return frame(MESSAGE, "".join(_encode(fields, 0)).encode())


def write_all(fd: int, data: bytes) -> None:
    """Write everything, also to a descriptor that another program has made non-blocking."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            import select

            select.select([], [fd], [])


class FrameTooLargeError(ValueError):
    """A frame's header names a length that is over the reader's limit."""


class FrameDecoder:
    """Splits a byte stream into frames of up to `limit` bytes. It does no I/O."""

    def __init__(self, limit: int = 2**32) -> None:
        self._limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    @property
    def pending(self) -> int:
        """Return the number of bytes that have been fed, and not yet yielded in a frame."""
        return len(self._buffer)

    def __bytes__(self) -> bytes:
        """Return the pending bytes, for another decoder to go on from."""
        return bytes(self._buffer)

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Yield and consume the complete frames. Raise FrameTooLargeError as soon as such a frame's header is in."""
        buffer = self._buffer
        while len(buffer) >= HEADER.size:
            kind, length = HEADER.unpack_from(buffer)
            if length > self._limit:
                raise FrameTooLargeError(f"a frame of {length} bytes is over the limit of {self._limit}")
            if len(buffer) < (end := HEADER.size + length):
                return
            payload = bytes(buffer[HEADER.size : end])
            del buffer[:end]
            yield kind, payload


class BlockingChannel:
    """A blocking stream of frames to a trusted peer, which is the daemon."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._decoder = FrameDecoder()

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
        self._decoder.feed(data)

    @property
    def has_unread(self) -> bool:
        return bool(self._decoder.pending)

    def buffered(self) -> Iterator[tuple[int, bytes]]:
        """Yield and consume the complete frames in the buffer."""
        return iter(self._decoder)

    def receive(self) -> tuple[int, bytes]:
        while True:
            for found in self.buffered():
                return found
            self.fill()

    def receive_message(self) -> dict[str, Any]:
        """Return the next message, skipping other frames."""
        import json

        while True:
            kind, payload = self.receive()
            if kind == MESSAGE:
                fields: dict[str, Any] = json.loads(payload)
                return fields


def is_leftover(subject: str, body: str) -> bool:
    """Tell whether a commit's message is that of the work that a task left uncommitted."""
    return subject == LEFTOVER_SUBJECT or body.strip() == TITLED_LEFTOVER_BODY
