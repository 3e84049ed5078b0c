"""Attaches a client to a live task's command."""

import asyncio
import contextlib
import signal
from typing import Any

from agentguard.protocol import frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner.terminal_emulator import Screen

_PAUSE_BYTES = 2 * frames.CHUNK
_MAX_BACKLOG_BYTES = 8 * 1024 * 1024  # more than the buffers between the command and the runner hold


class Attachment:
    """The attached client (the viewer), if any, and the screen to draw for the next one."""

    def __init__(self) -> None:
        self.screen: Screen | None = None  # if the command has a terminal to itself
        self.viewer: Channel | None = None
        self.last_key = float("-inf")  # when a viewer last sent input, by the monotonic clock
        self._drawing = asyncio.Lock()
        self._pause: asyncio.Task[None] | None = None

    async def show(self, kind: int, payload: bytes) -> None:
        """Pass a frame of output to the screen and to the viewer."""
        async with self._drawing:
            if self.screen and kind == frames.TERMINAL:
                self.screen.feed(payload)
            if self.viewer:
                self.viewer.send(kind, payload)

    async def apply_backpressure(self, guest: Channel) -> None:
        """Slow the command while the viewer reads slowly, as a full pipe would outside.

        The guest is asked to pause the command's output, so that its other frames keep flowing. Only one that does
        not obey is no longer read.
        """
        if not (viewer := self.viewer) or viewer.backlog <= _PAUSE_BYTES:
            return
        if not self._pause or self._pause.done():
            guest.send_message({"op": "pause"})
            self._pause = asyncio.create_task(_unpause_when_drained(viewer, guest))
        if viewer.backlog > _MAX_BACKLOG_BYTES:
            await asyncio.shield(self._pause)

    def send_to_viewer(self, message: dict[str, Any]) -> None:
        """Send a message to the viewer, if there is one."""
        if self.viewer:
            self.viewer.send_message(message)

    async def attach(self, viewer: Channel, guest: Channel, rows: int, columns: int) -> None:
        """Show the screen to a new viewer, who takes the place of any other."""
        assert self.screen is not None
        if old := self.viewer:
            old.send_message({"event": "replaced"})
            if old.backlog:
                old.abort()
            self.viewer = None
        async with self._drawing:
            viewer.send(frames.TERMINAL, await asyncio.to_thread(self.screen.redraw, rows, columns))
            self.send_to_viewer({"event": "replaced"})
            self.viewer = viewer
        send_sigcont(guest)
        self.resize(guest, rows, columns, redraw=True)

    def resize(self, guest: Channel, rows: int, columns: int, *, redraw: bool = False) -> None:
        if self.screen:
            self.screen.resize(rows, columns)
        guest.send_message({"op": "resize", "rows": rows, "columns": columns, "redraw": redraw})


def send_sigcont(guest: Channel) -> None:
    """Send SIGCONT to the command, since no shell is there to resume it with `fg`."""
    guest.send_message({"op": "signal", "number": signal.SIGCONT})


async def _unpause_when_drained(viewer: Channel, guest: Channel) -> None:
    with contextlib.suppress(ChannelClosedError):
        await viewer.drain()
    guest.send_message({"op": "unpause"})
