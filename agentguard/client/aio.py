"""The asyncio client of the control socket. Connecting is left to the blocking client, in a thread."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

from agentguard.client import connection
from agentguard.client.connection import Connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames


class AsyncConnection:
    """Reads and writes a `Connection` without blocking the event loop."""

    def __init__(self, link: Connection) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()

    async def _ready(self, watch: Callable[..., object], forget: Callable[[int], object]) -> None:
        watch(self._link.fd, (event := asyncio.Event()).set)
        try:
            await event.wait()
        finally:
            forget(self._link.fd)

    async def receive(self) -> tuple[int, bytes]:
        """Return the next frame. Raise EOFError if the daemon has gone."""
        while not (frame := next(self._link.buffered(), None)):
            await self._ready(self._loop.add_reader, self._loop.remove_reader)
            with contextlib.suppress(BlockingIOError):
                self._link.fill()
        return frame

    async def write(self, data: bytes) -> None:
        """Send data. A daemon that has gone is noticed by the next read."""
        rest = memoryview(data)
        with contextlib.suppress(ConnectionError):
            while rest:
                try:
                    rest = rest[self._link.socket.send(rest, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
                except BlockingIOError:
                    await self._ready(self._loop.add_writer, self._loop.remove_writer)

    async def send_message(self, **fields: object) -> None:
        await self.write(frames.message(fields))

    async def _frame(self) -> tuple[int, bytes]:
        try:
            return await self.receive()
        except EOFError:
            raise connection.daemon_gone() from None

    async def answer(self) -> dict[str, Any]:
        """Receive the daemon's next message, and raise AgentGuardError if it reports an error."""
        return connection.checked((await self._frame())[1])

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the messages that come before the request's result."""
        while (event := await self.answer())["event"] != "result":
            yield event
            await asyncio.sleep(0)  # a flood must leave other tasks their turn

    async def data(self, limit: int) -> bytes:
        """Return the data that comes before the request's result. Stop reading once it is longer than `limit`."""
        data = bytearray()
        while len(data) <= limit:
            kind, payload = await self._frame()
            if kind == frames.MESSAGE:
                connection.checked(payload)
                break
            data += payload
        return bytes(data)


@contextlib.asynccontextmanager
async def request(begin: Callable[[], Connection]) -> AsyncIterator[AsyncConnection]:
    """Call `begin`, which sends a request and may have to start the daemon, and yield the connection."""
    try:
        link = await asyncio.to_thread(begin)
    except OSError as error:
        raise AgentGuardError(f"cannot reach the daemon: {error.strerror}.", "Run `agentguard doctor`.") from None
    with contextlib.closing(link):
        yield AsyncConnection(link)
