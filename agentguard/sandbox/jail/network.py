"""Gives the daemon sockets that were made in a jail's network namespace, so that no traffic needs a relay.

The daemon made the user namespace that owns it, and so may bind its low ports and give it addresses.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import socket
import struct

from agentguard.protocol import loopback
from agentguard.sandbox.jail.child.namespaces import SOCKETS_AT_ONCE

_SIOCSIFADDR, _SIOCSIFNETMASK = 0x8916, 0x891C


class JailNetwork:
    """A jail's Loopback. It asks the launcher for more sockets as they run out."""

    def __init__(self, descriptors: list[int], launcher: socket.socket) -> None:
        self._namespace, datagram, *streams = descriptors
        self._datagram: int | None = datagram
        self._spare = {socket.AF_INET: streams, socket.AF_INET6: []}
        self._launcher = launcher
        self._fetching = asyncio.Lock()
        self._addresses: set[str] = set()
        self._closed = False

    async def _socket(self, family: socket.AddressFamily) -> socket.socket:
        async with self._fetching:
            if not self._spare[family] and not self._closed:
                await self._fetch(family)
            if not self._spare[family]:
                raise OSError(errno.EAFNOSUPPORT, "no socket can be made in the jail")
            made = socket.socket(fileno=self._spare[family].pop())
        made.setblocking(False)
        return made

    async def _fetch(self, family: socket.AddressFamily) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._launcher, [bytes([family])], [self._namespace, theirs.fileno()])
            await loopback.ready(ours)
            self._spare[family] += socket.recv_fds(ours, 1, SOCKETS_AT_ONCE)[1]
        for fd in self._spare[family]:
            os.set_inheritable(fd, False)
        if self._closed:
            self._drop_spares()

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
        fd, self._datagram = self._datagram, None
        if fd is None:
            raise OSError(errno.EADDRINUSE, "the jail's datagram socket is taken")
        made = socket.socket(fileno=fd)
        made.setblocking(False)
        made.bind((address, port))
        return made

    async def connect(self, port: int, address: str | None = None) -> socket.socket:
        if address:
            return await loopback.connected(await self._socket(socket.AF_INET), address, port)
        with contextlib.suppress(ConnectionRefusedError):
            return await loopback.connected(await self._socket(socket.AF_INET), "127.0.0.1", port)
        # Node's servers bind `localhost` to ::1 only.
        return await loopback.connected(await self._socket(socket.AF_INET6), "::1", port)

    def _drop_spares(self) -> None:
        for spares in self._spare.values():
            while spares:
                os.close(spares.pop())

    def close(self) -> None:
        self._closed = True
        self._drop_spares()
        os.close(self._namespace)
        if self._datagram is not None:
            os.close(self._datagram)
        self._datagram = None
