"""Owns the asyncio tasks of one task's network, so that they are bounded, and end with the task."""

import asyncio
import contextlib
import logging
import socket
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import h11

from agentguard.protocol.loopback import ready
from agentguard.proxy import limits
from agentguard.proxy.http.messages import RequestRejectedError
from agentguard.proxy.streams import FairScheduler

_log = logging.getLogger(__name__)


def log_unexpected(job: "asyncio.Task[None]") -> None:
    """Log the error that ended a job, unless it only says that either side has gone."""
    error = None if job.cancelled() else job.exception()
    if error and not isinstance(error, OSError | h11.ProtocolError | RequestRejectedError):
        # Not its text, which could quote a header.
        place = traceback.extract_tb(error.__traceback__)[-1]
        _log.error("a connection was dropped after a %s in %s", type(error).__name__, place.name)


class BoundedTaskGroup:
    """A group of asyncio tasks that limits concurrent connections, and cancels them all on closing."""

    def __init__(self, turns: FairScheduler) -> None:
        self._turns = turns
        self._running: set[asyncio.Task[None]] = set()
        self._connections = 0
        self._closed = False

    def start(self, work: Coroutine[Any, Any, None], owned: socket.socket | None = None) -> "asyncio.Task[None]":
        """Run a coroutine in the group. `owned` is closed when it has ended, even if it never began."""

        def ended(job: "asyncio.Task[None]") -> None:
            self._running.discard(job)
            if owned:
                owned.close()
            log_unexpected(job)

        self._running.add(job := asyncio.create_task(work))
        job.add_done_callback(ended)
        if self._closed:
            job.cancel()
        return job

    def serve(
        self, listener: socket.socket, handle: Callable[[socket.socket], Awaitable[None]]
    ) -> "asyncio.Task[None]":
        """Accept and handle connections. Those over the limit get a 503."""
        return self.start(self._accept(listener, handle), listener)

    async def _accept(self, listener: socket.socket, handle: Callable[[socket.socket], Awaitable[None]]) -> None:
        async def counted(connection: socket.socket) -> None:
            try:
                await handle(connection)
            finally:
                self._connections -= 1

        while True:
            await ready(listener)
            await self._turns.take()
            try:
                connection, _ = listener.accept()
            except OSError:
                await asyncio.sleep(0.05)  # the client has left, or there is no descriptor to be had
                continue
            connection.setblocking(False)
            if self._connections < limits.CONNECTIONS:
                self._connections += 1
                self.start(counted(connection), connection)
                continue
            with connection, contextlib.suppress(OSError):
                connection.send(b"HTTP/1.1 503 agentguard: over %d connections at once\r\n\r\n" % limits.CONNECTIONS)

    async def close(self) -> None:
        self._closed = True
        for job in self._running:
            job.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
