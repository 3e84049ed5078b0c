"""Serves the clients whose sockets the daemon has passed on, so that they carry on while there is no daemon."""

import asyncio
import contextlib
import os
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from agentguard.protocol import channel, frames
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.link import Descriptors
from agentguard.protocol.loopback import ready
from agentguard.runner.attach import send_sigcont
from agentguard.runner.command import Command
from agentguard.runner.exec_session import ExecSession
from agentguard.runner.terminal_emulator import ScreenFollower, stream_screen
from agentguard.util import timeouts
from agentguard.util.aio import run_until

_FRAME_LIMIT = 32 * 1024 * 1024
_LAST_SCREEN_SECONDS = timeouts.scaled(15)


class Clients:
    """A run's viewer or owner, its exec sessions, and those who watch its screen."""

    def __init__(self, command: Command) -> None:
        self._command, self._attachment = command, command.attachment
        self._owner: Channel | None = None
        self._jobs: set[asyncio.Task[None]] = set()
        self._screen_jobs: set[asyncio.Task[None]] = set()
        self._pane_sizes: dict[Channel, tuple[int, int]] = {}  # of those who watch the screen, the latest last
        self._told_of_waiting: set[Channel] = set()
        self._is_waiting = self._has_exited = False

    def _serve(self, work: Coroutine[Any, Any, None], client: Channel) -> "asyncio.Task[None]":
        async def serve() -> None:
            with contextlib.suppress(ChannelClosedError), contextlib.closing(client):
                await work

        self._jobs.add(job := asyncio.create_task(serve()))
        job.add_done_callback(self._jobs.discard)
        return job

    async def take_first(self, start: messages.Start, fds: Descriptors) -> None:
        """Take the client that has started the command, if it stays."""
        if not start.client:
            return
        client = await Channel.open(fds["client"], limit=_FRAME_LIMIT, unread=start.unread)
        if start.greeting:
            client.send_message(start.greeting)
        if start.client == "viewer":
            self._attachment.viewer = client
            self._serve(self._view(client), client)
        else:
            self._owner = client
            await self._command.exec_streams.open_ahead()
            self._jobs.add(asyncio.create_task(self._follow_owner(client, fds.get("process"))))

    async def _follow_owner(self, owner: Channel, pidfd: int | None) -> None:
        """Stop the run when its owner sends any message, or exits. A fork of the owner may keep its socket open."""
        gone = asyncio.Event().wait() if pidfd is None else ready(pidfd)
        try:
            await run_until(owner.receive(), gone, ChannelClosedError())
        except ChannelClosedError:
            self._command.stop("stop")
        else:
            self._command.stop("exit")
        if pidfd is not None:
            os.close(pidfd)

    async def attach(self, request: messages.Attach, fd: int) -> None:
        client = await Channel.open(fd, limit=_FRAME_LIMIT, unread=request.unread)
        await self._attachment.attach(client, self._command.guest, request.terminal.rows, request.terminal.columns)
        if self._has_exited:
            client.send_message({"event": "exited"})
        self._serve(self._view(client), client)

    async def _view(self, client: Channel) -> None:
        """Pass a viewer's input on. When it leaves, a command on a terminal goes on, and one on pipes is stopped."""
        try:
            with self._telling_of_waiting(client):
                while True:
                    self._forward(client, *await client.receive())
        finally:
            if client is self._attachment.viewer:
                self._attachment.viewer = None
                if self._attachment.screen:
                    send_sigcont(self._command.guest)
                    self._fit_pane()
                else:
                    self._command.stop("stop")

    def _forward(self, client: Channel, kind: int, payload: bytes) -> None:
        guest = self._command.guest
        if client is not self._attachment.viewer or self._command.ending:
            return
        if kind == frames.STDIN:
            self._attachment.last_key = time.monotonic()
            guest.send(kind, payload)
        elif (request := channel.parse(payload))["op"] == "resize":
            self._attachment.resize(guest, request["rows"], request["columns"])
        elif request["op"] in ("signal", "close"):
            guest.send_message(request)
        elif request["op"] == "activity" and request["activity"] in ("working", "idle", "asking"):
            self._command.on_activity(request["activity"])

    async def serve_exec(self, request: messages.ServeExec, fd: int) -> None:
        client = await Channel.open(fd, limit=_FRAME_LIMIT, unread=request.unread)

        async def serve() -> None:
            with self._telling_of_waiting(client) if request.watching else contextlib.nullcontext():
                await ExecSession(self._command, client).serve()

        self._serve(serve(), client)

    async def watch_screen(self, request: messages.WatchScreen, fd: int) -> None:
        client, command = await Channel.open(fd, limit=_FRAME_LIMIT), self._command

        async def serve() -> None:
            if screen := self._attachment.screen:
                if request.size:
                    self._pane_sizes[client] = request.size
                    self._fit_pane()
                sending = stream_screen(
                    ScreenFollower(screen), client, lambda: None if command.ending else command.changed
                )
                await run_until(sending, client.receive(), ChannelClosedError())
            client.send_message({"event": "result", "value": None})
            await client.flush()

        self._screen_jobs.add(job := self._serve(serve(), client))
        job.add_done_callback(self._screen_jobs.discard)
        job.add_done_callback(lambda _: self._pane_sizes.pop(client, None))

    def _fit_pane(self) -> None:
        """Give the terminal the size that the latest watcher has asked for, unless someone is attached."""
        screen, size = self._attachment.screen, next(reversed(self._pane_sizes.values()), None)
        if screen and size and size != screen.size and not (self._attachment.viewer or self._command.ending):
            self._attachment.resize(self._command.guest, *size)

    @contextlib.contextmanager
    def _telling_of_waiting(self, client: Channel) -> Iterator[None]:
        self._told_of_waiting.add(client)
        if self._is_waiting:
            self._send_waiting(client, ring=True)
        try:
            yield
        finally:
            self._told_of_waiting.remove(client)

    def set_waiting(self, waiting: bool, *, ring: bool = False) -> None:
        """Tell clients whether the task waits for an approval. The question is not sent: a task could forge one."""
        was, self._is_waiting = self._is_waiting, waiting
        for client in self._told_of_waiting if waiting != was or ring else ():
            self._send_waiting(client, ring=ring)

    def _send_waiting(self, client: Channel, *, ring: bool) -> None:
        client.send_message({"event": "waiting", "name": self._command.name, "waiting": self._is_waiting, "ring": ring})

    def announce_exit(self) -> None:
        self._has_exited = True
        self.set_waiting(False)
        self._attachment.send_to_viewer({"event": "exited"})

    async def finish(self, result: dict[str, Any] | None) -> None:
        """Send the viewer or the owner its result, and wait until it has read all. Without one, it asks a daemon."""
        if client := self._attachment.viewer or self._owner:
            if result:
                client.send_message({"event": "result", "value": result})
            with contextlib.suppress(ChannelClosedError):
                await client.flush()
        if self._screen_jobs:
            await asyncio.wait(self._screen_jobs, timeout=_LAST_SCREEN_SECONDS)
