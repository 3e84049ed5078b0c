"""HTTP/1.1, towards clients and towards servers."""

import asyncio
import contextlib
import http

import h11

from agentguard.proxy import limits
from agentguard.proxy.http.messages import (
    Client,
    End,
    Request,
    RequestEvent,
    RequestRejectedError,
    Response,
    ResponseEvent,
    Server,
    UpstreamError,
    header,
)
from agentguard.proxy.streams import Stream

_EVENTS_A_TURN = 32  # one read can hold thousands of tiny chunks
_END = h11.EndOfMessage()


class Http1Connection:
    """An h11 state machine over a stream, as client or as server."""

    def __init__(self, stream: Stream, *, we_serve: bool) -> None:
        self.stream = stream
        self.http = h11.Connection(h11.SERVER if we_serve else h11.CLIENT, limits.HEADER_BYTES)
        self._events = 0

    async def next_event(self) -> object:
        self._events += 1
        if not self._events % _EVENTS_A_TURN:
            await self.stream.turns.take()
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.read())
        return event

    async def send(self, event: h11.Event) -> None:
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
        return self.stream

    async def next_request(self, seconds: float) -> Request | None:
        """Read the next request's head, or return None at the end. Reject oversized headers and ambiguous framing."""
        async with asyncio.timeout(seconds):
            event = await self.next_event()
        if type(event) is not h11.Request:
            return None
        headers = event.headers.raw_items()
        if sum(len(name) + len(value) + 4 for name, value in headers) > limits.HEADER_BYTES:
            raise RequestRejectedError(431, f"the request's headers are over the limit of {limits.HEADER_BYTES} bytes.")
        if header(headers, b"transfer-encoding") and (
            header(headers, b"content-length") or event.http_version != b"1.1"
        ):
            raise RequestRejectedError(
                400, "the request's length is ambiguous: it has Transfer-Encoding where that has no place."
            )
        return Request(event.method, event.target, headers)

    async def reject(self, rejection: RequestRejectedError) -> None:
        """Send an error response and shut the connection down, unless a response has already begun."""
        if self.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return  # an answer has begun; the client sees it cut short
        text = rejection.line
        # Clients show only the status line of a refused CONNECT, so it says everything too.
        head = (
            f"HTTP/1.1 {rejection.status} {http.HTTPStatus(rejection.status).phrase} ({text})\r\n"
            f"Content-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n"
        )
        await lingering_close(self.stream, f"{head}{text}\n".encode())


class Http1Client(Client):
    """The client's end of the exchange that is under way on a connection."""

    def __init__(self, connection: Http1Connection) -> None:
        super().__init__(connection.stream.turns)
        self._connection = connection
        self._heard_all = False
        self._response = Response(0, [])

    @property
    def expects_continue(self) -> bool:
        return self._connection.http.they_are_waiting_for_100_continue

    async def gone(self) -> None:
        connection = self._connection
        if not self._heard_all:
            return await connection.stream.gone()
        with contextlib.suppress(OSError):
            if connection.http.trailing_data[0] or await connection.stream.peek(1):
                await asyncio.Future()  # it has sent its next request
        return None

    async def _receive(self) -> bytes | End:
        event = await self._connection.next_event()
        if type(event) is h11.Data:
            return bytes(event.data)
        if type(event) is not h11.EndOfMessage:
            raise ConnectionResetError
        self._heard_all = True
        return End()

    async def _send(self, event: ResponseEvent) -> None:
        if isinstance(event, bytes):
            await self._connection.send(h11.Data(data=event))
        elif isinstance(event, Response):
            self._response = event
            kind = h11.InformationalResponse if event.status < 200 else h11.Response
            await self._connection.send(kind(status_code=event.status, headers=event.headers, reason=event.reason))
        elif event.trailers and self._is_chunked():
            await self._connection.send(h11.EndOfMessage(headers=list(event.trailers)))
        else:
            await self._connection.send(_END)

    def _is_chunked(self) -> bool:
        sized = header(self._response.headers, b"content-length") or self._response.status in (204, 304)
        return not sized and self._connection.http.their_http_version == b"1.1"

    def _upgraded(self) -> Stream:
        return self._connection.raw()


class Http1Server(Server):
    """A connection to a server, and the server's end of the one exchange that it carries at a time."""

    def __init__(self, stream: Stream) -> None:
        self._connection = Http1Connection(stream, we_serve=False)
        self._busy = self._closed = self._used = False

    @property
    def is_spent(self) -> bool:
        # A new connection is never quiet if the server sends TLS session tickets.
        return self._closed or (self._used and not self._busy and not self._connection.stream.is_quiet())

    def exchange(self) -> Server | None:
        if self._busy or self.is_spent:
            return None
        self._busy = self._used = True
        return self

    async def send(self, event: RequestEvent) -> None:
        if isinstance(event, bytes):
            await self._connection.send(h11.Data(data=event))
        elif isinstance(event, Request):
            await self._connection.send(h11.Request(method=event.method, target=event.path, headers=event.headers))
        else:
            await self._connection.send(_END)

    async def receive(self) -> ResponseEvent:
        try:
            event = await self._connection.next_event()
        except (h11.RemoteProtocolError, OSError):
            raise UpstreamError from None
        if type(event) is h11.Data:
            return bytes(event.data)
        if type(event) is h11.EndOfMessage:
            return End(event.headers.raw_items())
        if type(event) is h11.Response or type(event) is h11.InformationalResponse:
            headers = event.headers.raw_items()
            if header(headers, b"transfer-encoding"):  # it overrides a length, which HTTP/2 would then believe
                headers = [one for one in headers if one[0].lower() != b"content-length"]
            return Response(event.status_code, headers, event.reason)
        raise UpstreamError

    def upgraded(self) -> Stream:
        return self._connection.raw()

    def close(self) -> None:
        self._busy = False
        # Bytes past a response's end would be taken for the answer to another request.
        if self._connection.http.trailing_data[0] or not self._connection.next_cycle():
            self._closed = True
            self._connection.stream.close()

    async def aclose(self) -> None:
        self._closed = True
        self._connection.stream.close()


async def lingering_close(stream: Stream, data: bytes) -> None:
    """Send the last bytes, then drain input for up to a second: closing on unread input would reset and lose them."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(1):
            await stream.write(data)
            await stream.end()
            while await stream.read():
                pass
