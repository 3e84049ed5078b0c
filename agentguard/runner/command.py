"""Runs a task's command in its sandbox: starts it, relays its output, and ends it when asked."""

import asyncio
import contextlib
import errno
import logging
import os
import signal
import time
from collections.abc import Callable

import msgspec

from agentguard import errors
from agentguard.errors import AgentGuardError
from agentguard.policy.values import seconds, size
from agentguard.protocol import frames, guest_messages
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.run_state import AgentActivity, EndedBy
from agentguard.runner.alerts import Alerts
from agentguard.runner.attach import Attachment, send_sigcont
from agentguard.runner.exec_streams import ExecStreams
from agentguard.runner.output_log import OutputWriter
from agentguard.runner.reporter import Reporter
from agentguard.runner.terminal_emulator import Screen
from agentguard.runner.terminal_filter import CpuBudget, TerminalFilter, terminal_frame_kinds
from agentguard.sandbox.base import SandboxHandle
from agentguard.terminal.ansi import visible
from agentguard.util import timeouts

# How a task is stopped: each signal goes to all its processes, which then have this many seconds.
# An interactive shell ignores the first.
STOP_STEPS = ((signal.SIGTERM, 3), (signal.SIGHUP, 2), (signal.SIGKILL, timeouts.scaled(2)))

_log = logging.getLogger(__name__)


class Command:
    """The command of one run, with the streams that share its guest's channel."""

    def __init__(
        self, config: messages.Configure, sandbox: SandboxHandle, reporter: Reporter, redact: Callable[[str], str]
    ) -> None:
        self.name, self.sandbox, self.guest = config.name, sandbox, sandbox.channel
        self.reporter, self.redact = reporter, redact
        self.attachment, self.exec_streams = Attachment(), ExecStreams(self.guest)
        self.ending = False
        self.ended_by: EndedBy | None = None
        self.leftover_count = 0  # the processes that it left behind
        self.output_frames = 0
        self.changed = asyncio.Event()  # set, and replaced, when there is new output or it has ended
        self.on_activity: Callable[[AgentActivity], None] = lambda _: None
        self.on_output: Callable[[int, bytes], None] = lambda *_: None
        self._config = config
        self._stopping = asyncio.Event()
        self._cpu_budget = CpuBudget(time.monotonic())
        self._to_terminal = {frames.TERMINAL}

    async def start(self, start: messages.Start) -> None:
        """Start the command. Raise AgentGuardError if it cannot be executed."""
        if start.home:
            try:
                self.guest.send_message(start.home)
                await guest_messages.expect(self.guest, guest_messages.Prepared)
            except ChannelClosedError as error:
                raise AgentGuardError(
                    f"cannot put the login in the task's HOME: {error}.", "Start a new task."
                ) from None
        terminal = start.terminal
        self._to_terminal = terminal_frame_kinds(terminal)
        if terminal and terminal.raw:
            self.attachment.screen = Screen(terminal.rows, terminal.columns)
        run = {**self._config.run, "more_env": self.pager(terminal), "joined": start.joined}
        run |= {"argv": None} if start.client == "owner" else {}
        self.guest.send_message({**run, "terminal": msgspec.to_builtins(terminal)})
        with contextlib.suppress(ChannelClosedError):  # a guest that is gone is dealt with as one that dies later
            report: guest_messages.Report = await guest_messages.expect(
                self.guest, guest_messages.Started, guest_messages.Unrunnable
            )
            if isinstance(report, guest_messages.Unrunnable):
                if refused := next((one for one in self.reporter.state.alerts if one.kind == "command"), None):
                    why = f"{refused.subject}: {refused.detail}."
                    raise AgentGuardError(why, "Change that rule.", errors.NOT_RUNNABLE)
                raise unrunnable(self._config.program, report.errno)

    def pager(self, terminal: messages.TerminalInfo | None) -> dict[str, str]:
        """Return PAGER=cat for a command that writes to a terminal but gets no keys from it, unless PAGER is set."""
        gets_no_keys = terminal and 0 not in terminal.streams and "PAGER" not in self._config.run["env"]
        return {"PAGER": "cat"} if gets_no_keys else {}

    def new_terminal_filter(self) -> TerminalFilter:
        """Make the filter for one terminal. All of a task's terminals share one budget."""
        return TerminalFilter(self._cpu_budget, allow_all=self._config.policy.terminal.clipboard)

    def warn_of_limit(self, subject: str, detail: str) -> None:
        """Raise an alert, and print a new one for the viewer, unless that would corrupt the command's display."""
        if self.reporter.alerts.add("limit", subject, detail) and self.attachment.viewer and not self.attachment.screen:
            self.attachment.viewer.send(frames.STDERR, f"agentguard: {self.name}: {visible(detail)}.\n".encode())

    def type(self, keys: bytes) -> None:
        """Write to the command's terminal, as a viewer would."""
        for start in range(0, 0 if self.ending else len(keys), frames.CHUNK):
            self.guest.send(frames.STDIN, keys[start : start + frames.CHUNK])

    def stop(self, why: EndedBy) -> None:
        if not self.ending:
            self.ended_by = self.ended_by or why
            self._stopping.set()

    async def wait(self) -> int | None:
        """Relay until the command ends, and return its status, or None if the guest failed first."""
        relay = asyncio.create_task(self._relay())
        ender = asyncio.create_task(self._end_when_asked(relay))
        await asyncio.wait([relay])
        ender.cancel()
        self.ending = True
        self.exec_streams.close()
        self._notify_changed()
        return None if relay.cancelled() else relay.result()

    async def _end_when_asked(self, relay: "asyncio.Task[int | None]") -> None:
        """Wait for a stop or the time limit, then signal the task's processes by STOP_STEPS."""
        limit = self._config.policy.limits.timeout
        try:
            await asyncio.wait_for(self._stopping.wait(), seconds(limit) if limit else None)
        except TimeoutError:
            self.reporter.alerts.add("limit", "timeout", f"it was stopped after its {limit} (limits.timeout)")
            self.stop("timeout")
        for number, grace in STOP_STEPS[-1:] if self.ended_by == "limit" else STOP_STEPS:
            for one in (number, signal.SIGCONT):
                self.guest.send_message({"op": "signal", "number": one, "everyone": True})
            await asyncio.sleep(grace)
        relay.cancel()  # the guest does not answer

    async def _relay(self) -> int | None:
        """Log and forward the guest's frames until the command exits.

        Return its status, or None if the guest failed.
        """
        policy = self._config.policy
        terminal_filter = self.new_terminal_filter()
        try:
            with contextlib.closing(OutputWriter(self._config.output, size(policy.limits.output))) as log:
                while True:
                    kind, payload = await self.guest.receive()
                    if kind in (frames.STDOUT, frames.STDERR, frames.TERMINAL):
                        if kind in self._to_terminal:  # whatever the guest calls it
                            kind, payload = frames.TERMINAL, await terminal_filter.feed(payload)
                        log.append(kind, payload)
                        alert_of_lost_output(log, self.reporter.alerts, policy.limits.output)
                        await self.attachment.show(kind, payload)
                        self.on_output(kind, payload)
                        self.output_frames += 1
                        self._notify_changed()
                        self.reporter.progress()
                        await self.attachment.apply_backpressure(self.guest)
                    elif kind == frames.STREAM:
                        self.exec_streams.feed(payload)
                    elif isinstance(report := guest_messages.parse(payload), guest_messages.Exited):
                        self.leftover_count = report.leftover_count
                        return report.status
                    elif self.attachment.viewer:
                        self.attachment.send_to_viewer(
                            {"event": "suspended" if isinstance(report, guest_messages.Suspended) else "consumed"}
                        )
                        await self.attachment.apply_backpressure(self.guest)
                    elif isinstance(report, guest_messages.Suspended):
                        send_sigcont(self.guest)
                        await self.guest.drain()
        except (ChannelClosedError, OSError, AgentGuardError) as error:
            _log.warning("the sandbox of %s ended: %r", self.name, error)
            return None

    def _notify_changed(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()


def alert_of_lost_output(log: OutputWriter, alerts: Alerts, limit: str) -> None:
    """Raise one alert for each reason why the log lacks some of the output."""
    if log.has_dropped and not alerts.has("limit", "output"):
        alerts.add("limit", "output", f"only the last {limit} of its output are kept (limits.output)")
    if log.write_error and not alerts.has("limit", "output log"):
        alerts.add("limit", "output log", f"some of its output could not be stored: {log.write_error.strerror}")


def unrunnable(program: str, number: int) -> AgentGuardError:
    """Return the error for a program whose execve failed with the errno `number`."""
    if number not in (errno.ENOENT, errno.ENOTDIR):
        fix = "Make it executable and commit that; a script also needs a #! line."
        return AgentGuardError(f"{program}: cannot be run: {os.strerror(number)}.", fix, errors.NOT_RUNNABLE)
    fix = "Commit it and its interpreter, put them on PATH, or name them in filesystem.read."
    return AgentGuardError(f"{program}: command not found.", fix, errors.NOT_FOUND)
