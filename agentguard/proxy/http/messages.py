"""The events of an HTTP exchange, and its two ends, in terms that hold for every version.

A message is a head, any number of `bytes`, and an End. Headers are as in HTTP/1.1: a request has a `Host`, and one
with a body has a `Content-Length` or a `Transfer-Encoding`.
"""

import abc
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from agentguard.proxy.streams import FairScheduler, Stream

Headers = list[tuple[bytes, bytes]]


class Request(NamedTuple):
    """A request's head."""

    method: bytes
    path: bytes  # with its query
    headers: Headers


class Response(NamedTuple):
    """A response's head. One with a status below 200 is followed by another, unless it is a 101."""

    status: int
    headers: Headers
    reason: bytes = b""
    is_whole: bool = False  # only an empty End follows; gRPC tells this from a body of no bytes


class End(NamedTuple):
    """The end of a message."""

    trailers: Sequence[tuple[bytes, bytes]] = ()


RequestEvent = Request | bytes | End
ResponseEvent = Response | bytes | End


class RequestRejectedError(Exception):
    """An error response that the proxy itself sends to the client."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.text = text

    @property
    def line(self) -> str:
        """Return the text as the client is shown it."""
        return printable(f"agentguard: {self.text}")[:2000]


class UpstreamError(RequestRejectedError):
    """A 502 response for a server that hung up or did not answer in HTTP."""

    def __init__(self, *, unprocessed: bool = False) -> None:
        super().__init__(502, "the server hung up, or its answer is not HTTP.")
        self.unprocessed = unprocessed  # the server has said that it did not act on the request


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    """Return a header's values, joined by commas and in lower case. `name` must be in lower case."""
    found = None
    for key, value in headers:
        if len(key) == len(name) and key.lower() == name:
            found = value if found is None else found + b"," + value
    return found.lower() if found else b""


def has_body(headers: Headers) -> bool:
    """Tell from a request's headers whether a body follows."""
    return bool(header(headers, b"transfer-encoding") or header(headers, b"content-length").strip(b"0"))


def printable(text: str) -> str:
    return "".join(c if " " <= c <= "~" else "?" for c in text)


class Tap(Protocol):
    """Observes an exchange as the client sees it: decoded, redacted, and without the proxy's rejections."""

    def heard(self, event: bytes | End) -> None:
        """Observe a piece of the request's body."""

    def said(self, event: ResponseEvent) -> None:
        """Observe a piece of the response, just before it is sent."""

    def upgraded(self, stream: Stream) -> Stream:
        """Return the client's end of a WebSocket, wrapped if its messages are to be read or held."""


class Client(abc.ABC):
    """The client's end of one exchange, after the request's head. Raises OSError once the client has left."""

    def __init__(self, turns: FairScheduler) -> None:
        self.turns = turns
        self.taps: list[Tap] = []
        self.answered = False  # a response has begun

    async def receive(self) -> bytes | End:
        """Return the next piece of the request's body."""
        event = await self._receive()
        for tap in self.taps:
            tap.heard(event)
        return event

    async def send(self, event: ResponseEvent) -> None:
        for tap in self.taps:
            tap.said(event)
        self.answered = self.answered or (isinstance(event, Response) and event.status not in (100, 102, 103))
        await self._send(event)

    async def answer(self, content_type: bytes, body: bytes) -> None:
        """Send a whole 200 response."""
        length = b"%d" % len(body)
        headers = [(b"Content-Type", content_type), (b"Content-Length", length), (b"Cache-Control", b"no-cache")]
        for event in (Response(200, headers), body, End()):
            await self.send(event)

    def upgraded(self) -> Stream:
        """Return the connection's bytes after a 101 response."""
        stream = self._upgraded()
        for tap in self.taps:
            stream = tap.upgraded(stream)
        return stream

    def _upgraded(self) -> Stream:
        raise ConnectionAbortedError

    @property
    @abc.abstractmethod
    def expects_continue(self) -> bool:
        """Tell whether the client waits for a 100 response before it sends the body."""

    @abc.abstractmethod
    async def gone(self) -> None:
        """Wait until the client has left."""

    @abc.abstractmethod
    async def _receive(self) -> bytes | End: ...

    @abc.abstractmethod
    async def _send(self, event: ResponseEvent) -> None: ...


class Server(abc.ABC):
    """The server's end of one exchange."""

    @abc.abstractmethod
    async def send(self, event: RequestEvent) -> None:
        """Send a piece of the request. Raises OSError if the server wants no more of it."""

    @abc.abstractmethod
    async def receive(self) -> ResponseEvent:
        """Return the next piece of the response. Raises UpstreamError."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the exchange, and cancel it if it is unfinished."""

    def upgraded(self) -> Stream:
        """Return the connection's bytes after a 101 response."""
        raise ConnectionAbortedError


class ServerConnection(Protocol):
    """A connection to a server, which carries exchanges one after another or at once."""

    @property
    def is_spent(self) -> bool:
        """Tell whether it carries no exchange, and can carry none again."""

    def exchange(self) -> Server | None:
        """Begin an exchange, if there is room for one."""

    async def aclose(self) -> None: ...
