"""The listening sockets inside a sandbox that lead to the proxy, and the stub DNS resolver."""

import asyncio
import contextlib
import functools
import socket

from agentguard.policy.hosts import WEB_PORTS, Target
from agentguard.policy.network import LOCALHOST
from agentguard.protocol import docker
from agentguard.protocol.loopback import PROXY_PORT, RESOLVER, Loopback, ready
from agentguard.proxy import dns, limits
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.dns import Code
from agentguard.proxy.server import Proxy
from agentguard.proxy.streams import Plain
from agentguard.proxy.task_group import BoundedTaskGroup

_ANY = "0.0.0.0"
_OWN = "127.0.0.1"
_DOCKER_HOST = "host.docker.internal"


class Listeners:
    """Serves the proxy port, the resolver and the transparent listeners in one sandbox's network namespace."""

    def __init__(
        self,
        inside: Loopback,
        jobs: BoundedTaskGroup,
        proxy_context: ProxyContext,
        proxy: Proxy,
        *,
        containers: bool = False,
    ) -> None:
        """Set `containers` for a sandbox with a Docker engine, whose addresses `protocol/docker.py` describes."""
        self._containers = containers
        self._wildcard_ports = (docker.REDIRECT_PORT,) if containers else WEB_PORTS
        self._inside = inside
        self._jobs = jobs
        self._context = proxy_context
        self._proxy = proxy
        self._names = dns.Names(docker.NAME_ADDRESSES if containers else dns.LOOPBACK_ADDRESSES)
        self._direct: dict[tuple[str, int], Target] = {}
        self._listening: set[tuple[str, int]] = set()
        self._binding = asyncio.Lock()

    async def open(self) -> list[str]:
        """Start listening, and return a notice for each granted address that cannot be dialled directly inside."""
        jobs, inside = self._jobs, self._inside
        jobs.serve(await inside.listen(_OWN, PROXY_PORT), functools.partial(self._proxy.by_proxy_port, inside))
        for port in self._wildcard_ports:
            jobs.serve(await inside.listen(_ANY, port), self._by_address)
        resolver = (docker.VM_ADDRESS, RESOLVER[1]) if self._containers else RESOLVER
        jobs.serve(await inside.listen(*resolver), self._answer_stream)
        datagrams = await inside.datagrams(*resolver)
        jobs.start(self._answer_datagrams(datagrams), datagrams)
        notices = []
        for target in sorted(self._context.rules.addresses()):
            address = _OWN if target.host == LOCALHOST else target.host
            self._direct[address, target.port] = target
            if not await self._listen(address, target.port):
                notices.append(f"{target} can be reached only by programs that use the proxy variables.")
        return notices

    async def _listen(self, address: str, port: int) -> bool:
        """Listen on one address, and tell whether that worked.

        Binding is on demand and never to the wildcard, since a server inside may want the same port.
        """
        async with self._binding:
            if (address, port) in self._listening or (port in self._wildcard_ports and address.startswith("127.")):
                return True
            if len(self._listening) < limits.LISTENERS:
                with contextlib.suppress(OSError):
                    self._jobs.serve(await self._inside.listen(address, port), self._by_address)
                    self._listening.add((address, port))
            return (address, port) in self._listening

    async def _by_address(self, connection: socket.socket) -> None:
        address, port = connection.getsockname()[:2]
        host = self._names.by_address.get(address)
        if target := Target(host, port) if host else self._direct.get((address, port)):
            await self._proxy.by_address(connection, target)

    async def _answer(self, packet: bytes) -> bytes | None:
        if not (query := dns.parse(packet)):
            return None
        if not (host := query.host):
            return dns.answer(query, Code.NXDOMAIN if query.question else Code.FORMERR)
        if f".{host}".endswith(f".{LOCALHOST}"):
            return dns.answer(query, Code.NOERROR, _OWN)
        if self._containers and host == _DOCKER_HOST:
            return dns.answer(query, Code.NOERROR, docker.VM_ADDRESS)
        if self._containers and "." not in host and self._context.rules.name(host).unknown:
            return dns.answer(query, Code.NXDOMAIN)  # a container that is not up yet, and no host to ask about
        if not query.wants_address:
            return dns.answer(query, Code.NOERROR)
        if not await self._context.authorizer.name(host):
            return dns.answer(query, Code.NXDOMAIN)
        if not (address := self._names.address(host)):
            return dns.answer(query, Code.SERVFAIL)
        for port in () if self._containers else self._context.rules.ports(host):
            await self._listen(address, port)
        return dns.answer(query, Code.NOERROR, address)

    async def _answer_datagrams(self, resolver: socket.socket) -> None:
        places = asyncio.Semaphore(limits.QUERIES)

        async def reply(packet: bytes, sender: tuple[str, int]) -> None:
            try:
                if answer := await self._answer(packet):
                    resolver.sendto(answer, sender)
            finally:
                places.release()

        while True:
            await ready(resolver)
            await self._context.turns.take()
            with contextlib.suppress(OSError):
                packet, sender = resolver.recvfrom(1500)
                await places.acquire()
                self._jobs.start(reply(packet, sender))

    async def _answer_stream(self, connection: socket.socket) -> None:
        client = Plain(connection, self._context.turns)
        while True:
            await client.turns.take()
            async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
                end = 2 + int.from_bytes((await client.peek(2))[:2])
                if len(await client.peek(end)) < end:
                    return
                data = await client.read()
                client.unread(data[end:])
                if not (answer := await self._answer(data[2:end])):
                    return
                await client.write(len(answer).to_bytes(2) + answer)
