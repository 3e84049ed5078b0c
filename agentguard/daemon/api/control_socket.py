"""The control socket. A connection carries one request and its answer."""

import asyncio
import os
import socket
import struct
import tempfile
from collections.abc import Awaitable, Callable
from typing import IO, Any

import msgspec

from agentguard import __version__
from agentguard.daemon.api import audit, doctor, logins, sdk_sessions, subscriptions
from agentguard.daemon.api.dbus_manager import BusManager
from agentguard.daemon.api.errors import failure_of
from agentguard.daemon.app import App
from agentguard.daemon.operations import sync
from agentguard.daemon.planning.request import Caller, StartRequest
from agentguard.daemon.state.task import Task
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.protocol.channel import Channel, ChannelClosedError

_FRAME_LIMIT = 32 * 1024 * 1024  # several times the kernel's limit on arguments and variables
_ANY_PROTOCOL = ("status", "shutdown")  # so that any release can find and stop any daemon

_Fields = dict[str, Any]


def _caller(fields: _Fields) -> Caller:
    return msgspec.convert(fields["caller"], Caller)


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.public() if isinstance(value, Task) else msgspec.to_builtins(value)


class ControlServer:
    """Accepts connections on the control socket and dispatches their requests."""

    def __init__(self, app: App, buses: BusManager, shutdown: Callable[[], None]) -> None:
        self._manager = manager = app.manager
        self._shutdown = shutdown
        self._connections: set[asyncio.Task[None]] = set()
        review, release, cleanup, policies = app.review, app.release, app.cleanup, app.policies
        self._runs = runs = app.runs
        self._checkpoints = checkpoints = app.checkpoints
        self._app, self._buses = app, buses
        # Each handler returns its result, or an awaitable of it.
        self._operations: dict[str, Callable[[Channel, _Fields], object]] = {
            "status": lambda _, f: self._status(),
            "shutdown": lambda _, f: self._stop_daemon(if_idle=f.get("if_idle", False)),
            "doctor": lambda _, f: doctor.examine(manager, f["env"]),
            "run": runs.run,
            "resume": runs.resume,
            "attach": runs.attach,
            "logs": runs.logs,
            "list": lambda _, f: manager.tasks(),
            "show": lambda _, f: manager.task(f["name"]),
            "stop": lambda _, f: manager.stop(f["name"]),
            "remove": lambda _, f: cleanup.remove(f["name"], force=f["force"]),
            "gc": lambda _, f: cleanup.collect(dry_run=f["dry_run"]),
            "diff": lambda client, f: self._with_text(client, lambda out: review.diff(f["name"], out, stat=f["stat"])),
            "show-release": lambda client, f: self._with_text(
                client, lambda out: release.show_release(f["name"], f["paths"], _caller(f).cwd, out)
            ),
            "release": lambda _, f: release.release(f["name"], f["paths"], f["exported"]),
            "merge": lambda _, f: review.merge(f["name"], _caller(f), f["how"]),
            "open": lambda _, f: review.open(f["name"]),
            "sync": lambda _, f: sync.sync(manager, f["name"], _caller(f)),
            "checkpoints": lambda _, f: checkpoints.listing(f["name"]),
            "checkpoint": lambda _, f: checkpoints.take(f["name"], f["label"]),
            "checkpoint-diff": lambda client, f: self._with_text(
                client, lambda out: checkpoints.diff(f["name"], f["number"], f["since"], out, stat=f["stat"])
            ),
            "rewind": lambda _, f: checkpoints.rewind(f["name"], f["number"]),
            "fork": self._fork,
            "image": self._image,
            "policy": lambda _, f: policies.show(_caller(f), f["profile"]),
            "check-policy": lambda _, f: policies.check(_caller(f)),
            "untrusted": lambda _, f: policies.untrusted(_caller(f)),
            "trust": lambda _, f: manager.database.trust(f["repository"], f["digest"]),
            "explain": lambda _, f: policies.explain(_caller(f), f["profile"], f["method"], f["url"]),
            "explain-path": lambda _, f: policies.explain_path(_caller(f), f["profile"], f["path"]),
            "publish": lambda _, f: manager.publish(f["name"], f["ports"], remove=f["remove"]),
            "approvals": lambda _, f: app.approvals(),
            "resolve": lambda _, f: manager.approvals.resolve(
                f["id"], allow=f["allow"], scope=f["scope"], by=f"{f.get('by', 'a client')}, process {f['process']}"
            ),
            **subscriptions.operations(app),
            **logins.operations(app),
            **sdk_sessions.operations(manager),
            **audit.operations(manager),
        }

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

    async def finish(self) -> None:
        """Wait up to a second for open requests and pending removals to end."""
        if pending := self._connections | self._runs.removals:
            await asyncio.wait(pending, timeout=1)

    async def _serve(self, client: Channel, process: int) -> None:
        try:
            fields = await client.receive_message()
            fields["process"] = process
            operation = fields.get("op", "")
            understood = fields.get("protocol") == frames.PROTOCOL and operation in self._operations
            if not understood and operation not in _ANY_PROTOCOL:
                raise AgentGuardError(
                    f"the running daemon is release {__version__}, which does not understand this command.",
                    "When its tasks have ended: agentguard daemon stop",
                )
            self._buses.on_request(fields)
            result = self._operations[operation](client, fields)
            client.send_message(
                {"event": "result", "value": _plain(await result if isinstance(result, Awaitable) else result)}
            )
        except ChannelClosedError:
            pass
        except Exception as error:
            client.send_message(failure_of(error, self._manager.data_dir).to_message())
        finally:
            client.close()

    async def _fork(self, client: Channel, fields: _Fields) -> object:
        request = msgspec.convert(fields["request"], StartRequest)
        runner = await self._checkpoints.fork(fields["name"], fields["number"], request)
        return await self._runs.start(client, runner)

    def _image(self, client: Channel, fields: _Fields) -> object:
        from agentguard.daemon.api.images import Images  # few daemons ever need it

        return Images(self._manager, client, fields).answer()

    def _status(self) -> _Fields:
        return {"running": True, **self._app.status()}

    def _stop_daemon(self, *, if_idle: bool) -> _Fields:
        if not (if_idle and self._manager.active()):
            self._shutdown()
        return self._status()

    async def _with_text(self, client: Channel, produce: Callable[[IO[bytes]], Awaitable[_Fields]]) -> None:
        """Send the notes that `produce` returns, then the text that it writes.

        The text is buffered in a file, so that a slow pager holds no task's lock.
        """
        with tempfile.TemporaryFile(dir=self._manager.data_dir, buffering=0) as text:
            client.send_message({"event": "notes", **await produce(text)})
            text.seek(0)
            while (data := text.read(frames.CHUNK)) and not client.closed:
                client.send(frames.STDOUT, data)
                await client.drain()
