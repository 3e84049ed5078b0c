"""The settings and state that all of one task's connections share."""

import asyncio
import contextlib
import io
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import IO, Protocol

import h11

from agentguard import __version__
from agentguard.credentials import injection
from agentguard.credentials.secrets import Secret
from agentguard.policy.clouds import GOOGLE_TOKEN_SERVICE
from agentguard.policy.hosts import HostPattern, Target
from agentguard.policy.network import NetworkRules, private_address_refusal
from agentguard.policy.schema import Credential, Policy
from agentguard.proxy import limits
from agentguard.proxy.authorizer import Authorizer, ProxyObserver
from agentguard.proxy.dial import Dialer, PrivateAddressError, Resolver, resolve
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.http1 import Http1Server
from agentguard.proxy.http.http2 import Http2ServerConnection
from agentguard.proxy.http.issued_tokens import IssuedTokens
from agentguard.proxy.http.messages import Client, End, Headers, Request, RequestRejectedError, Response, Server, header
from agentguard.proxy.http.pool import ConnectionPool, Origin, UpstreamConnection
from agentguard.proxy.http.request_validation import RequestHead
from agentguard.proxy.streams import FairScheduler, Stream, Traffic
from agentguard.proxy.upstream_proxy import Upstream, Upstreams

_PAGE_BYTES = 8 * 1024 * 1024
_USER_AGENT = f"agentguard/{__version__}".encode()  # some firewalls refuse a request without one


class Fetch(Protocol):
    """Fetches a page for the proxy itself."""

    async def __call__(self, target: Target, tls: bool, path: str, headers: Mapping[str, str], /) -> tuple[int, bytes]:
        """Send a GET, and return the status and the start of the body. Raises OSError."""


class Indexes(Protocol):
    """The package indexes that the user's tools are set to use."""

    secrets: dict[str, Secret]
    secret_hosts: dict[str, list[str]]
    configured: list[Target]

    async def find(self, host: str, fetch: Fetch) -> dict[Target, bool]: ...

    def saw(self, target: Target, path: str) -> None: ...


class RecordReplay(Protocol):
    """A recording that is being made, or replayed."""

    offline: bool  # no server may be reached

    async def answer(
        self, head: RequestHead, body: Body, client: Client, forward: Callable[[RequestHead], Awaitable[None]]
    ) -> None:
        """Answer a request, recording or replaying it. `forward` passes the request to its server."""

    def unread(self, target: Target) -> None:
        """Note a connection that cannot be recorded or replayed, since it is not HTTP."""


Forward = Callable[[RequestHead, Body, Client], Awaitable[None]]


class Middleware(Protocol):
    """A step between an allowed request and its server, which never sees a secret.

    It holds the request by waiting, and refuses it by raising RequestRejectedError. It reads the body with
    `body.gather`, and the response and WebSocket messages, as they pass, with a Tap in `client.taps`.
    """

    async def __call__(self, head: RequestHead, body: Body, client: Client, forward: Forward, /) -> None:
        """Call `forward` with these three, or with stand-ins for them. It returns when the exchange has ended."""


class Trust(Protocol):
    """The roots by which servers are verified, and the source of the certificates that clients are shown."""

    @property
    def roots(self) -> str: ...

    def server_context(self, host: str) -> ssl.SSLContext: ...


@dataclass(frozen=True)
class ProxySettings:
    """The proxy's configuration, fixed before the sandbox exists."""

    policy: Policy
    secrets: Mapping[str, Secret]
    trust: Trust
    upstreams: Upstreams
    indexes: Indexes | None
    remotes: Collection[Target]  # the repository's, so that a push to one is seen

    @property
    def every_secret(self) -> list[Secret]:
        return [
            *self.secrets.values(),
            *(self.indexes.secrets.values() if self.indexes else ()),
            *self.upstreams.secrets,
        ]


def rules_of(policy: Policy, secrets: Collection[str], indexes: Indexes | None) -> NetworkRules:
    """Build the network rules from the policy, the available credentials and the package indexes."""
    hosts = {name: policy.credentials[name].hosts for name in secrets}
    hosts |= {name: (*hosts[name], str(GOOGLE_TOKEN_SERVICE)) for name in hosts if policy.credentials[name].is_google}
    rules = NetworkRules(policy.network, hosts, indexes.secret_hosts if indexes else {})
    rules.indexes = dict.fromkeys(indexes.configured if indexes else (), True)
    return rules


class ProxyContext:
    """One task's rules, credentials, traffic counts and means of connecting to servers."""

    def __init__(self, settings: ProxySettings, observer: ProxyObserver, resolver: Resolver = resolve) -> None:
        self.settings = settings
        self.policy = settings.policy
        self.observer = observer
        self.record_replay: RecordReplay | None = None
        self.middleware: list[Middleware] = []  # the first is outermost
        self.issued = IssuedTokens()
        self.turns = FairScheduler()
        self.traffic = Traffic()
        self.large_signed_bodies = asyncio.Semaphore(limits.LARGE_SIGNED_BODIES)
        self.authorizer = Authorizer(
            rules_of(self.policy, settings.secrets, settings.indexes), observer, self._find_indexes
        )
        self._dialer = Dialer(
            settings.upstreams, settings.trust.roots, self.turns, self.traffic, observer.carried, resolver
        )

    @property
    def rules(self) -> NetworkRules:
        return self.authorizer.rules

    def adopt(self, policy: Policy) -> None:
        """Switch to a policy that the user has added to, keeping the package indexes found so far."""
        rules = rules_of(policy, self.settings.secrets, self.settings.indexes)
        rules.indexes = self.rules.indexes
        self.policy, self.authorizer.rules = policy, rules

    async def _find_indexes(self, host: str) -> dict[Target, bool]:
        return await self.settings.indexes.find(host, self.page) if self.settings.indexes else {}

    def credentials(self, target: Target, *, tls: bool = True) -> list[tuple[Secret, Credential]]:
        """Return the credentials that belong to a target.

        For plain HTTP, fall back on those of the host's port 443: none is sent, but foreign keys are still refused.
        """
        own, indexes = self.settings.secrets, self.settings.indexes
        names = self.rules.credentials_for(target)
        if not names and not tls:
            names = self.rules.credentials_for(Target(target.host, 443))
        found = [(own[name], self.policy.credentials[name]) for name in names if name in own]
        return found + [(indexes.secrets[name], Credential()) for name in names if indexes and name not in own]

    def sends_in_plain(self, target: Target) -> bool:
        """Tell whether a target has credentials, and each of them may go to it without TLS."""
        known = self.credentials(target)
        return target.port != 443 and bool(known) and all(credential.plain_http for _, credential in known)

    def intercepts(self, target: Target) -> bool:
        """Tell whether to intercept a target: it has a credential or a rule, or a git push may go to it."""
        pushed_to = (HostPattern.parse(rule.repository.partition("/")[0]) for rule in self.policy.network.push)
        return (
            bool(self.rules.credentials_for(target))
            or any(self.policy.credentials[name].guards(target.host) for name in self.settings.secrets)
            or self.rules.has_rules(target)
            or target in self.settings.remotes
            or any(pattern.matches(target, (443,)) for pattern in pushed_to)
        )

    async def _open(self, target: Target, via: Upstream | None, *, tunnel: bool) -> Stream:
        if self.record_replay and self.record_replay.offline:
            raise RequestRejectedError(502, "a replay has no network.")
        try:
            return await self._dialer.open(target, self.rules.route(target), via, tunnel=tunnel)
        except PrivateAddressError as error:
            raise self.authorizer.refuse(target, private_address_refusal(target, error.addresses)) from None

    async def stream(self, target: Target, *, direct: bool = False) -> Stream:
        """Open a byte stream to a target, tunnelled through the upstream proxy if one applies and not `direct`."""
        via = None if direct else self._dialer.upstream(target, self.rules.route(target), plain_http=False)
        return await self._open(target, via, tunnel=True)

    async def connect(self, origin: Origin) -> UpstreamConnection:
        """Open an HTTP connection, in the version that the server chooses."""
        target = origin.target
        if not origin.tls:
            via = self._dialer.upstream(target, self.rules.route(target), plain_http=True)
            return UpstreamConnection(Http1Server(await self._open(target, via, tunnel=False)), origin, via)
        http2 = self.policy.network.http2 and not origin.upgrades
        stream = await self._dialer.secured(await self.stream(target), target, http2=http2)
        peer = Http2ServerConnection(stream) if stream.protocol == "h2" else Http1Server(stream)
        return UpstreamConnection(peer, origin, None)

    async def page(self, target: Target, tls: bool, path: str, headers: Mapping[str, str], /) -> tuple[int, bytes]:
        """GET a page for the proxy itself, unless policy denies the host. Return the status and the body's start."""
        if self.rules.denies(target):
            raise PermissionError
        out = io.BytesIO()
        given = [(name.encode(), value.encode()) for name, value in headers.items()]
        return await self.fetch(target, tls, path, given, None, out, _PAGE_BYTES), out.getvalue()

    async def fetch(
        self, target: Target, tls: bool, path: str, headers: Headers, body: bytes | None, out: IO[bytes], limit: int
    ) -> int:
        """Send a request for the proxy itself, write the body to `out` up to about `limit`, and return the status.

        No sandbox sees the response. Raises OSError.
        """
        try:
            if known := self.credentials(target, tls=tls):
                headers = (await injection.inject_credentials(headers, "", known, tls=tls)).headers
            headers = [(b"Host", str(target).removesuffix(":443" if tls else ":80").encode()), *headers]
            headers += [] if header(headers, b"user-agent") else [(b"User-Agent", _USER_AGENT)]
            headers += [(b"Content-Length", b"%d" % len(body))] if body else []
            request = Request(b"POST" if body else b"GET", path.encode(), headers)
            async with asyncio.timeout(limits.FETCH_SECONDS), contextlib.aclosing(ConnectionPool(self.connect)) as pool:
                server, connection, _ = await pool.acquire(Origin(target, tls))
                for event in (await connection.addressed(request), body or b"", End()):
                    await server.send(event)
                return await _save(server, out, limit)
        except (RequestRejectedError, injection.ForeignCredentialError, h11.ProtocolError):
            raise ConnectionError from None


async def _save(server: Server, out: IO[bytes], limit: int) -> int:
    status = 0
    while out.tell() < limit and not isinstance(event := await server.receive(), End):
        if isinstance(event, Response):
            status = event.status
        else:
            out.write(event)
    return status
