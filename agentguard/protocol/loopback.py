"""The daemon's interface to a sandbox's loopback network. Every socket here is non-blocking."""

import asyncio
import socket
from typing import Protocol

# Above the range of ephemeral ports, and not a common choice for a development server.
PROXY_PORT = 61080
RESOLVER = ("127.0.0.53", 53)


class Loopback(Protocol):
    """Opens sockets on a sandbox's loopback network. Each method raises OSError on failure."""

    async def listen(self, address: str, port: int) -> socket.socket:
        """Listen on a TCP address in the sandbox, adding the address if it is missing.

        An accepted socket's `getsockname` gives the address that the client connected to.
        """

    async def datagrams(self, address: str, port: int) -> socket.socket: ...

    async def connect(self, port: int, address: str | None = None) -> socket.socket:
        """Connect to a server on the sandbox's localhost, or on another of its IPv4 loopback addresses."""


async def ready(connection: socket.socket | int, *, to_write: bool = False) -> None:
    """Wait until `connection` is readable, or writable with `to_write`."""
    loop = asyncio.get_running_loop()
    add, remove = (loop.add_writer, loop.remove_writer) if to_write else (loop.add_reader, loop.remove_reader)
    happened = asyncio.Event()
    add(connection, happened.set)
    try:
        await happened.wait()
    finally:
        remove(connection)


async def connected(connection: socket.socket, address: str, port: int) -> socket.socket:
    """Connect the socket and return it. Close it on failure or cancellation."""
    try:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))
    except BaseException:
        connection.close()
        raise
    return connection


def family_of(address: str) -> socket.AddressFamily:
    """Return the address family of an IP address."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET
