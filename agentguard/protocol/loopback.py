"""A sandbox's own network, as the daemon reaches into it. Every socket here is non-blocking."""

import asyncio
import socket
from typing import Protocol

# Above the range of ephemeral ports, and nobody's favourite for a development server.
PROXY_PORT = 61080
RESOLVER = ("127.0.0.53", 53)


class Loopback(Protocol):
    """Each method raises OSError if it cannot be done."""

    async def listen(self, address: str, port: int) -> socket.socket:
        """The sandbox gets the address if it lacks it. An accepted socket's own name is what the client dialled."""

    async def datagrams(self, address: str, port: int) -> socket.socket: ...

    async def connect(self, port: int, address: str | None = None) -> socket.socket:
        """Connect to a server on the sandbox's localhost, or on another of its IPv4 loopback addresses."""


async def ready(connection: socket.socket | int, *, to_write: bool = False) -> None:
    loop = asyncio.get_running_loop()
    add, remove = (loop.add_writer, loop.remove_writer) if to_write else (loop.add_reader, loop.remove_reader)
    happened = asyncio.Event()
    add(connection, happened.set)
    try:
        await happened.wait()
    finally:
        remove(connection)


async def connected(connection: socket.socket, address: str, port: int) -> socket.socket:
    """The socket is closed unless it is returned."""
    try:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))
    except BaseException:
        connection.close()
        raise
    return connection


def job_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
