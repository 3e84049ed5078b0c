"""Sends HTTP requests for a pull, by the user's upstream proxy and CAs, and follows redirects."""

import asyncio
import contextlib
import ipaddress
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import h11

from agentguard import __version__
from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import Target, is_address, parse_target
from agentguard.policy.network import LOCALHOST, NetworkRules
from agentguard.policy.schema import NetworkPolicy
from agentguard.proxy import dial
from agentguard.proxy.http.http1 import Http1Server
from agentguard.proxy.http.messages import End, Request, RequestRejectedError, Response, UpstreamError
from agentguard.proxy.streams import FairScheduler, Stream, Traffic
from agentguard.proxy.tls.ca_bundle import TrustStore
from agentguard.proxy.upstream_proxy import Upstreams
from agentguard.util import timeouts

SILENCE_SECONDS = timeouts.scaled(60)

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10


class TransferError(AgentGuardError):
    """A connection has failed in a way that another try may not."""


class Url(NamedTuple):
    """An HTTP URL. Only its origin is ever shown, since its query may be a signature."""

    tls: bool
    target: Target
    path: str

    @classmethod
    def parse(cls, text: str) -> "Url":
        try:
            parts = urlsplit(text)
            target = parse_target(parts.netloc, {"http": 80, "https": 443}[parts.scheme])
        except (KeyError, ValueError):
            raise AgentGuardError("the registry refers to something that is no HTTP URL.") from None
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return cls(parts.scheme == "https", target, quote(path, safe="%/?&=:@+,;!$'()*[]"))

    @property
    def authority(self) -> str:
        return str(self.target).removesuffix(":443" if self.tls else ":80")

    @property
    def origin(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"


def is_this_machine(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if is_address(host) else host == LOCALHOST


class RegistryResponse:
    """A response whose body is still to be read."""

    def __init__(self, url: Url, head: Response, server: Http1Server) -> None:
        self.url, self.status, self._head, self._server = url, head.status, head, server

    def headers(self, name: str) -> list[str]:
        return [value.decode("latin-1") for key, value in self._head.headers if key.lower() == name.encode()]

    async def pieces(self) -> AsyncIterator[bytes]:
        while not isinstance(event := await _receive(self._server, self.url), End):
            if isinstance(event, bytes):
                yield event

    async def read(self, limit: int) -> bytes:
        content = bytearray()
        async for piece in self.pieces():
            content += piece
            if len(content) > limit:
                raise AgentGuardError(f"an answer of {self.url.authority} is over the limit of {limit >> 10} KiB.")
        return bytes(content)


async def _receive(server: Http1Server, url: Url) -> Response | bytes | End:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await server.receive()
    except TimeoutError:
        raise TransferError(f"{url.authority} has been silent for {SILENCE_SECONDS} seconds.", "Try again.") from None
    except UpstreamError:
        raise TransferError(f"{url.authority} broke the connection off.", "Try again.") from None


class Transport:
    """The connections of one pull.

    The user has named the registry, so it may be anywhere. A public one cannot lead on to a private address.
    """

    def __init__(self, registry_host: str, network: NetworkPolicy, env: Mapping[str, str]) -> None:
        self._registry_host, self._rules = registry_host, NetworkRules(network, {})
        self._is_private = is_this_machine(registry_host)
        self._has_connected = False  # from then on, a change of the registry's address does not make it private
        roots = TrustStore(network.extra_ca, (), env, intercepts=False).roots
        self._dialer = dial.Dialer(
            Upstreams(network, env), roots, FairScheduler(), Traffic(), lambda *_: None, dial.resolve
        )

    @contextlib.asynccontextmanager
    async def request(self, url: Url, headers: Mapping[str, str], body: bytes = b"") -> AsyncIterator[RegistryResponse]:
        """GET a URL, or POST a body. The Authorization header and the body go to no other origin."""
        first = url.origin
        for _ in range(_MAX_REDIRECTS):
            if url.origin != first:
                headers, body = {name: headers[name] for name in headers.keys() & {"Accept"}}, b""
            async with contextlib.aclosing(Http1Server(await self._connect(url))) as server:
                answer = await _exchange(server, url, headers, body)
                if answer.status not in _REDIRECTS or not (places := answer.headers("location")):
                    yield answer
                    return
            with contextlib.suppress(ValueError):
                url = Url.parse(urljoin(url.origin + url.path, places[0]))
        raise AgentGuardError(f"{first} redirects more than {_MAX_REDIRECTS} times.")

    async def _connect(self, url: Url) -> Stream:
        target = url.target
        if not url.tls and not (is_this_machine(target.host) and is_this_machine(self._registry_host)):
            raise AgentGuardError(
                f"the registry leads to {url.origin}, which has no TLS.",
                "Only a registry on this machine's loopback may do without.",
            )
        route = self._rules.route(target)
        via = self._dialer.upstream(target, route, plain_http=False)
        try:
            stream = await self._dialer.open(target, route._replace(named=route.named or self._is_private), via)
            self._has_connected = True
            return await self._dialer.secured(stream, target) if url.tls else stream
        except dial.PrivateAddressError:
            if self._has_connected:
                raise AgentGuardError(
                    f"the registry is public, but leads to {target}, which has a private address.",
                    "If that is right, name its address in network.resolve.",
                ) from None
        except RequestRejectedError as error:
            raise AgentGuardError(str(error), "Check the reference, and [network] in your config.") from None
        self._is_private = True
        return await self._connect(url)


async def _exchange(server: Http1Server, url: Url, headers: Mapping[str, str], body: bytes) -> RegistryResponse:
    fields = {"Host": url.authority, "User-Agent": f"agentguard/{__version__}", **headers}
    fields |= {"Content-Length": str(len(body))} if body else {}
    encoded = [(name.encode(), value.encode()) for name, value in fields.items()]
    try:
        for event in (Request(b"POST" if body else b"GET", url.path.encode(), encoded), body, End()):
            await server.send(event)
    except (OSError, h11.ProtocolError):
        raise TransferError(f"cannot send a request to {url.authority}.", "Try again.") from None
    while not isinstance(head := await _receive(server, url), Response) or head.status < 200:
        pass
    return RegistryResponse(url, head, server)
