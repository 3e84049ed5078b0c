"""One task's proxy."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import h11

from agentguard.policy.hosts import Target, parse_target
from agentguard.policy.network import NetworkRules, Refusal, Route
from agentguard.policy.schema import Policy
from agentguard.proxy import credentials, dial, relay, trust
from agentguard.proxy.credentials import Secret
from agentguard.proxy.peer import READ_BYTES, Peer, Rejection
from agentguard.proxy.relay import Headers
from agentguard.proxy.scrub import Scrubber

if TYPE_CHECKING:
    from agentguard.proxy.authority import Authority

MAX_CONNECTIONS = 512
HANDSHAKE_SECONDS = 30  # for a client's first request, and for its TLS handshake
IDLE_SECONDS = 600  # between requests; an answer or a tunnel may be silent for any time

_log = logging.getLogger(__name__)
_OURS = frozenset({b"proxy-connection", b"proxy-authorization"})
# With these a server could send the secret back compressed.
_OBSCURING = frozenset({b"accept-encoding", b"sec-websocket-extensions", b"te"})


class Proxy:
    def __init__(
        self,
        policy: Policy,
        secrets: Mapping[str, Secret],
        env: Mapping[str, str],
        on_refusal: Callable[[Target, Refusal], None],
    ) -> None:
        self._rules = NetworkRules(policy.network, {name: policy.credentials[name].hosts for name in secrets})
        self._secrets = secrets
        self._on_refusal = on_refusal
        self._connections: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None
        self._authority: Authority | None = None
        if secrets:
            from agentguard.proxy import authority  # a tenth of a second, which most tasks can save

            self._authority = authority.Authority()
        extra = trust.extra_roots(policy.network.extra_ca, env)
        self._roots = trust.system_roots() + extra if secrets or extra else ""
        own = self._authority.certificate if self._authority else ""
        # For programs inside. Both are empty if the system's own roots are all they need.
        self.added_roots = extra + own
        self.all_roots = self._roots + own

    async def serve(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(self._accept, sock=listener, limit=READ_BYTES)

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.write(b"HTTP/1.1 503 agentguard: over %d connections at once\r\n\r\n" % MAX_CONNECTIONS)
            writer.close()
            return
        connection = asyncio.create_task(self._handle(Peer(reader, writer, we_serve=True)))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _handle(self, client: Peer) -> None:
        try:
            try:
                await self._converse(client)
            except h11.RemoteProtocolError as error:
                await client.reject(Rejection(error.error_status_hint, "the request is not valid HTTP/1.1."))
            except Rejection as rejection:
                await client.reject(rejection)
        except (OSError, h11.ProtocolError):
            pass  # either side has gone
        except Exception as error:
            # Only the type: the text could quote a header.
            _log.error("a connection was dropped after a %s", type(error).__name__)
        finally:
            client.close()

    async def _converse(self, client: Peer) -> None:
        server: Peer | None = None
        connected: Target | None = None
        opened: Target | None = None  # set once the client speaks TLS with us
        wait = HANDSHAKE_SECONDS
        try:
            while request := await _next_request(client, wait):
                if request.method == b"CONNECT" and not opened:
                    if not (opened := await self._connect(client, request)):
                        return
                    continue
                target, request, scrubber = self._inside_tls(request, opened) if opened else _plain(request)
                if server is None or target != connected or server.reader.at_eof() or not server.next_cycle():
                    if server:
                        server.close()
                    server, connected = await self._dial(target, tls=bool(opened)), target
                await relay.exchange(client, server, request, scrubber)
                if not client.next_cycle():
                    return
                wait = IDLE_SECONDS
        finally:
            if server:
                server.close()

    async def _connect(self, client: Peer, request: h11.Request) -> Target | None:
        """Tunnel to the end and return None, or open the connection and return its target."""
        target = _target(request.target, None)
        if not isinstance(await client.next_event(), h11.EndOfMessage):
            raise Rejection(400, "a CONNECT request has no body.")
        established = h11.Response(status_code=200, headers=[], reason=b"Connection established")
        if self._authority and self._rules.credentials_for(target):
            self._route(target)
            context = self._authority.server_context(target.host)
            # No wait between these two, or the client's hello could be read as plain bytes.
            client.writer.write(client.http.send(established))
            await client.writer.start_tls(context, ssl_handshake_timeout=HANDSHAKE_SECONDS)
            client.restart_http()
            return target
        server = await self._dial(target, tls=False)
        try:
            await client.send(established)
            await relay.splice(client, server)
        finally:
            server.close()
        return None

    def _refuse(self, target: Target, refusal: Refusal) -> Rejection:
        self._on_refusal(target, refusal)
        return Rejection(403, f"{target} was refused: {refusal.reason}. To allow it, the user can {refusal.fix}.")

    def _route(self, target: Target) -> Route:
        if isinstance(decision := self._rules.decide(target), Refusal):
            raise self._refuse(target, decision)
        return decision

    async def _dial(self, target: Target, *, tls: bool) -> Peer:
        route = self._route(target)
        if isinstance(found := await dial.addresses(target, route), Refusal):
            raise self._refuse(target, found)
        context: ssl.SSLContext | None = None
        if tls:
            context = await asyncio.to_thread(trust.client_context, self._roots)
        return await dial.connect(target, found, route.connect_to.port, context)

    def _inside_tls(self, request: h11.Request, target: Target) -> tuple[Target, h11.Request, Scrubber]:
        # Servers that share an address tell sites apart by these, and the secret must reach only this one.
        named = _target(relay.header(request.headers, b"host"), target.port)
        if named != target or not request.target.startswith(b"/") or request.method == b"CONNECT":
            raise Rejection(421, f"this connection is to {target}, and carries requests for that host alone.")
        known = [self._secrets[name] for name in self._rules.credentials_for(target)]
        undo = {secret.value().encode(): secret.placeholder.encode() for secret in known}
        headers: Headers = [(b"Accept-Encoding", b"identity")]
        for name, value in request.headers.raw_items():
            if name.lower() in credentials.AUTHENTICATION_HEADERS:
                real, more = credentials.swap(value, known)
                headers.append((name, real))
                undo |= more
            elif name.lower() not in _OURS | _OBSCURING:
                headers.append((name, value))
        searched = {secret: stand_in for secret, stand_in in undo.items() if len(secret) >= credentials.MIN_SEARCHED}
        return (
            target,
            h11.Request(method=request.method, target=request.target, headers=headers),
            Scrubber(searched),
        )


async def _next_request(client: Peer, seconds: float) -> h11.Request | None:
    async with asyncio.timeout(seconds):
        event = await client.next_event()
    if not isinstance(event, h11.Request):
        return None
    if relay.header(event.headers, b"transfer-encoding") and relay.header(event.headers, b"content-length"):
        raise Rejection(400, "the request has both Content-Length and Transfer-Encoding.")
    return event


def _target(authority: bytes, default_port: int | None) -> Target:
    try:
        return parse_target(authority.decode("latin-1"), default_port)
    except ValueError:
        raise Rejection(400, "the request does not name a valid host and port.") from None


def _plain(request: h11.Request) -> tuple[Target, h11.Request, Scrubber]:
    """A request for an http:// URL. No credential is ever added to one."""
    try:
        url = urlsplit(request.target.decode("latin-1"))
    except ValueError:
        url = None
    if url is None or url.scheme != "http":
        raise Rejection(400, "this is a proxy: send CONNECT, or a request for an http:// URL.")
    authority = url.netloc.encode("latin-1")
    path = request.target[len(b"http://") + len(authority) :]
    headers = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in {b"host", *_OURS}]
    target = _target(authority, 80)
    path = path if path.startswith(b"/") else b"/" + path
    return (
        target,
        h11.Request(method=request.method, target=path, headers=[(b"Host", authority), *headers]),
        Scrubber({}),
    )
