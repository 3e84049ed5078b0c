"""The daemon's or a runner's end of a stream of frames. It is asynchronous, and does not trust its peer."""

import asyncio
import json
import os
import socket
from collections.abc import Mapping
from typing import Any, cast

import msgspec

from agentguard.protocol import frames


class ChannelClosedError(Exception):
    """The peer has gone, or sent something that is not a frame within the limit."""


class Frames:
    """Reads frames of up to `limit` bytes from a stream."""

    def __init__(self, reader: asyncio.StreamReader, *, limit: int) -> None:
        self._reader = reader
        self._limit = limit
        self._header = b""  # kept here, so that a cancelled `receive` loses nothing

    async def receive(self) -> tuple[int, bytes]:
        try:
            self._header = self._header or await self._reader.readexactly(frames.HEADER.size)
            kind, length = frames.HEADER.unpack(self._header)
            if length > self._limit:
                raise ChannelClosedError(f"a frame of {length} bytes is over the limit of {self._limit}")
            payload = await self._reader.readexactly(length)
            self._header = b""
            return kind, payload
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

    @classmethod
    async def open(cls, fd: int, *, limit: int, unread: bytes = b"") -> "Channel":
        """Take over a Unix socket. `unread` is what an earlier owner has read from it and not used."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(4 * frames.CHUNK)
        reader.feed_data(unread)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.create_unix_connection(lambda: protocol, sock=socket.socket(fileno=fd))
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop), limit=limit)

    async def detach(self) -> tuple[int, bytes]:
        """Stop reading, and return a copy of the socket and the bytes that are unread, for another process to `open`.

        Nothing may be waiting in `receive`. Frames can still be sent, until the channel is closed.
        """
        await self.flush()
        self._reader.feed_eof()
        unread = self._header + await self._reader.read()
        cast(asyncio.Transport, self._writer.transport).pause_reading()
        return os.dup(self._writer.get_extra_info("socket").fileno()), unread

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

    async def flush(self) -> None:
        """Wait until the write buffer is empty."""
        if not self.closed:
            self._writer.transport.set_write_buffer_limits(0)
            await self.drain()
        if self.closed:
            raise ChannelClosedError("the connection ended")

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
