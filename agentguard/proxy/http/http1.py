"""One end of a proxied connection that speaks HTTP/1.1."""

import asyncio
import contextlib
import http
from collections.abc import Iterable
from typing import Protocol

import h11

from agentguard.proxy import limits
from agentguard.proxy.streams import Stream

Headers = list[tuple[bytes, bytes]]

_EVENTS_A_TURN = 32  # one read can hold thousands of tiny chunks


class RequestRejectedError(Exception):
    """An error response that the proxy itself sends to the client."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.text = text


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    """Return a header's values, joined by commas and in lower case. `name` must be in lower case."""
    return b",".join([value for key, value in headers if key.lower() == name]).lower()


def printable(text: str) -> str:
    return "".join(c if " " <= c <= "~" else "?" for c in text)


class Tap(Protocol):
    """Observes all traffic between the proxy and a client, except rejections."""

    def heard(self, event: object) -> None: ...

    def said(self, event: h11.Event) -> None: ...

    def upgraded(self, stream: Stream) -> Stream: ...


class Http1Connection:
    """An h11 state machine over a stream, as client or as server."""

    def __init__(self, stream: Stream, *, we_serve: bool) -> None:
        self.stream = stream
        self.http = h11.Connection(h11.SERVER if we_serve else h11.CLIENT, limits.HEADER_BYTES)
        self.tap: Tap | None = None
        self._events = 0

    async def next_event(self) -> object:
        self._events += 1
        if not self._events % _EVENTS_A_TURN:
            await self.stream.turns.take()
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.read())
        if self.tap:
            self.tap.heard(event)
        return event

    async def send(self, event: h11.Event) -> None:
        if self.tap:
            self.tap.said(event)
        if data := self.http.send(event):
            await self.stream.write(data)

    def next_cycle(self) -> bool:
        """Make ready for another request, if both sides have ended the last and want one."""
        if self.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self.http.start_next_cycle()
        return True

    def raw(self) -> Stream:
        """Return the underlying stream, positioned after the last HTTP message."""
        self.stream.unread(self.http.trailing_data[0])
        return self.tap.upgraded(self.stream) if self.tap else self.stream

    async def answer(self, content_type: str, body: bytes) -> None:
        """Send a whole 200 response."""
        headers = [("Content-Type", content_type), ("Content-Length", str(len(body))), ("Cache-Control", "no-cache")]
        for event in (h11.Response(status_code=200, headers=headers), h11.Data(data=body), h11.EndOfMessage()):
            await self.send(event)

    async def reject(self, rejection: RequestRejectedError) -> None:
        """Send an error response and shut the connection down, unless a response has already begun."""
        if self.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return  # an answer has begun; the client sees it cut short
        text = printable(f"agentguard: {rejection.text}")[:2000]
        # Clients show only the status line of a refused CONNECT, so it says everything too.
        head = (
            f"HTTP/1.1 {rejection.status} {http.HTTPStatus(rejection.status).phrase} ({text})\r\n"
            f"Content-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n"
        )
        await lingering_close(self.stream, f"{head}{text}\n".encode())


async def lingering_close(stream: Stream, data: bytes) -> None:
    """Send the last bytes, then drain input for up to a second: closing on unread input would reset and lose them."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(1):
            await stream.write(data)
            await stream.end()
            while await stream.read():
                pass
