"""The control socket. A connection carries one request; `run` and `attach` then carry the streams."""

import asyncio
import contextlib
import logging
import os
import socket
import sqlite3
import struct
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from agentguard import __version__, channel, wire
from agentguard.channel import Channel, ChannelClosed
from agentguard.daemon import doctor
from agentguard.daemon.launch import Request
from agentguard.daemon.lifecycle import State
from agentguard.daemon.service import Service
from agentguard.daemon.session import Session, Terminal
from agentguard.errors import Failure

_FRAME_LIMIT = 32 * 1024 * 1024  # several times the kernel's limit on arguments and variables
_ANY_PROTOCOL = ("status", "shutdown")  # so that any release can find and stop any daemon

_log = logging.getLogger(__name__)
_Fields = dict[str, Any]


class Control:
    def __init__(self, service: Service, shutdown: Callable[[], None]) -> None:
        self._service = service
        self._shutdown = shutdown
        self._connections: set[asyncio.Task[None]] = set()
        self._operations: dict[str, Callable[[Channel, _Fields], Awaitable[object]]] = {
            "status": self._status,
            "shutdown": self._stop_daemon,
            "run": self._run,
            "attach": self._attach,
            "logs": self._logs,
            "list": self._list,
            "show": self._show,
            "stop": self._stop,
            "remove": self._remove,
            "doctor": self._doctor,
        }

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] != os.getuid():
            writer.close()
            return
        connection = asyncio.create_task(self._serve(Channel(reader, writer, limit=_FRAME_LIMIT)))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def finish(self) -> None:
        """Give the last answers a moment to go out."""
        if self._connections:
            await asyncio.wait(self._connections, timeout=1)

    async def _serve(self, client: Channel) -> None:
        try:
            request = await client.receive_message()
            operation = request.get("op", "")
            if operation not in _ANY_PROTOCOL and (
                request.get("protocol") != wire.PROTOCOL or operation not in self._operations
            ):
                raise Failure(
                    f"the running daemon is release {__version__}, which does not understand this command.",
                    "When its tasks have ended: agentguard daemon stop",
                )
            client.say({"event": "result", "value": await self._operations[operation](client, request)})
        except ChannelClosed:
            pass
        except Failure as failure:
            client.say(failure.to_message())
        except (OSError, sqlite3.OperationalError) as error:
            fix = f"Check that {self._service.data_dir} is writable and its disk has room."
            client.say(Failure(f"{error}.", fix).to_message())
        except Exception as error:
            _log.exception("a request failed")
            log = os.path.join(self._service.data_dir, "daemon.log")
            client.say(
                Failure(f"internal error: {type(error).__name__}.", f"Please report it, with {log}.").to_message()
            )
        finally:
            client.close()

    async def _status(self, client: Channel, request: _Fields) -> object:
        service = self._service
        return {
            "running": True,
            "pid": os.getpid(),
            "version": __version__,
            "active_tasks": service.active(),
            "data_dir": service.data_dir,
        }

    async def _stop_daemon(self, client: Channel, request: _Fields) -> object:
        self._shutdown()
        return await self._status(client, request)

    async def _list(self, client: Channel, request: _Fields) -> object:
        return [task.public() for task in self._service.tasks()]

    async def _show(self, client: Channel, request: _Fields) -> object:
        return self._service.task(request["name"]).public()

    async def _stop(self, client: Channel, request: _Fields) -> object:
        return (await self._service.stop(request["name"])).public()

    async def _remove(self, client: Channel, request: _Fields) -> object:
        return (await self._service.remove(request["name"], force=request["force"])).public()

    async def _doctor(self, client: Channel, request: _Fields) -> object:
        return msgspec.to_builtins(await doctor.examine(self._service, request["env"]))

    async def _logs(self, client: Channel, request: _Fields) -> None:
        async for kind, payload in self._service.output(request["name"], follow=request["follow"]):
            client.send(kind, payload)
            await client.drain()
            if client.closed:
                return

    async def _run(self, client: Channel, request: _Fields) -> object:
        service = self._service
        session = await service.prepare(msgspec.convert(request["request"], Request))
        try:
            # The command starts only if the caller is still there, and has its terminal ready.
            client.say({"event": "ready", "task": session.task.public()})
            go = await client.receive_message()
            terminal = msgspec.convert(go["terminal"], Terminal | None)
        except Exception:
            await service.abandon(session)
            raise
        viewer = None if go["detach"] else client
        await service.start(session, terminal, joined=go["joined"], viewer=viewer, remove=go["remove"])
        if viewer:
            await self._view(client, session)
        return {**session.task.public(), "removed": not os.path.isdir(session.task.directory)}

    async def _attach(self, client: Channel, request: _Fields) -> object:
        task = self._service.task(name := request["name"])
        session = self._service.session(name)
        if not session or task.state != State.RUNNING:
            raise Failure(f"{name} is {task.state}, not running.", f"To see its output: agentguard logs {name}")
        if not task.terminal:
            raise Failure(f"{name} was started on pipes, and has no terminal.", f"agentguard logs --follow {name}")
        client.say({"event": "ready", "task": task.public()})
        go = await client.receive_message()
        await session.attach(client, msgspec.convert(go["terminal"], Terminal))
        await self._view(client, session)
        return {**task.public(), "removed": not os.path.isdir(task.directory)}

    async def _view(self, client: Channel, session: Session) -> None:
        """Carry the viewer's input until the task is over. Raises ChannelClosed if the viewer goes first."""
        typing = asyncio.create_task(_forward_input(client, session))
        over = asyncio.create_task(self._service.wait(session.task))
        try:
            await asyncio.wait((typing, over), return_when=asyncio.FIRST_COMPLETED)
            if not over.done():
                raise ChannelClosed
        finally:
            typing.cancel()
            over.cancel()
            session.detach(client)


async def _forward_input(client: Channel, session: Session) -> None:
    with contextlib.suppress(ChannelClosed):
        while True:
            kind, payload = await client.receive()
            if not session.is_viewer(client):
                continue
            if kind == wire.STDIN:
                session.guest.send(kind, payload)
            elif (request := channel.parse(payload))["op"] == "resize":
                session.resize(request["rows"], request["columns"])
            elif request["op"] in ("signal", "close"):
                session.guest.say(request)
