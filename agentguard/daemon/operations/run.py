"""The requests that keep their connection: `run`, `resume` and `attach`."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from agentguard.daemon.operations import sync
from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.state.task import Task
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol import channel, control, frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.events import ApprovalChanged, ApprovalResolved, DaemonEvent
from agentguard.runner.task_runner import TaskRunner
from agentguard.runner.terminal import TerminalInfo
from agentguard.util.aio import run_until

_Fields = dict[str, Any]


@contextlib.contextmanager
def report_waiting(manager: TaskManager, client: Channel, name: str) -> Iterator[None]:
    """Keep a client informed of whether the task waits for an approval.

    The question itself is not sent, since the task could forge one on that terminal.
    """
    waiting = False

    def on_event(event: DaemonEvent) -> None:
        nonlocal waiting
        if isinstance(event, ApprovalChanged | ApprovalResolved):
            was, waiting = waiting, any(one.task == name and one.waiting for one in manager.approvals.pending())
            new = waiting and isinstance(event, ApprovalChanged) and event.new and event.approval["task"] == name
            if waiting != was or new:
                client.send_message({"event": "waiting", "name": name, "waiting": waiting, "ring": new})

    on_event(ApprovalChanged({"task": name}, new=True))  # those from before it came
    with manager.events.listening(on_event):
        yield


class RunOperations:
    """Starts tasks, and relays their input and output to clients."""

    def __init__(self, manager: TaskManager, cleanup: Cleanup) -> None:
        self._manager = manager
        self._cleanup = cleanup
        self.removals: set[asyncio.Task[None]] = set()

    async def run(self, client: Channel, request: control.Run) -> object:
        return await self.start(client, await self._manager.create(request.request))

    async def resume(self, client: Channel, request: control.Resume) -> object:
        return await self.start(client, await sync.resume(self._manager, request.name, request.request))

    async def start(self, client: Channel, runner: TaskRunner) -> object:
        """Prepare and start a task. Unless the client detaches, relay until it ends. Return the task's record."""
        manager, task = self._manager, runner.task
        async with manager.starting(runner):
            await run_until(runner.prepare(), client.receive(), ChannelClosedError())
            # The command starts only if the caller is still there, and has its terminal ready.
            client.send_message({"event": "ready", "task": task.public()})
            go = await runner.unless_stopped(client.receive_message())
            viewer = None if go["detach"] else client
            terminal = msgspec.convert(go["terminal"], TerminalInfo | None)
            await manager.start(runner, terminal, joined=go["joined"], viewer=viewer)
        removal = self._remove_later(task) if go["remove"] else None
        if viewer:
            await self._view(client, runner)
            if removal:
                await asyncio.shield(removal)
        return _final_record(task)

    async def start_detached(self, runner: TaskRunner, terminal: TerminalInfo, *, remove: bool) -> None:
        """Prepare and start a task for a caller that keeps no connection."""
        async with self._manager.starting(runner):
            await runner.prepare()
            await self._manager.start(runner, terminal, joined=True, viewer=None)
        if remove:
            self._remove_later(runner.task)

    def _remove_later(self, task: Task) -> "asyncio.Task[None]":
        self.removals.add(removal := asyncio.create_task(self._remove_at_end(task)))
        removal.add_done_callback(self.removals.discard)
        return removal

    async def _remove_at_end(self, task: Task) -> None:
        await self._manager.wait(task)
        with contextlib.suppress(AgentGuardError):  # it has work that is nowhere else, and stays
            await self._cleanup.remove(task.name, force=False)

    async def attach(self, client: Channel, request: control.Attach) -> object:
        runner = self._manager.running(name := request.name)
        task = runner.task
        if not task.terminal:
            if runner.idle:
                raise AgentGuardError(
                    f"{name} is a program's sandbox, with no command.", f"agentguard exec {name} -- sh"
                )
            raise AgentGuardError(
                f"{name} was started on pipes, and has no terminal.", f"agentguard logs --follow {name}"
            )
        client.send_message({"event": "ready", "task": task.public()})
        go = await client.receive_message()
        terminal = msgspec.convert(go["terminal"], TerminalInfo)
        await runner.attachment.attach(client, runner.guest, terminal.rows, terminal.columns)
        await self._view(client, runner)
        return _final_record(task)

    async def _view(self, client: Channel, runner: TaskRunner) -> None:
        try:
            with report_waiting(self._manager, client, runner.task.name):
                await run_until(self._manager.wait(runner.task), _forward_input(client, runner), ChannelClosedError())
        finally:
            runner.detach(client)


def _final_record(task: Task) -> _Fields:
    return {**task.public(), "removed": not os.path.isdir(task.directory)}


async def _forward_input(client: Channel, runner: TaskRunner) -> None:
    while True:
        kind, payload = await client.receive()
        if client is not runner.attachment.viewer:
            continue
        if kind == frames.STDIN:
            runner.guest.send(kind, payload)
        elif (request := channel.parse(payload))["op"] == "resize":
            runner.attachment.resize(runner.guest, request["rows"], request["columns"])
        elif request["op"] in ("signal", "close"):
            runner.guest.send_message(request)
