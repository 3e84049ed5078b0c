"""Requests to a guest while its command runs. The response is a stream of frames nested in the channel's own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from agentguard.protocol.channel import Channel, ChannelClosedError, Frames
from agentguard.sandbox.base import GUEST_FRAME_LIMIT

_END_SECONDS = 5


class GuestRpc:
    """The daemon's end of such requests."""

    def __init__(self) -> None:
        self._answer: asyncio.StreamReader | None = None

    @contextlib.asynccontextmanager
    async def ask(self, guest: Channel, request: dict[str, Any]) -> AsyncIterator[Frames]:
        """Send a request and yield the response's frames. Only one request may be open at a time."""
        self._answer = asyncio.StreamReader()
        frames = Frames(self._answer, limit=GUEST_FRAME_LIMIT)
        try:
            guest.send_message({"op": "rpc", "request": request})
            try:
                yield frames
            except ChannelClosedError:
                await _pass_the_end(frames)
                raise
            await _pass_the_end(frames)
        finally:
            self._answer = None

    def feed(self, payload: bytes) -> None:
        """Buffer a piece of the response. An empty piece ends it."""
        if self._answer and payload:
            self._answer.feed_data(payload)
        elif self._answer:
            self._answer.feed_eof()
            self._answer = None


async def _pass_the_end(frames: Frames) -> None:
    """Consume the response's end marker, which the next request would otherwise take for its own."""
    with contextlib.suppress(ChannelClosedError, TimeoutError):
        await asyncio.wait_for(frames.receive(), _END_SECONDS)
