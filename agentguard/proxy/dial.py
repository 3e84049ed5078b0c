"""Connecting to an allowed host: resolve once, check the addresses, connect to a checked one."""

import asyncio
import contextlib
import errno
import functools
import os
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohappyeyeballs
import h11

from agentguard.policy import network
from agentguard.policy.hosts import Target, is_address
from agentguard.policy.network import LOCALHOST, Route
from agentguard.protocol import loopback
from agentguard.proxy import limits
from agentguard.proxy.http.http1 import Http1Connection
from agentguard.proxy.http.messages import RequestRejectedError
from agentguard.proxy.streams import FairScheduler, Plain, Stream, Tls, Traffic
from agentguard.proxy.tls import ca_bundle
from agentguard.proxy.upstream_proxy import Upstream, Upstreams
from agentguard.util import timeouts

_FAMILIES = (socket.AF_INET6, socket.AF_INET)
_LOOKUP_BESIDE_A_PROXY_SECONDS = timeouts.scaled(2)
# getaddrinfo can hang, so it must not use the threads that git and the disk need. Each task has its own limit.
_LOOKUP_THREADS = ThreadPoolExecutor(sys.maxsize)

Resolver = Callable[[str], Coroutine[Any, Any, list[str] | str]]


class PrivateAddressError(Exception):
    """The name resolves only to private addresses, which the user has not granted."""

    def __init__(self, addresses: list[str]) -> None:
        self.addresses = addresses  # but for this machine's own


def is_own_address(address: str) -> bool:
    """Tell whether an address is one of this machine's, by binding to it, which sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            if not _may_bind_anything(probe.family):
                return True
            # Then ask the routing table, which sends nothing either: it picks an own address as the source.
            with socket.socket(probe.family, socket.SOCK_DGRAM) as route:
                route.connect((address, 9))
                return bool(route.getsockname()[0] == address)
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.ENETUNREACH)


def _may_bind_anything(family: int) -> bool:
    with open(f"/proc/sys/net/ipv{6 if family == socket.AF_INET6 else 4}/ip_nonlocal_bind") as setting:
        return setting.read().strip() != "0"


def _public(addresses: list[str], route: Route) -> list[str]:
    others = [address for address in addresses if not is_own_address(address)]
    if found := [address for address in others if network.is_public(address, route.public_ranges)]:
        return found
    raise PrivateAddressError(others)


async def _first_to_answer(addresses: list[str], port: int) -> socket.socket:
    """Try addresses of either family in turn, without waiting for one to fail (RFC 8305). Raises OSError."""
    families = {family: [one for one in addresses if loopback.family_of(one) == family] for family in _FAMILIES}
    tried = [one for one in addresses if one in families[loopback.family_of(one)][: limits.ADDRESSES]]
    places = [(loopback.family_of(one), socket.SOCK_STREAM, 0, "", (one, port)) for one in tried]
    async with asyncio.timeout(limits.CONNECT_SECONDS + limits.CONNECTION_ATTEMPT_DELAY * (len(tried) - 1)):
        try:
            return await aiohappyeyeballs.start_connection(places, happy_eyeballs_delay=limits.CONNECTION_ATTEMPT_DELAY)
        except RuntimeError as error:  # uvloop's, for a socket that it cannot use
            raise OSError(str(error)) from None


@contextlib.asynccontextmanager
async def _closing_on_error(stream: Stream) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        stream.close()
        raise


class Dialer:
    """Opens TCP and TLS connections to servers, directly or through an upstream proxy."""

    def __init__(
        self,
        upstreams: Upstreams,
        roots: str,
        turns: FairScheduler,
        traffic: Traffic,
        carried: Callable[[Target, Traffic], None],
        resolver: Resolver,
    ) -> None:
        self._resolver = resolver
        self._carried = carried
        self._upstreams = upstreams
        self._roots = roots
        self._turns = turns
        self._traffic = traffic
        self._lookups = asyncio.Semaphore(limits.LOOKUPS)

    def upstream(self, target: Target, route: Route, *, plain_http: bool) -> Upstream | None:
        """Return the upstream proxy for a target: None if there is none, or `network.resolve` says where to connect."""
        return self._upstreams.to(target, plain_http=plain_http) if route.connect_to == target else None

    async def open(self, target: Target, route: Route, via: Upstream | None, *, tunnel: bool = True) -> Stream:
        """Connect to a target. Without `tunnel`, the stream leads to the upstream proxy itself.

        Raises PrivateAddressError or RequestRejectedError.
        """
        at_close = functools.partial(self._carried, target)
        if not via:
            found = await self._look_up(route.connect_to.host)
            return await self._connect(
                target, found if route.named else _public(found, route), route.connect_to.port, at_close
            )
        # The proxy resolves the name, and often only it can. But what we can tell to be private stays closed.
        if not route.named:
            with contextlib.suppress(RequestRejectedError, TimeoutError):
                async with asyncio.timeout(_LOOKUP_BESIDE_A_PROXY_SECONDS):
                    _public(await self._look_up(target.host), route)
        stream = await self._connect(via.address, await self._look_up(via.address.host), via.address.port, at_close)
        stream = await self.secured(stream, via.address) if via.tls else stream
        if tunnel:
            async with _closing_on_error(stream):
                await _ask_for_tunnel(Http1Connection(stream, we_serve=False), target, via)
        return stream

    async def _look_up(self, host: str) -> list[str]:
        if host == LOCALHOST or is_address(host):
            return ["127.0.0.1", "::1"] if host == LOCALHOST else [host]
        # The semaphore is released when the thread ends, even if the client has left long before.
        await self._lookups.acquire()
        lookup = asyncio.create_task(self._resolver(host))
        lookup.add_done_callback(lambda _: self._lookups.release())
        if isinstance(found := await asyncio.shield(lookup), str):
            raise RequestRejectedError(502, f"cannot resolve {host}: {found}.")
        return found

    async def _connect(
        self, target: Target, addresses: list[str], port: int, at_close: Callable[[Traffic], None]
    ) -> Stream:
        try:
            connection = await _first_to_answer(addresses, port)
        except OSError as error:
            problem = "no answer in time" if isinstance(error, TimeoutError) else "none of its addresses answers"
            problem = os.strerror(error.errno) if error.errno else problem
            raise RequestRejectedError(502, f"cannot connect to {target}: {problem}.") from None
        # An answer may be silent for any time, so only this tells of a server that has vanished.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return Plain(connection, self._turns, self._traffic, at_close)

    async def secured(self, stream: Stream, target: Target, *, http2: bool = False) -> Tls:
        """Start TLS on a stream as the client, verifying the target's certificate."""
        try:
            async with _closing_on_error(stream):
                context = await asyncio.to_thread(ca_bundle.client_context, self._roots)
                async with asyncio.timeout(limits.CONNECT_SECONDS):
                    return await Tls(stream, context, target.host, http2=http2).handshake()
        except ssl.SSLCertVerificationError as error:
            raise RequestRejectedError(
                502,
                f"the certificate of {target} is not trusted: {error.verify_message}. "
                "If it comes from a private CA, the user can add that to network.extra_ca.",
            ) from None
        except OSError:
            raise RequestRejectedError(502, f"the TLS handshake with {target} failed.") from None


async def resolve(host: str) -> list[str] | str:
    """Return a host's addresses, or else the error's text."""
    return await asyncio.get_running_loop().run_in_executor(_LOOKUP_THREADS, _addresses, host)


def _addresses(host: str) -> list[str] | str:
    try:
        return list(dict.fromkeys(str(one[4][0]) for one in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))
    except OSError as error:
        return str(error.strerror)


async def _ask_for_tunnel(proxy: Http1Connection, target: Target, via: Upstream) -> None:
    """Send CONNECT to the upstream proxy. Only a refusal's status is passed on: the rest may quote the password."""
    headers = [(b"Host", str(target).encode()), *await via.authorization()]
    try:
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            await proxy.send(h11.Request(method="CONNECT", target=str(target), headers=headers))
            await proxy.send(h11.EndOfMessage())
            answer = await proxy.next_event()
    except (OSError, h11.ProtocolError):
        answer = None
    if not isinstance(answer, h11.Response):
        raise RequestRejectedError(502, f"the upstream proxy {via.address} did not answer.")
    if answer.status_code // 100 != 2:
        raise refused_by(via, target, answer.status_code)
    proxy.raw()


def refused_by(via: Upstream, target: Target, status: int) -> RequestRejectedError:
    fix = " The user can give its password in HTTPS_PROXY or network.proxy_password." if status == 407 else ""
    return RequestRejectedError(502, f"the upstream proxy {via.address} refused {target} with status {status}.{fix}")
