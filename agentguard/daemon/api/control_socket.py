"""The control socket. A connection carries one request and its answer."""

import asyncio
import os
import socket
import struct

from agentguard import __version__
from agentguard.daemon.api.dbus_manager import BusManager
from agentguard.daemon.api.dispatch import Dispatcher, Text
from agentguard.daemon.api.errors import failure_of
from agentguard.errors import AgentGuardError, InvalidArgumentError
from agentguard.protocol import control, daemon_requests, frames, policy_requests, task_requests
from agentguard.protocol.channel import Channel, ChannelClosedError

_FRAME_LIMIT = 32 * 1024 * 1024  # several times the kernel's limit on arguments and variables
_ANY_PROTOCOL = (daemon_requests.Status, daemon_requests.Shutdown)  # so that any release can find and stop any daemon
_FOLLOWING = (
    task_requests.Logs,
    task_requests.Watch,
    task_requests.WatchTask,
    task_requests.WatchScreen,
    policy_requests.FollowAlerts,
    task_requests.Wait,
)


class ControlServer:
    """Accepts connections on the control socket and dispatches their requests."""

    def __init__(self, dispatcher: Dispatcher, buses: BusManager) -> None:
        self._dispatcher, self._buses = dispatcher, buses
        self._data_dir = dispatcher.app.manager.data_dir
        self._connections: set[asyncio.Task[None]] = set()
        self._followers: set[Channel] = set()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve a new connection if its peer is the daemon's own user, and close it otherwise."""
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        process, user, _ = struct.unpack("iII", peer)
        if user != os.getuid():
            writer.close()
            return
        connection = asyncio.create_task(self._serve(Channel(reader, writer, limit=_FRAME_LIMIT), process))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    def drop_followers(self) -> None:
        """Hang up on the clients that follow tasks, so that none takes the daemon's end for a task's."""
        for client in self._followers:
            client.abort()

    async def finish(self) -> None:
        """Wait up to a second for open requests to end."""
        if pending := self._connections:
            await asyncio.wait(pending, timeout=1)

    async def _serve(self, client: Channel, process: int) -> None:
        try:
            request = await self._receive(client, process)
            if isinstance(request, _FOLLOWING):
                self._followers.add(client)
            if isinstance(result := await self._dispatcher.dispatch(request, client), Text):
                await self._send_text(client, result)
                result = None
            client.send_message({"event": "result", "value": result})
        except ChannelClosedError:
            pass
        except Exception as error:
            client.send_message(failure_of(error, self._data_dir).to_message())
        finally:
            self._followers.discard(client)
            client.close()

    async def _receive(self, client: Channel, process: int) -> control.Request:
        try:
            fields = await client.receive_message()
        except ChannelClosedError as error:  # if the client has gone, nobody reads this
            raise InvalidArgumentError(
                f"the request is not valid: {error}.", "Send one frame that holds a JSON object."
            ) from None
        envelope = control.convert(fields, control.Envelope)
        kind = self._dispatcher.kinds.get(envelope.op)
        if not kind or (envelope.protocol != frames.PROTOCOL and kind not in _ANY_PROTOCOL):
            raise AgentGuardError(
                f"the running daemon is release {__version__}, which does not understand this command.",
                "agentguard daemon restart",
            )
        self._buses.on_request(envelope)
        return control.convert({**fields, "process": process}, kind)

    async def _send_text(self, client: Channel, text: Text) -> None:
        async with text.spooled(self._data_dir) as (notes, file):
            client.send_message({"event": "notes", **notes})
            while (data := file.read(frames.CHUNK)) and not client.closed:
                client.send(frames.STDOUT, data)
                await client.drain()
