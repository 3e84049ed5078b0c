"""A runner's connection to the daemon, which may end at any time and be replaced by a later daemon's."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from agentguard import __version__
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.link import Descriptors, Link, Message, close_all
from agentguard.util.aio import run_until

_FRAME_LIMIT = 256 * 1024 * 1024  # the files for a task's HOME come in one message

_M = TypeVar("_M", bound=Message)


class DaemonLink:
    """Queues the daemon's steps for `expect`, and passes its other messages to `on_request`."""

    def __init__(self, connection: socket.socket) -> None:
        self.on_request: Callable[[Any, Descriptors], object] = lambda _, fds: close_all(fds)
        self._steps: asyncio.Queue[tuple[Message, Descriptors]] = asyncio.Queue()
        self._server: socket.socket | None = None
        self.link = Link(connection, messages.FromDaemon, self._on_message, limit=_FRAME_LIMIT)
        self.send(hello())

    def listen(self, listener: int, on_adopted: Callable[[], None], on_lost: Callable[[], None]) -> None:
        """Let later daemons connect to `listener`. Only the daemon's user can reach it."""
        self._server = server = socket.socket(fileno=listener)
        server.setblocking(False)
        self.link.on_close = on_lost

        def accept() -> None:
            with contextlib.suppress(OSError):
                connection, _ = server.accept()
                self.link.close()
                self.link = Link(connection, messages.FromDaemon, self._on_message, limit=_FRAME_LIMIT)
                self.link.on_close = on_lost
                on_adopted()

        asyncio.get_running_loop().add_reader(listener, accept)

    def stop_listening(self) -> None:
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server.fileno())
            self._server.close()

    def _on_message(self, message: Message, fds: Descriptors) -> object:
        if isinstance(message, messages.DaemonStep):
            self._steps.put_nowait((message, fds))
            return None
        return self.on_request(message, fds)

    async def expect(self, kind: type[_M]) -> tuple[_M, Descriptors]:
        """Return the daemon's next step. Raise ChannelClosedError if it goes first, or sends another."""
        gone = ChannelClosedError("the daemon has gone")
        message, fds = await run_until(self._steps.get(), self.link.closed.wait(), gone)
        if not isinstance(message, kind):
            raise ChannelClosedError(f"the daemon sent {type(message).__name__} out of turn")
        return message, fds

    def send(self, message: Message) -> None:
        """Send a message, which is dropped if there is no daemon."""
        self.link.send(message)

    async def call(self, message: Message, result: Any, fds: Descriptors | None = None) -> Any:
        """Make a call. Raise ChannelClosedError if there is no daemon."""
        return await self.link.call(message, result, fds)


def hello(**fields: Any) -> messages.Hello:
    return messages.Hello(messages.VERSION, __version__, os.getpid(), **fields)
