"""The daemon's end of a stream of frames. It is asynchronous, and does not trust its peer."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from agentguard.protocol import frames


class ChannelClosedError(Exception):
    """The peer has gone, or sent something that is not a frame within the limit."""


class Frames:
    """Reads frames of up to `limit` bytes from a stream."""

    def __init__(self, reader: asyncio.StreamReader, *, limit: int) -> None:
        self._reader = reader
        self._limit = limit

    async def receive(self) -> tuple[int, bytes]:
        try:
            kind, length = frames.HEADER.unpack(await self._reader.readexactly(frames.HEADER.size))
            if length > self._limit:
                raise ChannelClosedError(f"a frame of {length} bytes is over the limit of {self._limit}")
            return kind, await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, OSError) as error:
            raise ChannelClosedError("the connection ended") from error

    async def receive_message(self) -> dict[str, Any]:
        kind, payload = await self.receive()
        if kind != frames.MESSAGE:
            raise ChannelClosedError("data came where a message was due")
        return parse(payload)


class Channel(Frames):
    """Reads and writes frames on an asyncio stream."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, limit: int) -> None:
        super().__init__(reader, limit=limit)
        self._writer = writer

    def send(self, kind: int, payload: bytes) -> None:
        self._write(frames.frame(kind, payload))

    def send_message(self, fields: Mapping[str, object]) -> None:
        self._write(frames.message(fields))

    def _write(self, data: bytes) -> None:
        # A peer that has gone is noticed by whoever reads.
        if not self.closed:
            self._writer.write(data)

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    @property
    def backlog(self) -> int:
        """Return the number of bytes that are still in the write buffer."""
        return 0 if self.closed else self._writer.transport.get_write_buffer_size()

    async def drain(self) -> None:
        try:
            await self._writer.drain()
        except OSError as error:
            raise ChannelClosedError("the connection ended") from error

    def close(self) -> None:
        """Close the connection once the write buffer has been flushed."""
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()


def parse(payload: bytes) -> dict[str, Any]:
    """Parse a message as a JSON object, or raise ChannelClosedError."""
    try:
        fields = json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise ChannelClosedError("a message is not JSON") from error
    if not isinstance(fields, dict):
        raise ChannelClosedError("a message is not an object")
    return fields


def decode(payload: bytes, kinds: object) -> Any:
    """Parse a guest's message as one of the types in `kinds`, or raise ChannelClosedError."""
    try:
        return msgspec.convert(parse(payload), kinds)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ChannelClosedError(f"the guest sent a bad message: {str(error)[:200]}") from None
