"""A connection to a bus that is the user's own."""

import asyncio
import contextlib
import os
import socket
import struct
from typing import Any

from dbus_fast import DBusError, Message, MessageType
from dbus_fast.aio import MessageBus

from agentguard.util import timeouts

DRIVER = "org.freedesktop.DBus"
_SECONDS = timeouts.scaled(30)


class _RetryingSocket:
    """Wraps a socket to return 0 for EAGAIN, so that dbus-fast waits and does not take a full socket for broken."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, data: memoryview) -> int:
        try:
            return self._connection.send(data)
        except BlockingIOError:
            return 0
        except ConnectionError:
            return len(data)  # noticed by reading; dbus-fast would go on to use the descriptor that it has closed


class BusConnection:
    """A D-Bus connection over a Unix socket, to a bus that the user or root runs."""

    def __init__(self, address: str) -> None:
        # Over TCP, nobody can tell who is calling.
        if not (local := [one for one in address.split(";") if one.startswith("unix:")]):
            raise ConnectionError("it is not a Unix socket")
        self.bus = MessageBus(";".join(local))

    async def open(self) -> None:
        async with asyncio.timeout(_SECONDS):
            await self.bus.connect()
        writer: Any = self.bus._writer
        peer = writer.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        writer.sock = _RetryingSocket(writer.sock)
        # The bus vouches for each caller's identity, so whoever runs it can answer approvals.
        if struct.unpack("iII", peer)[1] not in (os.getuid(), 0):
            raise ConnectionError("it belongs to another user")

    async def ended(self) -> None:
        """Wait until the connection ends."""
        with contextlib.suppress(EOFError, OSError):
            await asyncio.shield(self.bus.wait_for_disconnect())  # type: ignore[no-untyped-call]

    def close(self) -> None:
        if self.bus.connected:
            self.bus.disconnect()

    def send(self, message: Message) -> None:
        if self.bus.connected:
            # A failed send ends the connection, which `ended` reports.
            self.bus.send(message).add_done_callback(lambda sent: sent.cancelled() or sent.exception())

    async def call(self, name: str, member: str, signature: str = "", *body: object) -> Message:
        """Call a service whose path and interface are spelled as its name is."""
        if not self.bus.connected:
            raise ConnectionError("the bus has ended")
        message = Message(name, "/" + name.replace(".", "/"), name, member, signature=signature, body=list(body))
        try:
            async with asyncio.timeout(_SECONDS):
                reply = await self.bus.call(message)
        except EOFError:
            reply = None
        if reply is None:
            raise ConnectionError("the bus has ended")
        if reply.message_type == MessageType.ERROR:
            raise DBusError(reply.error_name or "", str(reply.body[0]) if reply.body else "")
        return reply

    async def is_the_user(self, sender: str) -> bool:
        """Tell whether a sender runs as the daemon's own user."""
        return bool((await self.call(DRIVER, "GetConnectionUnixUser", "s", sender)).body[0] == os.getuid())

    async def process_of(self, sender: str) -> int:
        """Return a sender's process id."""
        return int((await self.call(DRIVER, "GetConnectionUnixProcessID", "s", sender)).body[0])
