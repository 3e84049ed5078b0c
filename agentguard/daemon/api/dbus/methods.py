"""The methods of `org.agentguard.Daemon1`. Each takes and gives plain values."""

import asyncio
import contextlib
import json
import os
import re
import tempfile
from collections.abc import Awaitable, Callable
from typing import IO, Any, NamedTuple, TypeVar

import msgspec

from agentguard.daemon.api.dbus import options as given
from agentguard.daemon.api.dbus.errors import DBusApiError
from agentguard.daemon.app import App
from agentguard.daemon.operations import sync
from agentguard.daemon.planning.request import Caller
from agentguard.daemon.state.approvals import SCOPES
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task, check_name
from agentguard.errors import AgentGuardError
from agentguard.runner import output_log

# Escaping can make text four times as long, and a session bus takes messages of up to 128 MiB.
MAX_TEXT_BYTES = 16 * 1024 * 1024
_OUTPUT_BYTES = 1024 * 1024
_POLL_SECONDS = 10  # clients give up on a call after 25

_Fields = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Awaitable[Any]])


class Method(NamedTuple):
    """A D-Bus method: its input and output arguments, and its handler."""

    takes: dict[str, str]  # name -> signature
    gives: dict[str, str]
    function: Callable[..., Awaitable[Any]]


METHODS: dict[str, Method] = {}


def arguments(words: str) -> dict[str, str]:
    """Parse a list such as "s cwd, as argv" into a map from argument name to signature."""
    return {name: signature for signature, name in (one.split() for one in words.split(",") if one)}


def _method(name: str, takes: str = "", gives: str = "") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        METHODS[name] = Method(arguments(takes), arguments(gives), function)
        return function

    return register


class _Output(output_log.OutputReader):
    """Reads a task's output log from a cursor that the client keeps."""

    def __init__(self, directory: str, cursor: str) -> None:
        super().__init__(directory)
        if not (place := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,12})", cursor or "0:0")):
            raise DBusApiError("InvalidArgument", f"{cursor!r} is no cursor.", "Pass an empty one, or the last call's.")
        self._number, self._offset = map(int, place.groups())

    def read(self) -> tuple[bytes, str]:
        data = bytearray()
        for _, payload in self.frames():
            data += payload
            if len(data) >= _OUTPUT_BYTES:
                break
        return bytes(data), f"{self._number}:{self._offset}"


class MethodCall:
    """The handlers of the D-Bus methods, made anew for each call. `process` returns the caller's process id."""

    def __init__(self, app: App, process: Callable[[], Awaitable[int | None]]) -> None:
        self._app = app
        self._manager = app.manager
        self._process = process

    def _task(self, name: str, *, running: bool | None = None) -> Task:
        try:
            task = self._manager.task(name)
        except AgentGuardError as failure:
            raise DBusApiError("NoSuchTask", failure.message, failure.fix) from None
        if running is not None and running != bool(task.state in (State.STARTING, State.RUNNING)):
            raise DBusApiError(
                "WrongState", f"{name} is {task.state}.", "Resume it first." if running else "Stop it first."
            )
        return task

    async def _caller(self, cwd: str, options: _Fields, known: tuple[str, ...] = given.OF_CALLER) -> Caller:
        given.check(options, known)
        return given.caller(await self._process(), cwd, options)

    async def _text(self, produce: Callable[[IO[bytes]], Awaitable[_Fields]], otherwise: str) -> tuple[str, _Fields]:
        with tempfile.TemporaryFile(dir=self._manager.data_dir, buffering=0) as out:
            notes = await produce(out)
            if os.fstat(out.fileno()).st_size > MAX_TEXT_BYTES:
                raise DBusApiError("TooLarge", f"the diff is over {MAX_TEXT_BYTES >> 20} MiB.", otherwise)
            out.seek(0)
            return out.read().decode(errors="backslashreplace"), notes

    @_method("GetStatus", gives="a{sv} status")
    async def status(self) -> _Fields:
        return self._app.status()

    @_method("ListTasks", gives="aa{sv} tasks")
    async def tasks(self) -> list[_Fields]:
        return [task.public() for task in self._manager.tasks()]

    @_method("GetTask", "s name", "a{sv} task")
    async def task(self, name: str) -> _Fields:
        return self._task(name).public()

    @_method("StartTask", "s cwd, as argv, a{sv} options", "s name")
    async def start(self, cwd: str, argv: list[str], options: _Fields) -> str:
        if not argv or not argv[0]:
            raise DBusApiError("InvalidArgument", "there is no command to run.", "Name one in argv.")
        if not os.path.isdir(cwd):
            raise DBusApiError("InvalidArgument", f"{cwd!r} is not a directory.", "Name one of the repository's.")
        request = given.request(await self._caller(cwd, options, given.OF_START), argv, options)
        manner = given.convert(options, given.StartOptions)
        if request.name is not None:
            try:
                check_name(request.name)
            except AgentGuardError as failure:
                raise DBusApiError("InvalidArgument", failure.message, failure.fix) from None
            if self._manager.database.find(request.name):
                raise DBusApiError(
                    "TaskExists", f"there is a task named {request.name} already.", "Choose another name."
                )
        runner = await self._manager.create(request)
        await self._app.runs.start_detached(runner, manner.terminal, remove=manner.rm)
        return runner.task.name

    @_method("ResumeTask", "s name, as argv, a{sv} options")
    async def resume(self, name: str, argv: list[str], options: _Fields) -> None:
        who = await self._caller(self._task(name, running=False).repository, options, given.OF_RESUME)
        manner = given.convert(options, given.StartOptions)
        runner = await sync.resume(self._manager, name, given.request(who, argv, {}))
        await self._app.runs.start_detached(runner, manner.terminal, remove=manner.rm)

    @_method("StopTask", "s name")
    async def stop(self, name: str) -> None:
        await self._manager.stop(self._task(name).name)

    @_method("RemoveTask", "s name, b force")
    async def remove(self, name: str, force: bool) -> None:
        await self._app.cleanup.remove(self._task(name, running=None if force else False).name, force=force)

    @_method("ReadOutput", "s name, s cursor", "ay data, s next, b ended")
    async def read_output(self, name: str, cursor: str) -> tuple[bytes, str, bool]:
        reader = _Output(self._task(name).directory, cursor)
        data, cursor = reader.read()
        if not data and (runner := self._manager.runner(name)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await runner.changed.wait()
            data, cursor = reader.read()
        return data, cursor, not data and not self._manager.runner(name)

    @_method("PublishPort", "s name, s ports, b remove", "a{sv} task")
    async def publish(self, name: str, ports: str, remove: bool) -> _Fields:
        return (await self._manager.publish(self._task(name, running=True).name, ports, remove=remove)).public()

    @_method("SyncTask", "s name, a{sv} options", "a{sv} outcome")
    async def sync(self, name: str, options: _Fields) -> _Fields:
        return await sync.sync(self._manager, name, await self._caller(self._task(name).repository, options))

    async def _diff(self, name: str, *, stat: bool) -> tuple[str, _Fields]:
        self._task(name)
        return await self._text(lambda out: self._app.review.diff(name, out, stat=stat), f"agentguard diff {name}")

    @_method("GetDiff", "s name", "s diff")
    async def diff(self, name: str) -> str:
        return (await self._diff(name, stat=False))[0]

    @_method("GetChanges", "s name", "a{sv} changes")
    async def changes(self, name: str) -> _Fields:
        stat, notes = await self._diff(name, stat=True)
        return {**notes, "stat": stat}

    @_method("OpenTask", "s name", "s path")
    async def open(self, name: str) -> str:
        return await self._app.review.open(self._task(name).name)

    @_method("ShowRelease", "s name, as paths", "s diff, a{sv} held, s token")
    async def show_release(self, name: str, paths: list[str]) -> tuple[str, _Fields, str]:
        root = self._task(name, running=False).repository
        if not paths:
            raise DBusApiError("InvalidArgument", "there is no path to show.", "Name a held file, or . for all.")
        diff, notes = await self._text(
            lambda out: self._app.release.show_release(name, paths, root, out), f"agentguard release {name} PATH"
        )
        return diff, notes["held"], json.dumps([notes["exported"], list(notes["held"])])

    @_method("Release", "s name, s token", "a{sv} task")
    async def release(self, name: str, token: str) -> _Fields:
        task = self._task(name, running=False)
        match _parsed(token):
            case [str(exported), [*paths]] if paths and all(isinstance(path, str) for path in paths):
                if exported != task.gate_state.exported or not set(paths) <= set(task.held):
                    raise DBusApiError(
                        "WrongState", f"{name} has changed since that was shown.", "Call ShowRelease again."
                    )
                return (await self._app.release.release(name, paths, exported)).public()
        raise DBusApiError("InvalidArgument", "that is no token.", "Pass the one that ShowRelease gave.")

    @_method("MergeTask", "s name, s how, a{sv} options", "a{sv} outcome")
    async def merge(self, name: str, how: str, options: _Fields) -> _Fields:
        if how not in ("merge", "squash", "apply"):
            raise DBusApiError("InvalidArgument", f"a task cannot be taken by {how!r}.", "Use merge, squash or apply.")
        cwd = given.convert(options.get("cwd", self._task(name, running=False).repository), str)
        return await self._app.review.merge(name, await self._caller(cwd, options, (*given.OF_CALLER, "cwd")), how)

    @_method("ListCheckpoints", "s name", "aa{sv} checkpoints, s problem")
    async def checkpoints(self, name: str) -> tuple[list[_Fields], str]:
        found = self._app.checkpoints.listing(self._task(name).name)
        return found["checkpoints"], found["problem"]

    @_method("TakeCheckpoint", "s name, s label", "a{sv} checkpoint")
    async def take_checkpoint(self, name: str, label: str) -> _Fields:
        return await self._app.checkpoints.take(self._task(name).name, label)

    @_method("RewindTask", "s name, u number", "a{sv} outcome")
    async def rewind(self, name: str, number: int) -> _Fields:
        return await self._app.checkpoints.rewind(self._task(name).name, number)

    @_method("ListNetworkActivity", "s name", "aa{sv} activity")
    async def activity(self, name: str) -> list[_Fields]:
        runner = self._manager.runner(self._task(name).name)
        return [msgspec.to_builtins(one) for one in runner.network.activity] if runner else []

    @_method("ListApprovals", gives="aa{sv} approvals")
    async def approvals(self) -> list[_Fields]:
        return await self._app.approvals()

    @_method("Resolve", "s id, b allow, s scope")
    async def resolve(self, identifier: str, allow: bool, scope: str) -> None:
        queue, scope = self._manager.approvals, scope or "once"
        if not (approval := next((one for one in queue.pending() if one.id == identifier and not one.answering), None)):
            raise DBusApiError("NoSuchApproval", f"there is no open approval {identifier}.", "See ListApprovals.")
        if scope not in (scopes := approval.scopes if allow else SCOPES):
            raise DBusApiError(
                "InvalidArgument", f"{identifier} cannot be answered for {scope!r}.", f"Use {' or '.join(scopes)}."
            )
        await queue.resolve(identifier, allow=allow, scope=scope, by="D-Bus")


def _parsed(token: str) -> Any:
    try:
        return json.loads(token)
    except (ValueError, RecursionError):
        return None
