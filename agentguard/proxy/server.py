"""One task's proxy server: tunnels or intercepts each new connection."""

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator

import h11

from agentguard.policy.hosts import WEB_PORTS, Target
from agentguard.policy.network import is_private
from agentguard.protocol import git_ssh
from agentguard.protocol.loopback import Loopback
from agentguard.proxy import limits, localhost, tunnel
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.git_push import Pushes
from agentguard.proxy.git_ssh import SshRelay
from agentguard.proxy.http import forward, request_validation
from agentguard.proxy.http.handler import HttpHandler, admits_later
from agentguard.proxy.http.http1 import Http1Client, Http1Connection, lingering_close
from agentguard.proxy.http.http2 import Http2ClientConnection
from agentguard.proxy.http.http2_connection import Http2Stream
from agentguard.proxy.http.messages import Client, Request, RequestRejectedError
from agentguard.proxy.streams import Plain, Stream, Tls
from agentguard.proxy.tls import client_hello
from agentguard.util import timeouts

_SILENT_SECONDS = timeouts.scaled(1)  # then the protocol is taken for one in which the server speaks first
_REQUEST_LINE = re.compile(rb"(?:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|PROPFIND) /")
_ONLY_HTTP2 = re.compile(rb"\x00\x10\x00(?:\x05\x00\x03|\x0e\x00\x0c\x08grpc-exp)\x02h2")  # the whole ALPN extension


async def _speaks_http(client: Stream, target: Target, *, http2: bool) -> bool:
    """Tell from a client's first bytes whether it speaks HTTP that the proxy can read, in TLS or not."""
    try:
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS if target.port in WEB_PORTS else _SILENT_SECONDS):
            if not client_hello.is_tls(start := await client.peek(10)):
                return not start or bool(_REQUEST_LINE.match(start))
            start = await client.peek(5 + int.from_bytes(start[3:5]))
    except TimeoutError:
        return False
    return http2 if _ONLY_HTTP2.search(start) else b"\x08http/1.1" in start or target.port == 443


@contextlib.asynccontextmanager
async def _answering(client: Http1Connection) -> AsyncIterator[None]:
    """Turn a rejection or a protocol error in the block into an error response."""
    try:
        yield
    except h11.RemoteProtocolError as error:
        if error.error_status_hint == 431:
            await client.reject(
                RequestRejectedError(431, f"the headers are over the limit of {limits.HEADER_BYTES} bytes.")
            )
        else:
            await client.reject(
                RequestRejectedError(400, "the request is not valid HTTP/1.1, or its length is ambiguous.")
            )
    except RequestRejectedError as rejection:
        await client.reject(rejection)


class Proxy:
    """Serves connections from the sandbox, as an explicit or a transparent proxy."""

    def __init__(self, proxy_context: ProxyContext, pushes: Pushes, ssh: SshRelay | None = None) -> None:
        self._context = proxy_context
        self._pushes = pushes
        self._ssh = ssh
        self._signing = asyncio.Lock()
        self._http2_streams: set[Http2Stream] = set()

    async def by_proxy_port(self, inside: Loopback, connection: socket.socket) -> None:
        """Serve a client that connected to the proxy port: CONNECT, absolute-form requests, or git over SSH."""
        client = Http1Connection(Plain(connection, self._context.turns), we_serve=True)
        async with _answering(client), contextlib.aclosing(HttpHandler(self._context, self._pushes)) as handler:
            async for request in _requests(client):
                if request.method == b"CONNECT":
                    await self._connect(inside, client, request_validation.target_of(request.path, None))
                    break
                if request.method == git_ssh.METHOD and self._ssh:
                    await self._ssh.serve(client, request)
                    break
                head = request_validation.for_proxy(request)
                target, tls = head.request.target, head.request.tls
                if not tls and (server := await localhost.connect(inside, self._context, target)):
                    await localhost.forward(Http1Client(client), server, head)
                else:
                    await handler.answer(head, Http1Client(client))

    async def _connect(self, inside: Loopback, client: Http1Connection, target: Target) -> None:
        if not isinstance(await client.next_event(), h11.EndOfMessage):
            raise RequestRejectedError(400, "a CONNECT request has no body.")
        established = h11.Response(status_code=200, headers=[], reason=b"Connection established")
        if own := await localhost.connect(inside, self._context, target):
            with contextlib.closing(own):
                await client.send(established)
                return await forward.splice(client.raw(), own)
        if admits_later(self._context, target):
            await client.send(established)
            return await self._read(client.raw(), target, by_person=None)
        by_person = await self._context.authorizer.connection(target, client.stream)
        if self._is_read(target) or self._context.record_replay:
            await client.send(established)
            return await self._read_or_note(client.raw(), target, by_person=by_person, direct=False)
        with contextlib.closing(await self._context.stream(target)) as server:
            await client.send(established)
            return await self._tunnel(client.raw(), server, target)

    async def by_address(self, connection: socket.socket, target: Target) -> None:
        """Serve, as a transparent proxy, a client that dialled the target's address."""
        client = Plain(connection, self._context.turns)
        try:
            by_person = await self._context.authorizer.connection(target, client)
            # Outside, a client of another port that knows of no proxy would not go through the company's.
            direct = target.port != 443
            if self._is_read(target) or self._context.record_replay:
                return await self._read_or_note(client, target, by_person=by_person, direct=direct)
            with contextlib.closing(await self._context.stream(target, direct=direct)) as server:
                return await self._tunnel(client, server, target)
        except RequestRejectedError as rejection:
            if target.port == 80:
                await Http1Connection(client, we_serve=True).reject(rejection)
            elif target.port == 443:
                await lingering_close(client, client_hello.ACCESS_DENIED)

    def _is_read(self, target: Target) -> bool:
        """Tell whether to read a target's requests. Public plain HTTP always is read: only `Host` names the site."""
        return self._context.intercepts(target) or (target.port == 80 and not is_private(target))

    async def _tunnel(self, client: Stream, server: Stream, target: Target) -> None:
        try:
            await tunnel.carry(client, server, target, self._context.authorizer)
        except RequestRejectedError:
            await lingering_close(client, client_hello.ACCESS_DENIED)

    async def _read_or_note(self, client: Stream, target: Target, *, by_person: bool, direct: bool) -> None:
        """Intercept a connection. While recording or replaying, note one that is not HTTP and try to tunnel it."""
        if (
            not (record_replay := self._context.record_replay)
            or self._is_read(target)
            or await _speaks_http(client, target, http2=self._context.policy.network.http2)
        ):
            return await self._read(client, target, by_person=by_person)
        record_replay.unread(target)
        with contextlib.closing(await self._context.stream(target, direct=direct)) as server:
            return await self._tunnel(client, server, target)

    async def _read(self, stream: Stream, target: Target, *, by_person: bool | None) -> None:
        """Serve a connection's requests, terminating TLS where needed. `by_person` is None if not yet authorized."""
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            tls = client_hello.is_tls(await stream.peek(2))
            if tls and (by_person is None or self._context.intercepts(target) or self._context.record_replay):
                async with self._signing:
                    context = await asyncio.to_thread(self._context.settings.trust.server_context, target.host)
                stream = await Tls(stream, context, None, http2=self._context.policy.network.http2).handshake()
        if tls and not isinstance(stream, Tls):
            with contextlib.closing(await self._context.stream(target)) as server:
                return await self._tunnel(stream, server, target)
        async with contextlib.aclosing(HttpHandler(self._context, self._pushes)) as handler:
            if by_person is not None:
                handler.admitted(target, by_person=by_person)

            async def answer(request: Request, client: Client) -> None:
                await handler.answer(request_validation.for_server(request, target, tls=tls), client)

            if isinstance(stream, Tls) and stream.protocol == "h2":
                await Http2ClientConnection(stream, answer, self._http2_streams).serve()
                return await lingering_close(stream, b"")
            async with _answering(connection := Http1Connection(stream, we_serve=True)):
                async for request in _requests(connection):
                    await answer(request, Http1Client(connection))
        return None


async def _requests(client: Http1Connection) -> AsyncIterator[Request]:
    seconds = limits.HANDSHAKE_SECONDS
    while request := await client.next_request(seconds):
        yield request
        if not client.next_cycle():
            if client.http.our_state in (h11.DONE, h11.MUST_CLOSE):
                await lingering_close(client.stream, b"")
            return
        seconds = limits.IDLE_SECONDS
