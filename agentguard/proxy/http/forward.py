"""Carrying one HTTP exchange, or raw bytes, between a client and a server. Nothing is buffered whole."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import h11

from agentguard.credentials.redaction import ResponseRedactor
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.http1 import Headers, Http1Connection, RequestRejectedError, header
from agentguard.proxy.streams import CAN_SPLICE, Plain, Stream

# Called with a response's status before the client sees it. It may raise to withhold the response.
Check = Callable[[int], Awaitable[None]]
_Answer = h11.Response | h11.InformationalResponse


class UpstreamError(RequestRejectedError):
    """A 502 response for a server that hung up or did not answer in HTTP."""

    def __init__(self) -> None:
        super().__init__(502, "the server hung up, or its answer is not HTTP.")


async def _copy(
    source: Stream,
    sink: Stream,
    change: Callable[[bytes], bytes] | None = None,
    first: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Copy one direction to its end, after awaiting `first`. Without `change`, the kernel may move the bytes."""
    if first:
        await first()
    if CAN_SPLICE and change is None and isinstance(source, Plain) and isinstance(sink, Plain):
        await source.splice_to(sink)
    else:
        while data := await source.read():
            await sink.write(data if change is None else change(data))
    await sink.end()


async def splice(
    client: Stream,
    server: Stream,
    change_reply: Callable[[bytes], bytes] | None = None,
    before_sending: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Copy both ways until both have ended, or either breaks."""
    up = asyncio.create_task(_copy(client, server, first=before_sending))
    down = asyncio.create_task(_copy(server, client, change_reply))
    try:
        await asyncio.wait((up, down), return_when=asyncio.FIRST_EXCEPTION)
        if up.done() and isinstance(up.exception(), BrokenPipeError | ConnectionResetError):
            await asyncio.wait([down], timeout=1)  # a server that stopped listening may have said why
    finally:
        for task in (up, down):
            task.cancel()
        outcomes = await asyncio.gather(up, down, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception) and not isinstance(outcome, OSError):
            raise outcome


async def exchange(
    client: Http1Connection,
    server: Http1Connection,
    request: h11.Request,
    body: Body,
    redactor: ResponseRedactor,
    check: Check,
) -> None:
    """Forward one request and its response. Both flow at once, since a server may answer early, or ask for the body."""
    upload = asyncio.create_task(_upload(client, server, request, body))
    download = asyncio.create_task(_download(server, client, redactor, check))
    try:
        await asyncio.wait((upload, download), return_when=asyncio.FIRST_COMPLETED)
        if not download.done():
            await upload  # it ends only by raising: the client has gone, or sent nonsense
        upgraded = await download
    finally:
        for task in (upload, download):
            task.cancel()
        await asyncio.gather(upload, download, return_exceptions=True)
    if upgraded:
        from agentguard.proxy.http.websocket import WebSocketRedactor  # slow to load, and seldom needed

        await splice(client.raw(), server.raw(), WebSocketRedactor(redactor).feed if redactor.active else None)


async def _upload(client: Http1Connection, server: Http1Connection, request: h11.Request, body: Body) -> None:
    async def sent(event: h11.Event) -> bool:
        with contextlib.suppress(OSError):
            await server.send(event)
            return True
        return False  # the server has hung up; what it said first still goes to the client

    if await sent(request):
        async for data in body.pieces():
            if not await sent(h11.Data(data=data)):
                break
        else:
            # Trailers are dropped: they are headers that nothing here has looked at.
            await sent(h11.EndOfMessage())
            # Notice a client that leaves: a model would go on writing, at the user's cost.
            if not client.http.trailing_data[0] and not await client.stream.peek(1):
                raise ConnectionResetError
    await asyncio.Future()


async def _download(server: Http1Connection, client: Http1Connection, redactor: ResponseRedactor, check: Check) -> bool:
    """Forward the response, redacted, and return whether the connection has switched protocols."""
    while True:
        try:
            event = await server.next_event()
        except (h11.RemoteProtocolError, OSError):
            raise UpstreamError from None
        if isinstance(event, _Answer):
            await check(event.status_code)
            await client.send(_scrubbed(event, redactor))
            if event.status_code == 101:
                return True
        elif isinstance(event, h11.Data):
            if data := redactor.feed(bytes(event.data)):
                await client.send(h11.Data(data=data))
        elif isinstance(event, h11.EndOfMessage):
            if rest := redactor.flush():
                await client.send(h11.Data(data=rest))
            await client.send(h11.EndOfMessage())
            return False
        else:
            raise UpstreamError


def _scrubbed(answer: _Answer, redactor: ResponseRedactor) -> _Answer:
    headers = answer.headers.raw_items()
    if redactor.active:
        _check_readable(answer.status_code, headers)
    text = b"\n".join((answer.reason, *map(b"\n".join, headers)))
    if answer.http_version == b"1.1" and redactor.whole(text) == text:
        return answer
    headers = [(redactor.whole(name), redactor.whole(value)) for name, value in headers]
    return type(answer)(status_code=answer.status_code, headers=headers, reason=redactor.whole(answer.reason))


def _check_readable(status: int, headers: Headers) -> None:
    """Reject a response that cannot be searched for secrets: an encoded one, or an upgrade but to plain WebSocket."""
    encoded = header(headers, b"content-encoding") not in (b"", b"identity")
    other_protocol = status == 101 and header(headers, b"upgrade") != b"websocket"
    if encoded or other_protocol or header(headers, b"sec-websocket-extensions"):
        raise RequestRejectedError(
            502, "the server's answer is encoded, though we asked for it plain, and may hold a secret."
        )
