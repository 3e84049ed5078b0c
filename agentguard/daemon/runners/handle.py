"""The daemon's handle on one runner: the steps of its run, and the requests that it serves meanwhile."""

import asyncio
import contextlib
import math
import socket
import sqlite3
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from agentguard import __version__
from agentguard.daemon.runners import encrypted_environment
from agentguard.daemon.runners.budgets import Budgets
from agentguard.daemon.runners.calls import RunnerCalls
from agentguard.daemon.runners.prices import PriceCache
from agentguard.daemon.runners.registration import ProcessId, Registration, RunnerFiles
from agentguard.daemon.state.approvals import Approvals
from agentguard.daemon.state.audit_writer import Auditor
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.disk import DiskReserve
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import Channel, ChannelClosedError, Frames
from agentguard.protocol.events import AlertRaised, NetworkActivity, TaskChanged
from agentguard.protocol.link import Descriptors, Link, Message, close_all
from agentguard.protocol.run_state import KEPT_ACTIVITY, Activity, AgentState, AlertKind, EndedBy, RunState
from agentguard.protocol.usage import Spending
from agentguard.sandbox.base import GUEST_FRAME_LIMIT
from agentguard.util import installation, timeouts
from agentguard.util.aio import run_until

STOP_SECONDS = timeouts.scaled(40)  # for a runner to end its sandbox, a VM's halt included; then it is killed

_FRAME_LIMIT = 4 * 1024 * 1024
_SAMPLE_SECONDS = timeouts.scaled(2)
_SAVE_SECONDS = 0.5

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)


@dataclass
class RunnerServices:
    """The parts of the daemon that all runners use."""

    data_dir: str
    database: Database
    approvals: Approvals
    auditor: Auditor
    reserve: DiskReserve
    budgets: Budgets
    prices: PriceCache


class Runner:
    """The only place where a runner's word changes its task's record."""

    def __init__(
        self, task: Task, services: RunnerServices, connection: socket.socket, registration: Registration
    ) -> None:
        self.task, self.services, self.registration = task, services, registration
        self.files = RunnerFiles(task.directory)
        self.activity: deque[Activity] = deque(maxlen=KEPT_ACTIVITY)
        self.last_sample = messages.Sample()
        self.sealed = ""
        self.lost_records = 0
        self.agent = AgentState()
        self.granted = 0, 0.0  # the number and the dollars of its last `Reserve` call that was granted
        self._spending: Spending | None = None
        self._saving: asyncio.Handle | None = None
        self.started = asyncio.Event()  # set when the command runs, or never will
        self.ending = False  # the command has ended
        self.stopped_for: EndedBy | None = None
        self.changed = asyncio.Event()  # set, and replaced, when there may be new output or the run is over
        self._calls = RunnerCalls(self)
        self._steps: asyncio.Queue[Message] = asyncio.Queue(8)
        self._stopping = asyncio.Event()
        self._is_left = False
        self.link = Link(connection, messages.FromRunner, self._on_message, limit=_FRAME_LIMIT)

    @property
    def frozen(self) -> TaskConfig:
        return self.services.database.frozen(self.task)

    @property
    def home(self) -> str:
        return self.registration.home

    @property
    def reserved(self) -> float:
        """Return the most that its requests to models can still cost. After an adoption, that is unknown at first."""
        if self.ending or not self._spending:
            return math.inf if self.task.state == State.RUNNING else 0
        number, dollars = self.granted
        return self._spending.reserved + (dollars if number > self._spending.admitted else 0)

    def caller(self) -> encrypted_environment.CallerContext:
        """Return the environment that started the run."""
        try:
            return encrypted_environment.unseal(self.registration.key, self.sealed)
        except ValueError as error:
            raise AgentGuardError(f"cannot tell how {self.task.name} was started: {error}.", "Resume it.") from None

    def _network_decided(self, decisions: list[Activity]) -> None:
        for activity in decisions:
            self.activity.append(activity)
            self.services.database.events.emit(NetworkActivity(self.task.name, msgspec.to_builtins(activity)))

    def _on_message(self, message: messages.FromRunner, fds: Descriptors) -> object:
        if isinstance(message, messages.RunnerCall):
            return self._calls.answer(message, fds)
        close_all(fds)
        events, name = self.services.database.events, self.task.name
        if isinstance(message, messages.Progress):
            if message.state:
                self.apply(message.state)
                self._apply_agent_state(message.state.agent)
            self._network_decided(message.activity)
            self.services.auditor.spool_grew(self.task)
            for alert in message.alerts:
                events.emit(AlertRaised(name, msgspec.to_builtins(alert)))
            self.notify_changed()
        elif isinstance(message, messages.NetworkDecided):
            self._network_decided([message.activity])
        elif self._steps.full():
            self.link.close()
        else:
            if isinstance(message, messages.Hello):
                self.sealed = self.sealed or message.sealed
                self.activity += message.activity
            self.ending |= isinstance(message, messages.Ended)
            self._steps.put_nowait(message)
        return None

    def apply(self, state: RunState) -> None:
        """Copy the live state into the task's record."""
        task = self.task
        task.alerts, task.refused, task.suggested = state.alerts, state.refused, state.suggested
        task.last_message = state.agent.last_message or task.last_message
        task.published, task.used, self.lost_records = state.published, state.used, state.lost_records
        if state.spending and state.spending != self._spending:
            self._spending = state.spending
            if state.spending.models != task.models:
                task.set_usage(state.spending.models)
                self._saving = self._saving or asyncio.get_running_loop().call_later(_SAVE_SECONDS, self._save_usage)
            if task.group_budget:
                self.services.budgets.notify_changed()

    def _save_usage(self) -> None:
        """Store and announce the task's cost. The end of a run does both too."""
        self._saving = None
        if not self.ending and not self.link.closed.is_set():
            with contextlib.suppress(sqlite3.OperationalError):  # on a full disk; its runner keeps the accounts
                self.services.database.save(self.task)

    def _apply_agent_state(self, agent: AgentState) -> None:
        """Announce a change of activity. It is not stored, since the runner tells the next daemon again."""
        if agent != self.agent and not self.ending:
            task, self.agent = self.task, agent
            task.activity, task.question = agent.activity, agent.question
            task.activity_since = agent.since if agent.activity else None
            self.services.database.events.emit(TaskChanged(task.public()))

    def notify_changed(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    async def expect(self, kind: type[_M]) -> _M:
        """Return the runner's next step. Raise its failure, or ChannelClosedError if it has gone or is out of turn."""
        gone = ChannelClosedError("its runner has gone")
        message = await run_until(self._steps.get(), self.link.closed.wait(), gone)
        if isinstance(message, messages.Failed):
            raise AgentGuardError(message.message, message.fix, message.status)
        if not isinstance(message, kind):
            raise ChannelClosedError(f"its runner sent {type(message).__name__} out of turn")
        return message

    async def greet_new(self) -> None:
        """Wait for a new runner's first message, which comes before it has read anything."""
        hello = await self.expect(messages.Hello)
        if hello.release != __version__:
            raise installation.changed_error()
        self.registration.process = ProcessId.of(hello.pid)

    async def unless_stopped(self, step: Coroutine[Any, Any, _T]) -> _T:
        """Await a step that comes before the command's start. Raise AgentGuardError if the task is stopped first."""
        stopped = AgentGuardError(f"{self.task.name} was stopped before it started.")
        result = await run_until(step, self._stopping.wait(), stopped)
        if self._stopping.is_set():
            raise stopped
        return result

    async def wait_for_end(self, *, adopted: bool) -> messages.Ended | None:
        """Wait until the command has ended. Return None if the runner has gone without saying how, or has been left."""
        with contextlib.suppress(ChannelClosedError, AgentGuardError):
            if adopted and (await self.expect(messages.Hello)).version > messages.VERSION:
                await self.link.closed.wait()  # it is of a later release, and can only be waited for or killed
            return await self.expect(messages.Ended)
        if self._is_left:
            return None
        self.ending = True
        await self.kill(grace=STOP_SECONDS if self.files.ended() else 0)
        return (ended := self.files.ended()) and msgspec.structs.replace(ended, guest_answers=False)

    @property
    def is_left(self) -> bool:
        """Tell whether the runner goes on without this daemon."""
        return self._is_left

    def leave(self) -> None:
        """Disconnect, and leave the run for the next daemon to adopt, unless it is ending."""
        if not self.ending and not self.stopped_for and not self.link.closed.is_set():
            self._is_left = True
            self.link.close()

    def stop(self, why: EndedBy) -> None:
        if not self.stopped_for:
            self.stopped_for = why
            self._stopping.set()
            self.link.send(messages.Stop(why))
            asyncio.get_running_loop().call_later(STOP_SECONDS, self._give_up_unless_ending)

    def _give_up_unless_ending(self) -> None:
        if not self.ending:
            self.link.close()

    async def kill(self, grace: float = 0) -> None:
        """Kill the runner unless it has gone within `grace` seconds, and wait until its sandbox has gone too."""
        self.link.close()
        await self.files.end(self.registration.process, grace)

    async def _open_stream(self, message: Message) -> Channel:
        ours, theirs = socket.socketpair()
        self.link.send(message, {"stream": theirs.detach()})
        return await Channel.open(ours.detach(), limit=GUEST_FRAME_LIMIT)

    async def open_guest(self) -> "EndedSandbox":
        """Return the sandbox of a command that has ended, for its export."""
        return EndedSandbox(self, await self._open_stream(messages.Export()))

    @contextlib.asynccontextmanager
    async def rpc(self, request: dict[str, Any], *, changed: str | None = None) -> AsyncIterator[Frames]:
        """Send the guest a request while the command runs, and yield the response's frames."""
        if self.task.scratch and "workspace" in request:
            raise ChannelClosedError("it has no repository")
        await self.started.wait()
        with contextlib.closing(await self._open_stream(messages.GuestRequest(request, changed))) as stream:
            try:
                yield stream
            except ChannelClosedError:
                await self.sample()  # so that the caller can tell by `ending` whether the command's end is the cause
                raise

    async def sample(self, *, fresh: bool = False) -> messages.Sample:
        """Return the run's counters, or the last ones if the runner does not answer."""
        with contextlib.suppress(ChannelClosedError, AgentGuardError, TimeoutError):
            async with asyncio.timeout(_SAMPLE_SECONDS):
                self.last_sample = await self.link.call(messages.TakeSample(fresh), messages.Sample)
        self.ending |= self.last_sample.has_ended or (self.link.closed.is_set() and not self._is_left)
        return self.last_sample

    def raise_alert(self, kind: AlertKind, subject: str, detail: str) -> None:
        self.link.send(messages.RaiseAlert(kind, subject, detail))

    async def pass_client(
        self, client: Channel, message: messages.Attach | messages.ServeExec | messages.WatchScreen
    ) -> None:
        """Give the runner a client's socket, and close our copy."""
        await self.started.wait()
        fd, message.unread = await client.detach()
        self.link.send(message, {"client": fd})
        client.abort()

    async def close(self, result: dict[str, Any]) -> None:
        """Have the runner give its client the result, and exit."""
        self.link.send(messages.Finish(result))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.link.flush(), _SAMPLE_SECONDS)
        self.link.close()


class EndedSandbox:
    """A runner's sandbox after its command's end. `channel` leads to its guest."""

    def __init__(self, runner: Runner, channel: Channel) -> None:
        self.channel = channel
        self._runner = runner
        self._is_destroyed = False

    async def destroy(self) -> None:
        if not self._is_destroyed:
            self._is_destroyed = True
            self.channel.abort()
            try:
                await asyncio.wait_for(self._runner.expect(messages.Destroyed), STOP_SECONDS)
            except (ChannelClosedError, AgentGuardError, TimeoutError):
                await self._runner.kill()
