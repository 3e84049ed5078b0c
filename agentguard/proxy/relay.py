"""Carrying one HTTP exchange, or raw bytes, between a client and a server. Nothing is buffered whole."""

import asyncio
from collections.abc import Callable, Iterable

import h11
from wsproto.frame_protocol import ParseFailed

from agentguard.proxy.peer import READ_BYTES, Peer, Rejection
from agentguard.proxy.scrub import Scrubber, WebSocketScrubber

Headers = list[tuple[bytes, bytes]]


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    return b",".join(value for key, value in headers if key.lower() == name).lower()


async def _copy(source: Peer, sink: Peer, first: bytes, change: Callable[[bytes], bytes]) -> None:
    data = first or await source.reader.read(READ_BYTES)
    while data:
        await sink.write(change(data))
        data = await source.reader.read(READ_BYTES)
    if sink.writer.can_write_eof() and not sink.writer.is_closing():
        sink.writer.write_eof()
    else:
        sink.close()


async def splice(client: Peer, server: Peer, change_reply: Callable[[bytes], bytes] = bytes) -> None:
    """Copy both ways until both have ended, or either breaks."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(_copy(client, server, client.http.trailing_data[0], bytes))
            group.create_task(_copy(server, client, server.http.trailing_data[0], change_reply))
    except* (OSError, ParseFailed):
        pass


async def exchange(client: Peer, server: Peer, request: h11.Request, scrubber: Scrubber) -> None:
    """The body goes up while the answer comes down: a server may answer early, or ask for the body."""
    upload = asyncio.create_task(_upload(client, server, request))
    download = asyncio.create_task(_download(server, client, scrubber))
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
        await splice(client, server, WebSocketScrubber(scrubber).feed if scrubber.active else bytes)


async def _upload(client: Peer, server: Peer, request: h11.Request) -> None:
    event: object = request
    while True:
        if not isinstance(event, h11.Request | h11.Data | h11.EndOfMessage):
            raise ConnectionResetError
        try:
            await server.send(event)
        except OSError:
            break  # the server has hung up; what it said first still goes to the client
        if isinstance(event, h11.EndOfMessage):
            # Read on, to notice a client that leaves: a model would go on writing, at the user's cost.
            if not client.http.trailing_data[0]:
                if not (early := await client.reader.read(READ_BYTES)):
                    raise ConnectionResetError
                client.http.receive_data(early)
            break
        event = await client.next_event()
    await asyncio.Future()


async def _download(server: Peer, client: Peer, scrubber: Scrubber) -> bool:
    """Returns whether the connection has switched protocols."""
    while True:
        try:
            event = await server.next_event()
        except (h11.RemoteProtocolError, OSError):
            raise Rejection(502, "the server hung up, or its answer is not HTTP.") from None
        if isinstance(event, h11.Response | h11.InformationalResponse):
            _check_readable(event, scrubber)
            headers = [(scrubber.whole(name), scrubber.whole(value)) for name, value in event.headers.raw_items()]
            reason = scrubber.whole(event.reason)
            await client.send(type(event)(status_code=event.status_code, headers=headers, reason=reason))
            if event.status_code == 101:
                return True
        elif isinstance(event, h11.Data):
            if data := scrubber.feed(bytes(event.data)):
                await client.send(h11.Data(data=data))
        elif isinstance(event, h11.EndOfMessage):
            if rest := scrubber.flush():
                await client.send(h11.Data(data=rest))
            await client.send(h11.EndOfMessage())
            return False
        else:
            raise Rejection(502, "the server hung up without an answer.")


def _check_readable(response: h11.Response | h11.InformationalResponse, scrubber: Scrubber) -> None:
    """What cannot be searched for the secret does not go in."""
    if not scrubber.active:
        return
    encoded = header(response.headers, b"content-encoding") not in (b"", b"identity")
    other_protocol = response.status_code == 101 and header(response.headers, b"upgrade") != b"websocket"
    if encoded or other_protocol or header(response.headers, b"sec-websocket-extensions"):
        raise Rejection(502, "the server's answer is encoded, though we asked for it plain, and may hold a secret.")
