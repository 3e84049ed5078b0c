"""Attaches a client to a live task's command."""

import asyncio
import contextlib
import signal
from typing import Any

from agentguard.protocol import frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner.terminal_emulator import Screen


class Attachment:
    """The attached client (the viewer), if any, and the screen to draw for the next one."""

    def __init__(self) -> None:
        self.screen: Screen | None = None  # if the command has a terminal to itself
        self.viewer: Channel | None = None
        self._drawing = asyncio.Lock()

    async def show(self, kind: int, payload: bytes) -> None:
        """Pass a frame of output to the screen and to the viewer."""
        async with self._drawing:
            if self.screen and kind == frames.TERMINAL:
                self.screen.feed(payload)
            if self.viewer:
                self.viewer.send(kind, payload)

    async def catch_up(self) -> None:
        """Wait for the viewer's send buffer to drain, so that a slow reader slows the command, as it would outside."""
        if self.viewer:
            with contextlib.suppress(ChannelClosedError):
                await self.viewer.drain()

    def tell(self, message: dict[str, Any]) -> None:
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
            self.tell({"event": "replaced"})
            self.viewer = viewer
        go_on(guest)
        self.resize(guest, rows, columns, redraw=True)

    def resize(self, guest: Channel, rows: int, columns: int, *, redraw: bool = False) -> None:
        if self.screen:
            self.screen.size = rows, columns
        guest.send_message({"op": "resize", "rows": rows, "columns": columns, "redraw": redraw})


def go_on(guest: Channel) -> None:
    """Send SIGCONT to the command, since no shell is there to resume it with `fg`."""
    guest.send_message({"op": "signal", "number": signal.SIGCONT})
