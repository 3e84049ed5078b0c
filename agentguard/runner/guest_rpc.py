"""Requests to a guest while its command runs. The response is a stream of frames nested in the channel's own."""

import asyncio
from typing import Any

from agentguard.protocol.channel import Channel, Frames
from agentguard.sandbox.base import GUEST_FRAME_LIMIT


class GuestRpc:
    """The runner's end of such requests."""

    def __init__(self) -> None:
        self._answer: asyncio.StreamReader | None = None

    def ask(self, guest: Channel, request: dict[str, Any]) -> Frames:
        """Send a request, and return the response's frames. Only one request may be open at a time."""
        self._answer = asyncio.StreamReader()
        guest.send_message({"op": "rpc", "request": request})
        return Frames(self._answer, limit=GUEST_FRAME_LIMIT)

    def abandon(self) -> None:
        """Drop the rest of the response."""
        self._answer = None

    def feed(self, payload: bytes) -> None:
        """Buffer a piece of the response. An empty piece ends it."""
        if self._answer and payload:
            self._answer.feed_data(payload)
        elif self._answer:
            self._answer.feed_eof()
            self._answer = None
