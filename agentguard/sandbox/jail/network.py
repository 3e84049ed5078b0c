"""Gives the proxy sockets that were made in a jail's network namespace, so that no traffic needs a relay.

Our user made the user namespace that owns it, and so may bind its low ports and give it addresses.
"""

import asyncio
import contextlib
import errno
import fcntl
import socket
import struct

from agentguard.protocol import loopback
from agentguard.sandbox.jail.monitor_client import MonitorClient

_SIOCSIFADDR, _SIOCSIFNETMASK = 0x8916, 0x891C


class JailNetwork:
    """A jail's Loopback. It asks the monitor for more sockets as they run out."""

    def __init__(self, monitor: MonitorClient) -> None:
        self._monitor = monitor
        self._spare: dict[tuple[int, int], list[socket.socket]] = {}
        self._fetching = asyncio.Lock()
        self._addresses: set[str] = set()

    async def _socket(self, family: socket.AddressFamily, kind: int = socket.SOCK_STREAM) -> socket.socket:
        async with self._fetching:
            if not (spare := self._spare.setdefault((family, kind), [])):
                _, fds = await self._monitor.ask(op="sockets", family=family, type=kind)
                spare += [socket.socket(fileno=fd) for fd in fds]
            if not spare:
                raise OSError(errno.EAFNOSUPPORT, "no socket can be made in the jail")
            made = spare.pop()
        made.setblocking(False)
        return made

    async def listen(self, address: str, port: int) -> socket.socket:
        listener = await self._socket(loopback.family_of(address))
        try:
            # While 127.0.0.1 is the only address, glibc assumes there is no IPv4, and some look-ups fail with no query.
            needed = address == loopback.RESOLVER[0] or not address.startswith(("127.", "0."))
            if listener.family == socket.AF_INET and needed:
                self._add_address(listener, address)
            # Shared between our own sockets, so that one address can be served beside all the others.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.bind((address, port))
            listener.listen(512)
        except OSError:
            listener.close()
            raise
        return listener

    def _add_address(self, handle: socket.socket, address: str) -> None:
        if address not in self._addresses:
            label = b"lo:%d" % len(self._addresses)
            for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.255")):
                fcntl.ioctl(handle, request, struct.pack("16sH2x4s16x", label, socket.AF_INET, socket.inet_aton(value)))
            self._addresses.add(address)

    async def datagrams(self, address: str, port: int) -> socket.socket:
        made = await self._socket(socket.AF_INET, socket.SOCK_DGRAM)
        made.bind((address, port))
        return made

    async def connect(self, port: int, address: str | None = None) -> socket.socket:
        if address:
            return await loopback.connected(await self._socket(socket.AF_INET), address, port)
        with contextlib.suppress(ConnectionRefusedError):
            return await loopback.connected(await self._socket(socket.AF_INET), "127.0.0.1", port)
        # Node's servers bind `localhost` to ::1 only.
        return await loopback.connected(await self._socket(socket.AF_INET6), "::1", port)

    def close(self) -> None:
        for spare in self._spare.values():
            while spare:
                spare.pop().close()
