"""Runs a task from the start of its sandbox to the export of its work."""

import asyncio
import contextlib
import dataclasses
import errno
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import msgspec

from agentguard import errors
from agentguard.daemon.export.receive import export
from agentguard.daemon.export.worktree_pool import WorktreePool
from agentguard.daemon.planning import environment
from agentguard.daemon.planning.planner import LaunchPlan
from agentguard.daemon.planning.sandbox_request import describe_workspace
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.lifecycle import Event
from agentguard.daemon.state.task import EndedBy, now
from agentguard.errors import AgentGuardError
from agentguard.git.command import run_cancellable
from agentguard.git.populate_history import populate_history
from agentguard.policy.values import seconds, size
from agentguard.protocol import frames, guest_messages
from agentguard.protocol.channel import Channel, ChannelClosedError, Frames
from agentguard.runner import output_log
from agentguard.runner.attach import Attachment, send_sigcont
from agentguard.runner.exec_streams import ExecStreams
from agentguard.runner.guest_rpc import GuestRpc
from agentguard.runner.monitor import Monitor
from agentguard.runner.network import TaskNetwork
from agentguard.runner.terminal import TerminalInfo, frames_for
from agentguard.runner.terminal_emulator import Screen
from agentguard.runner.terminal_filter import CpuBudget, TerminalFilter
from agentguard.sandbox.base import Backend, SandboxHandle
from agentguard.sandbox.spec import Usage
from agentguard.terminal.ansi import visible
from agentguard.util.aio import run_until

# How a task is stopped: each signal goes to all its processes, which then have this many seconds.
# An interactive shell ignores the first.
STOP_STEPS = ((signal.SIGTERM, 3), (signal.SIGHUP, 2), (signal.SIGKILL, 2))

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class TaskRunner:
    """One run of a task: its sandbox, its proxy, its output and its attached client."""

    def __init__(
        self,
        launch: LaunchPlan,
        monitor: Monitor,
        database: Database,
        backend: Backend,
        mirrors: str,
        spares: WorktreePool,
    ) -> None:
        self.task = launch.task
        self.view = launch.view
        self.monitor = monitor
        self.network = TaskNetwork(launch, database, monitor)
        self.is_first = launch.first is not None
        self.ending = False  # the command has ended
        self.changed = asyncio.Event()  # set, and replaced, when there is new output or the task is over
        self._launch = launch
        self._database = database
        self._backend = backend
        self._mirrors, self._spares = mirrors, spares
        self._rpc = GuestRpc()
        self.sandbox: SandboxHandle | None = None
        self.attachment = Attachment()
        self.exec_streams = ExecStreams()
        self.idle = False  # it runs no command, and only serves exec streams
        self._stopping = asyncio.Event()
        self._cpu_budget = CpuBudget(time.monotonic())
        self._leftover_count = 0
        self._to_terminal = {frames.TERMINAL}

    def usage(self) -> Usage:
        return self.monitor.usage

    @property
    def guest(self) -> Channel:
        assert self.sandbox is not None
        return self.sandbox.channel

    @property
    def screen(self) -> Screen | None:
        return self.attachment.screen

    @property
    def launch(self) -> LaunchPlan:
        return self._launch

    async def prepare(self) -> None:
        """Create the sandbox and the worktree. Raise AgentGuardError if the task is stopped meanwhile."""
        await self.unless_stopped(self._prepare())

    async def unless_stopped(self, step: Coroutine[Any, Any, _T]) -> _T:
        """Await a step that comes before the command's start. Raise AgentGuardError if the task is stopped first."""
        stopped = AgentGuardError(f"{self.task.name} was stopped before it started.")
        result = await run_until(step, self._stopping.wait(), stopped)
        if self._stopping.is_set():
            raise stopped
        return result

    async def _prepare(self) -> None:
        launch, task, first = self._launch, self.task, self._launch.first
        repository = first.repository if first else None
        if not first:
            await asyncio.to_thread(
                output_log.OutputReader(task.directory).end
            )  # fail early if the log cannot be appended to
        if first and repository:
            furnished = await run_cancellable(
                lambda: populate_history(self._mirrors, repository, task.history, first.env, dirty=first.dirty)
            )
            task.from_edits, task.base = furnished.base != task.base, furnished.base
            task.notices += furnished.notices
        spare = self._spares.take(task, launch.frozen) if repository else None
        launch.egress.trust.write(task.roots)
        self.sandbox = sandbox = await self._backend.start(self.view.plan)
        task.enforced = sandbox.enforced
        task.notices += sandbox.gaps
        self.monitor.adopt(sandbox)
        if sandbox.loopback:
            await self.network.open(sandbox.loopback)
        request = {"op": "prepare", **first.prepare, "spare": spare} if first else {"op": "reopen"}
        workspace = None if task.scratch else describe_workspace(task, launch.frozen, self.view)
        self.guest.send_message({**request, "workspace": workspace})
        has_edits = await asyncio.wrap_future(first.has_edits) if first and first.has_edits else False
        if has_edits:
            task.notices.append("Your uncommitted changes are not in the task. To bring them: --dirty")
        try:
            await guest_messages.expect(self.guest, guest_messages.Prepared)
        except ChannelClosedError as error:
            raise AgentGuardError(f"cannot make the worktree: {error}.", "Run `agentguard doctor`.") from None
        if first and repository and repository.base:
            self._spares.replace(task, launch.frozen, repository, first.carried)

    @contextlib.asynccontextmanager
    async def rpc(self, request: dict[str, Any], *, changed: str | None = None) -> AsyncIterator[Frames]:
        """Send the guest a request while the command runs, and yield the response's frames. One at a time."""
        assert self.sandbox is not None
        if self.task.scratch and "workspace" in request:
            raise ChannelClosedError("it has no repository")
        if changed:
            await self.sandbox.refresh(changed)
        if self.ending:
            raise ChannelClosedError("the command has ended")
        async with self._rpc.ask(self.guest, request) as frames:
            yield frames

    async def start(self, terminal: TerminalInfo | None, *, joined: bool, viewer: Channel | None) -> None:
        """Run the command. `joined` gives its stdout and stderr one pipe, so that they keep their order."""
        self.attachment.viewer = viewer
        self._to_terminal = frames_for(terminal)
        self.task.terminal = bool(terminal and terminal.raw)
        if terminal and terminal.raw:
            self.attachment.screen = Screen(terminal.rows, terminal.columns)
        assert self.sandbox is not None
        self.monitor.begin(self.sandbox, resumed=not self.is_first, say=self._warn, stop=lambda: self.stop("limit"))
        # Save the state first: from the next line on there may be work to recover.
        if not self.is_first:
            self._database.refreeze(self.task, self._launch.frozen)
        self._database.advance(self.task, Event.START if self.is_first else Event.RESUME)
        run = {**self._launch.run, "more_env": self.pager(terminal), **({"argv": None} if self.idle else {})}
        self._launch = dataclasses.replace(self._launch, first=None)  # drops the caller's environment
        self.guest.send_message({**run, "terminal": msgspec.to_builtins(terminal), "joined": joined})
        self.exec_streams.guest = self.guest
        # A guest that is gone is dealt with as one that dies later.
        with contextlib.suppress(ChannelClosedError):
            report: guest_messages.Report = await guest_messages.expect(
                self.guest, guest_messages.Started, guest_messages.Unrunnable
            )
            if isinstance(report, guest_messages.Unrunnable):
                failure = unrunnable((self._launch.resumed_with or self.task.command)[0], report.errno)
                if refused := next((one for one in self.task.alerts if one.kind == "command"), None):
                    failure = AgentGuardError(
                        f"{refused.subject}: {refused.detail}.", "Change that rule.", errors.NOT_RUNNABLE
                    )
                self.task.exit_code = failure.status
                raise failure

    def pager(self, terminal: TerminalInfo | None) -> dict[str, str]:
        """Return PAGER=cat for a command that writes to a terminal but gets no keys from it, unless PAGER is set."""
        deaf = terminal and 0 not in terminal.streams and "PAGER" not in self._launch.run["env"]
        return {"PAGER": "cat"} if deaf else {}

    def _warn(self, text: str) -> None:
        """Send a warning to the viewer, unless the command has the terminal, whose display it would corrupt."""
        if self.attachment.viewer and not self.task.terminal:
            self.attachment.viewer.send(frames.STDERR, f"agentguard: {self.task.name}: {visible(text)}.\n".encode())

    async def abandon(self) -> None:
        """Clean up after a run whose command never started."""
        self.exec_streams.close()
        await self.network.close()
        await self.monitor.end()
        if self.sandbox:
            await self.sandbox.destroy()

    async def run_to_end(self) -> None:
        """Relay output until the command ends, then record how it ended, export the work and destroy the sandbox."""
        task, sandbox = self.task, self.sandbox
        assert sandbox is not None
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(sandbox.destroy)
            status = await self._run_command()
            if status is None:
                await sandbox.destroy()
            task.ended = now()
            task.ended_by = task.ended_by or ("crash" if status is None else "exit")
            task.exit_code = 128 + signal.SIGKILL if status is None else status
            if task.ended_by == "timeout":
                task.exit_code = errors.TIME_LIMIT
            self._database.advance(task, Event.END)
            self.attachment.tell({"event": "exited"})
            await export(task, self._database, self._backend, None if status is None else (sandbox, self.view))

    async def _run_command(self) -> int | None:
        """Relay until the command ends, and then close all that served it. Return None if the guest failed first."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(lambda: self.monitor.end(self._leftover_count))
            stack.push_async_callback(self.network.close)
            stack.callback(self._rpc.feed, b"")
            stack.callback(self.exec_streams.close)
            relay = asyncio.create_task(self._relay())
            stack.callback(asyncio.create_task(self._end_when_asked(relay)).cancel)
            await asyncio.wait([relay])
            self.ending = True
            if self.sandbox and self.sandbox.calls:
                self.sandbox.calls.flush()
            return None if relay.cancelled() else relay.result()

    def stop(self, why: EndedBy) -> None:
        self.task.ended_by = self.task.ended_by or why
        self._stopping.set()

    async def _end_when_asked(self, relay: "asyncio.Task[int | None]") -> None:
        """Wait for a stop or the time limit, then signal the task's processes by STOP_STEPS."""
        limit = self._launch.frozen.policy.limits.timeout
        try:
            await asyncio.wait_for(self._stopping.wait(), seconds(limit) if limit else None)
        except TimeoutError:
            self.monitor.alerts.add("limit", "timeout", f"it was stopped after its {limit} (limits.timeout)")
            self.stop("timeout")
        for number, grace in STOP_STEPS[-1:] if self.task.ended_by == "limit" else STOP_STEPS:
            for one in (number, signal.SIGCONT):
                self.guest.send_message({"op": "signal", "number": one, "everyone": True})
            await asyncio.sleep(grace)
        relay.cancel()  # the guest does not answer

    async def _relay(self) -> int | None:
        """Log and forward the guest's frames until the command exits.

        Return its status, or None if the guest failed.
        """
        policy = self._launch.frozen.policy
        terminal_filter = self.new_terminal_filter()
        try:
            with contextlib.closing(output_log.OutputWriter(self.task.directory, size(policy.limits.output))) as log:
                while True:
                    kind, payload = await self.guest.receive()
                    if kind in (frames.STDOUT, frames.STDERR, frames.TERMINAL):
                        if kind in self._to_terminal:  # whatever the guest calls it
                            kind, payload = frames.TERMINAL, await terminal_filter.feed(payload)
                        log.append(kind, payload)
                        if log.has_dropped and not self.monitor.alerts.has("limit", "output"):
                            kept = f"only the last {policy.limits.output} of its output are kept (limits.output)"
                            self.monitor.alerts.add("limit", "output", kept)
                        await self.attachment.show(kind, payload)
                        self.notify_changed()
                        await self.attachment.apply_backpressure(self.guest)
                    elif kind == frames.EXEC_STREAM:
                        self.exec_streams.feed(payload)
                    elif kind == frames.RPC:
                        self._rpc.feed(payload)
                    elif isinstance(report := guest_messages.parse(payload), guest_messages.Exited):
                        self._leftover_count = report.leftover_count
                        return report.status
                    elif self.attachment.viewer:
                        self.attachment.tell(
                            {"event": "suspended" if isinstance(report, guest_messages.Suspended) else "consumed"}
                        )
                        await self.attachment.apply_backpressure(self.guest)
                    elif isinstance(report, guest_messages.Suspended):
                        send_sigcont(self.guest)
                        await self.guest.drain()
        except (ChannelClosedError, OSError, AgentGuardError) as error:
            _log.warning("the sandbox of %s ended: %r", self.task.name, error)
            return None

    def new_terminal_filter(self) -> TerminalFilter:
        """Make the filter for one terminal. All of a task's terminals share one budget."""
        return TerminalFilter(self._cpu_budget, allow_all=self._launch.frozen.policy.terminal.clipboard)

    def notify_changed(self) -> None:
        """Wake everything that waits on `changed`."""
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    def detach(self, viewer: Channel) -> None:
        """Detach a viewer. A task on a terminal keeps running; one on pipes has lost them, and is stopped."""
        if viewer is self.attachment.viewer:
            self.attachment.viewer = None
            if self.task.terminal:
                send_sigcont(self.guest)
            elif self.task.ended is None:
                self.stop("stop")


def unrunnable(program: str, number: int) -> AgentGuardError:
    """Return the error for a program whose execve failed with the errno `number`."""
    if number not in (errno.ENOENT, errno.ENOTDIR):
        fix = "Make it executable and commit that; a script also needs a #! line."
        return AgentGuardError(f"{program}: cannot be run: {os.strerror(number)}.", fix, errors.NOT_RUNNABLE)
    failure = environment.not_found(program)
    failure.fix = "Commit it and its interpreter, put them on PATH, or name them in filesystem.read."
    return failure
