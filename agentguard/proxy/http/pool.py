"""The connections to servers that one client connection has opened, kept for its later requests."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from agentguard.policy.hosts import Target
from agentguard.proxy.http.http1 import Http1Server
from agentguard.proxy.http.messages import Request, Server, ServerConnection, UpstreamError
from agentguard.proxy.upstream_proxy import Upstream

_IDLE_CONNECTIONS = 8


class Origin(NamedTuple):
    """What a request needs of a connection."""

    target: Target
    tls: bool
    upgrades: bool = False  # only HTTP/1.1 can switch protocols


class UpstreamConnection(NamedTuple):
    """A connection to a server that speaks HTTP, or for plain HTTP to the upstream proxy."""

    peer: ServerConnection
    origin: Origin
    via: Upstream | None  # set only if the upstream proxy reads the requests (no CONNECT tunnel)

    async def addressed(self, request: Request) -> Request:
        """Return a request as it is sent here: for an upstream proxy, in absolute form and with its authorization."""
        if not self.via:
            return request
        url = b"http://" + str(self.origin.target).removesuffix(":80").encode() + request.path
        return Request(request.method, url, [*request.headers, *await self.via.authorization()])


class Lease(NamedTuple):
    """An exchange that has begun on a connection."""

    server: Server
    connection: UpstreamConnection
    reused: bool


class ConnectionPool:
    """Begins each exchange on a connection that has room for it, or else on a new one."""

    def __init__(self, connect: Callable[[Origin], Awaitable[UpstreamConnection]]) -> None:
        self._connect = connect
        self._connections: list[UpstreamConnection] = []
        self._dialling = asyncio.Lock()
        self._leases: list[Lease] = []

    async def acquire(self, origin: Origin) -> Lease:
        if not (lease := self._reuse(origin)):
            if any(isinstance(one.peer, Http1Server) for one in self._connections):
                lease = await self._dial(origin)
            else:
                async with self._dialling:  # if the server speaks HTTP/2, one connection serves all who wait
                    lease = self._reuse(origin) or await self._dial(origin)
        self._leases.append(lease)
        return lease

    async def release(self, lease: Lease) -> None:
        """End an exchange, and close the connections that are of no more use."""
        lease.server.close()
        self._leases.remove(lease)
        idle = [one for one in self._connections if not any(one is held.connection for held in self._leases)]
        if len(idle) > 1:
            kept = [one for one in idle if one.origin == lease.connection.origin and not one.peer.is_spent]
            await self._close([one for one in idle if one not in kept[:_IDLE_CONNECTIONS]])

    def _reuse(self, origin: Origin) -> Lease | None:
        for connection in self._connections:
            if connection.origin == origin and (server := connection.peer.exchange()):
                return Lease(server, connection, reused=True)
        return None

    async def _dial(self, origin: Origin) -> Lease:
        await self._close([one for one in self._connections if one.peer.is_spent])
        self._connections.append(connection := await self._connect(origin))
        if not (server := connection.peer.exchange()):
            raise UpstreamError
        return Lease(server, connection, reused=False)

    async def _close(self, connections: list[UpstreamConnection]) -> None:
        self._connections = [one for one in self._connections if one not in connections]
        await asyncio.shield(asyncio.gather(*(one.peer.aclose() for one in connections)))

    async def aclose(self) -> None:
        await self._close(self._connections)
