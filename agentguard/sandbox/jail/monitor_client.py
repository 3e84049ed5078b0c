"""Sends requests to a jail's monitor."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from agentguard.protocol import frames
from agentguard.protocol.loopback import ready
from agentguard.sandbox.jail.child.namespaces import SOCKETS_AT_ONCE
from agentguard.sandbox.spec import Usage


class MonitorClient:
    """The holder's end of a monitor's socket. The jail ends when the last copy of it closes."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._turn = asyncio.Lock()

    async def ask(self, fds: Sequence[int] = (), /, **request: object) -> tuple[Any, list[int]]:
        """Send a request, and return the answer and its descriptors. Raise ConnectionError if the monitor has gone.

        The exchange finishes even if the caller is cancelled, to keep requests and answers in step.
        """
        job = asyncio.create_task(self._exchange(request, fds))
        job.add_done_callback(lambda _: job.cancelled() or job.exception())
        return await asyncio.shield(job)

    async def _exchange(self, request: dict[str, object], fds: Sequence[int]) -> tuple[Any, list[int]]:
        async with self._turn:
            if self.socket.fileno() < 0:
                raise ConnectionResetError
            socket.send_fds(self.socket, [json.dumps(request).encode()], fds)
            await ready(self.socket)
            data, received, _, _ = socket.recv_fds(self.socket, frames.CHUNK, SOCKETS_AT_ONCE)
        for fd in received:
            os.set_inheritable(fd, False)
        try:
            return json.loads(data), received
        except ValueError:
            raise ConnectionResetError from None

    async def close(self) -> None:
        async with self._turn:
            self.socket.close()


class JailMeter:
    """The Meter of a jail."""

    def __init__(self, monitor: MonitorClient, hard: frozenset[str]) -> None:
        self.hard = hard
        self._monitor = monitor
        self._last = Usage()

    async def usage(self) -> Usage:
        with contextlib.suppress(ConnectionError):
            self._last = Usage(*(await self._monitor.ask(op="usage"))[0])
        return self._last

    async def unlinked_bytes(self) -> int | None:
        found: int | None = 0
        with contextlib.suppress(ConnectionError):
            found, _ = await self._monitor.ask(op="unlinked")
        return found

    async def end_largest(self) -> str | None:
        name: str | None = None
        with contextlib.suppress(ConnectionError):
            name, _ = await self._monitor.ask(op="end-largest")
        return name
