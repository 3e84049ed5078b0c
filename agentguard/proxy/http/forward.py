"""Carrying one HTTP exchange, or raw bytes, between a client and a server. Nothing is buffered whole."""

import asyncio
from collections.abc import Awaitable, Callable

from agentguard.credentials.redaction import ResponseRedactor
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.decoding import RedactedResponse
from agentguard.proxy.http.messages import (
    Client,
    End,
    Request,
    RequestEvent,
    Response,
    ResponseEvent,
    Server,
    has_body,
    header,
)
from agentguard.proxy.streams import CAN_SPLICE, Plain, Stream

_UNWATCHED_SECONDS = 0.05

# Called with a response's head before the client sees it. It may raise to withhold the response.
Check = Callable[[Response], Awaitable[None]]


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
    client: Client, server: Server, request: Request, body: Body, redactor: ResponseRedactor, check: Check
) -> None:
    """Forward one request and its response. Both flow at once, since a server may answer early, or ask for the body."""
    jobs: list[asyncio.Task[None]] = []
    timer = None
    try:
        async with asyncio.TaskGroup() as group:
            if has_body(request.headers):
                jobs += [group.create_task(_upload(client, server, body))] if await _sent(server, request) else []
            elif await _sent(server, request) and await _sent_body(server, body):
                # Watching the client costs as much as the rest of a small exchange, so a quick one goes without.
                watch = lambda: jobs.append(group.create_task(_watch(client)))  # noqa: E731
                timer = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, watch)
            try:
                upgraded = await _download(server, client, redactor, check)
            finally:
                for pending in filter(None, (timer, *jobs)):
                    pending.cancel()
    except ExceptionGroup as failed:
        raise failed.exceptions[0] from None
    if upgraded:
        from agentguard.proxy.http.websocket import WebSocketRedactor  # slow to load, and seldom needed

        await splice(
            client.upgraded(), server.upgraded(), WebSocketRedactor(redactor).feed if redactor.active else None
        )


async def _sent(server: Server, event: RequestEvent) -> bool:
    try:
        await server.send(event)
    except OSError:
        return False  # the server has hung up; what it said first still goes to the client
    return True


async def _sent_body(server: Server, body: Body) -> bool:
    async for data in body.pieces():
        if not await _sent(server, data):
            return False
    await _sent(server, End())  # trailers are dropped: they are headers that nothing here has looked at
    return True


async def _watch(client: Client) -> None:
    """Raise when the client leaves: a model would go on writing, at the user's cost."""
    await client.gone()
    raise ConnectionResetError


async def _upload(client: Client, server: Server, body: Body) -> None:
    if await _sent_body(server, body):
        await _watch(client)


async def _download(server: Server, client: Client, redactor: ResponseRedactor, check: Check) -> bool:
    """Forward the response, redacted, and return whether the connection has switched protocols."""
    while True:
        head = await server.receive()
        assert isinstance(head, Response)
        await check(head)
        response = RedactedResponse(head, redactor)
        await client.send(response.head)
        if head.status == 101:
            return True
        if head.status >= 200:
            break
    length = header(head.headers, b"content-length")
    left = int(length) if length.isdigit() and len(length) < 20 else -1
    event = await server.receive()
    while isinstance(event, bytes):
        left -= len(event)
        # A client may leave at the last byte that it expects, and the exchange would then count as unfinished.
        following: ResponseEvent | None = None if left else await server.receive()
        for count, data in enumerate(response.feed(event)):
            if count:
                await client.turns.take()
            if data:
                await client.send(data)
        event = await server.receive() if following is None else following
    assert isinstance(event, End)
    if rest := response.flush():
        await client.send(rest)
    await client.send(End([(redactor.whole(name), redactor.whole(value)) for name, value in event.trailers]))
    return False
