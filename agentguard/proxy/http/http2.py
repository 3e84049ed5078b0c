"""HTTP/2, towards clients and towards servers: each stream is one exchange."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterable
from urllib.parse import quote

import h2.events
from h2.errors import ErrorCodes

from agentguard.proxy import limits
from agentguard.proxy.http.http2_connection import Http2Connection, Http2Stream
from agentguard.proxy.http.messages import (
    Client,
    End,
    Headers,
    Request,
    RequestEvent,
    RequestRejectedError,
    Response,
    ResponseEvent,
    Server,
    UpstreamError,
    has_body,
    header,
)
from agentguard.proxy.streams import Stream
from agentguard.proxy.task_group import log_unexpected

_HOP_BY_HOP = frozenset({b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade", b"host"})
# HTTP/1.1's grammar, so that no request can be read as another once it is translated.
_TOKEN = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+")
_PATH = re.compile(rb"[!-~]*")
_VALUE = re.compile(rb"[^\x00\n\r\x0b\x0c]*")
_STATUS = re.compile(rb"(?!101)[1-9][0-9][0-9]")
_GRPC_STATUS = {403: b"7", 413: b"8", 429: b"8", 431: b"8", 502: b"14", 503: b"14"}  # else 13, INTERNAL
_LAST_STREAM = 2**31 - 1


def _fields(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Return headers without those that HTTP/2 forbids."""
    lowered = ((name.lower(), value.strip()) for name, value in headers)
    return [one for one in lowered if one[0] not in _HOP_BY_HOP and (one[0] != b"te" or one[1] == b"trailers")]


def _is_valid(headers: Headers) -> bool:
    return all(_TOKEN.fullmatch(name) and _VALUE.fullmatch(value) for name, value in headers)


def _request(fields: Headers, *, ended: bool) -> Request:
    """Translate a request's fields, of which h2 has checked the pseudo-headers and the hop-by-hop ones."""
    pseudo = {name: value for name, value in fields if name.startswith(b":")}
    headers = [(name, value) for name, value in fields if not name.startswith(b":") and name != b"host"]
    headers.insert(0, (b"host", pseudo.get(b":authority") or header(fields, b"host")))
    method, path, length = pseudo[b":method"], pseudo.get(b":path", b""), header(headers, b"content-length")
    if not (_TOKEN.fullmatch(method) and _PATH.fullmatch(path) and _is_valid(headers)):
        raise RequestRejectedError(400, "the request has a character that HTTP does not allow there.")
    if any(name == b"content-length" for name, _ in headers):
        if not length.isdigit() or (ended and has_body(headers)):
            raise RequestRejectedError(400, "the request's length is ambiguous.")
    elif not ended:
        headers.append((b"transfer-encoding", b"chunked"))
    elif method in (b"POST", b"PUT", b"PATCH"):
        headers.append((b"content-length", b"0"))
    return Request(method, path, headers)


class Http2Client(Client):
    """The client's end of the exchange on one stream."""

    def __init__(self, connection: Http2Connection, stream: Http2Stream, fields: Headers) -> None:
        super().__init__(connection.stream.turns)
        self._stream = stream
        self._fields = fields
        self._continued = False

    @property
    def expects_continue(self) -> bool:
        return not self._continued and header(self._fields, b"expect") == b"100-continue"

    async def gone(self) -> None:
        await asyncio.Future()  # the exchange is cancelled when its stream is reset

    async def _receive(self) -> bytes | End:
        event = await self._stream.receive()
        return event if isinstance(event, bytes) else End()

    async def _send(self, event: ResponseEvent) -> None:
        if isinstance(event, bytes):
            await self._stream.send_data(event)
        elif isinstance(event, End):
            self._stream.send_end(_fields(event.trailers))
        elif event.status == 101:
            raise ConnectionAbortedError
        else:
            self._continued = True
            self._stream.send_headers([(b":status", b"%d" % event.status), *_fields(event.headers)], end=event.is_whole)

    async def reject(self, rejection: RequestRejectedError) -> None:
        """Send an error response, unless a response has begun. A gRPC client shows only its own kind of status."""
        if self.answered:
            return
        text = rejection.line
        if header(self._fields, b"content-type").startswith(b"application/grpc"):
            status = (b"grpc-status", _GRPC_STATUS.get(rejection.status, b"13"))
            message = (b"grpc-message", quote(text, safe=" /:,'=").encode())
            await self._send(Response(200, [(b"content-type", b"application/grpc"), status, message], is_whole=True))
            return
        headers = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % (len(text) + 1))]
        await self._send(Response(rejection.status, headers))
        if header(self._fields, b":method") != b"head":
            await self._send(f"{text}\n".encode())
        await self._send(End())


class Http2ClientConnection(Http2Connection):
    """A client's connection, whose requests are answered at once, each by an asyncio task of its own."""

    def __init__(
        self, stream: Stream, answer: Callable[[Request, Client], Awaitable[None]], of_task: set[Http2Stream]
    ) -> None:
        """`of_task` has the open streams of all the task's connections."""
        super().__init__(stream, we_serve=True)
        self._answer = answer
        self._of_task = of_task
        self._jobs: dict[Http2Stream, asyncio.Task[None]] = {}
        self._idle = asyncio.timeout(limits.HANDSHAKE_SECONDS)

    async def serve(self) -> None:
        """Answer requests until the client leaves. Raises TimeoutError if it has had none for too long."""
        try:
            async with self._idle:
                await self.run()
        finally:
            self.is_closing = True
            await asyncio.gather(*self._jobs.values(), return_exceptions=True)

    def _head(self, event: h2.events.Event, stream: Http2Stream | None) -> None:
        if not isinstance(event, h2.events.RequestReceived):
            return
        stream = Http2Stream(self, event.stream_id)
        if len(self._of_task) >= limits.HTTP2_STREAMS_A_TASK:
            stream.close(ErrorCodes.REFUSED_STREAM)
            self.count_reset()
            return
        self.streams[stream.number] = stream
        self._of_task.add(stream)
        self._wait_at_most(None)
        work = self._exchange(stream, list(event.headers), ended=event.stream_ended is not None)
        self._jobs[stream] = job = asyncio.create_task(work)
        job.add_done_callback(lambda _: self._finished(stream))

    async def _exchange(self, stream: Http2Stream, fields: Headers, *, ended: bool) -> None:
        client = Http2Client(self, stream, fields)
        try:
            await self._answer(_request(fields, ended=ended), client)
        except RequestRejectedError as rejection:
            await client.reject(rejection)
        if stream.sent_all and stream.end is None:
            # Some clients drop a whole response if the reset that declines the rest of their body comes with it.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    while not isinstance(await stream.receive(), End):
                        pass

    def _finished(self, stream: Http2Stream) -> None:
        log_unexpected(self._jobs.pop(stream))
        self._of_task.discard(stream)
        stream.close(ErrorCodes.NO_ERROR if stream.sent_all else ErrorCodes.INTERNAL_ERROR)
        if not self._jobs:
            self._wait_at_most(limits.IDLE_SECONDS)

    def _wait_at_most(self, seconds: float | None) -> None:
        if not self._ended and not self._idle.expired():
            self._idle.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

    def _reset(self, stream: Http2Stream, error: int) -> None:
        if stream.error is None:
            self._jobs[stream].cancel()
        super()._reset(stream, error)


class Http2Server(Server):
    """The server's end of the exchange on one stream, which gets its number when the request's head is sent."""

    def __init__(self, connection: "Http2ServerConnection") -> None:
        self._connection = connection
        self._stream = Http2Stream(connection, 0)

    async def send(self, event: RequestEvent) -> None:
        stream, connection = self._stream, self._connection
        if isinstance(event, bytes):
            await stream.send_data(event)
        elif isinstance(event, End):
            stream.send_end([])
        elif connection.is_closing:
            stream.fail(ErrorCodes.REFUSED_STREAM)
            raise ConnectionResetError
        else:
            stream.number = connection.h2.get_next_available_stream_id()
            connection.streams[stream.number] = stream
            connection.is_closing = stream.number == _LAST_STREAM
            place = [(b":scheme", b"https"), (b":authority", header(event.headers, b"host")), (b":path", event.path)]
            try:
                fields = [(b":method", event.method), *place, *_fields(event.headers)]
                stream.send_headers(fields, end=not has_body(event.headers))
            except OSError:
                connection.is_closing = True  # the state of its header compression is in doubt
                stream.fail(ErrorCodes.INTERNAL_ERROR)
                raise

    async def receive(self) -> ResponseEvent:
        try:
            event = await self._stream.receive()
        except OSError:
            raise UpstreamError(unprocessed=self._stream.error == ErrorCodes.REFUSED_STREAM) from None
        if isinstance(event, End) and not _is_valid(list(event.trailers)):
            raise UpstreamError
        return event

    def close(self) -> None:
        self._connection.exchanges.discard(self)
        if self._stream.number:
            self._stream.close(ErrorCodes.CANCEL)


class Http2ServerConnection(Http2Connection):
    """A connection to a server, which carries as many exchanges at once as the server allows."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, we_serve=False)
        self.exchanges: set[Http2Server] = set()
        self._running = asyncio.create_task(self.run())
        self._running.add_done_callback(log_unexpected)
        self._running.add_done_callback(lambda _: stream.close())

    @property
    def is_spent(self) -> bool:
        return self.is_closing and not self.exchanges

    def exchange(self) -> Server | None:
        most = min(self.h2.remote_settings.max_concurrent_streams, limits.HTTP2_STREAMS)
        if self.is_closing or len(self.exchanges) >= most:
            return None
        self.exchanges.add(server := Http2Server(self))
        return server

    async def aclose(self) -> None:
        self._running.cancel()
        await asyncio.gather(self._running, return_exceptions=True)

    def _head(self, event: h2.events.Event, stream: Http2Stream | None) -> None:
        if stream and isinstance(event, h2.events.ResponseReceived | h2.events.InformationalResponseReceived):
            status = header(event.headers, b":status")
            headers = [(name, value) for name, value in event.headers if name != b":status"]
            if _STATUS.fullmatch(status) and _is_valid(headers) and len(stream.heads) < limits.HTTP2_INTERIM_RESPONSES:
                is_whole = isinstance(event, h2.events.ResponseReceived) and event.stream_ended is not None
                stream.heads.append(Response(int(status), headers, is_whole=is_whole))
            else:
                stream.close(ErrorCodes.PROTOCOL_ERROR)
