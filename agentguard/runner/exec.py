"""Exec requests to a running sandbox: run a command, evaluate code, or read, write or list files."""

import asyncio
import contextlib
import errno
import functools
import hashlib
import io
import os
import signal
from collections.abc import Container, Iterator
from typing import Annotated, Any

import msgspec

from agentguard import errors, paths
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames, guest_messages
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.runner import TerminalInfo
from agentguard.runner.command import Command, unrunnable
from agentguard.runner.exec_policy import for_the_log
from agentguard.runner.exec_streams import ExecStream
from agentguard.runner.terminal_filter import TerminalFilter, terminal_frame_kinds
from agentguard.util import installation, timeouts

MAX_ENTRIES = 100_000  # of one listing
FILE_SECONDS = timeouts.scaled(600)
INTERRUPT_SECONDS = timeouts.scaled(2)  # for an interpreter to heed an interrupt, and so keep its variables

_KILL_SECONDS = timeouts.scaled(5)  # for the guest to report the end of what it has killed
_TICK_SECONDS = 0.25
_MAX_RECORDED = 2000  # characters of a command or a path
_KILLED = 128 + signal.SIGKILL


def _guest_source(name: str) -> str:
    with installation.open_file(os.path.join(paths.PACKAGE, "guest", name)) as file:
        return file.read().decode()


# What each interpreter runs, by the request's op.
PROGRAMS = {
    "python": "".join(f"exec({_guest_source(name)!r})\n" for name in ("rich_results.py", "interpreter.py")),
    "javascript": _guest_source("rewrite_imports.js") + _guest_source("interpreter.js"),
}

_Fields = dict[str, Any]
_Word = Annotated[str, msgspec.Meta(pattern=r"^[^\0]*$")]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None


class _ExecRequest(msgspec.Struct, tag_field="op", tag=str.lower):
    pass


class Exec(_ExecRequest):
    """A request to run a command."""

    argv: Annotated[list[_Word], msgspec.Meta(min_length=1)]
    env: dict[Annotated[str, msgspec.Meta(pattern=r"^[^\0=]+$")], _Word] = {}
    directory: _Word = ""
    timeout: _Seconds = None
    terminal: TerminalInfo | None = None
    joined: bool = False


class Python(_ExecRequest):
    """A request to evaluate code in the sandbox's persistent Python interpreter."""

    code: Annotated[str, msgspec.Meta(max_length=frames.MAX_CODE_BYTES)]
    python: Annotated[str, msgspec.Meta(pattern=r"^[^\0]+$")]
    timeout: _Seconds = None
    warnings: list[dict[str, str | int]] = []  # for the log
    keep_figures: bool = False


class JavaScript(_ExecRequest):
    """A request to evaluate code in the sandbox's persistent Node.js."""

    code: Annotated[str, msgspec.Meta(max_length=frames.MAX_CODE_BYTES)]
    node: Annotated[str, msgspec.Meta(pattern=r"^[^\0]+$")]
    timeout: _Seconds = None
    warnings: list[dict[str, str | int]] = []  # for the log


class Read(_ExecRequest):
    """A request to read a file."""

    path: _Word


class Write(_ExecRequest):
    """A request to write a file."""

    path: _Word
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o777)] | None = None


class List(_ExecRequest):
    """A request to list a directory."""

    path: _Word


ExecRequest = Exec | Python | JavaScript | Read | Write | List


class ExecDispatcher:
    """Relays one exec request and its output. It enforces the timeout, since no clock inside can be trusted."""

    def __init__(self, command: Command, client: Channel, exec_stream: ExecStream, job: int) -> None:
        self.exec_stream = exec_stream
        self._command, self._client, self._job = command, client, job
        self._timer: asyncio.TimerHandle | None = None
        self._is_interpreter = False
        self._to_terminal: Container[int] = ()  # the kinds of frame that would reach the caller's terminal
        self._overdue: float | None = None  # for how long the guest has kept us waiting since the time ran out
        self._listening = False

    @property
    def timed_out(self) -> bool:
        return self._overdue is not None

    def expire(self) -> None:
        """End the request in steps: interrupt the code, then kill the job's processes, and at last close the stream."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.expire)
        patience, first = INTERRUPT_SECONDS * self._is_interpreter, self._overdue is None
        self._overdue = 0 if self._overdue is None else self._overdue + _TICK_SECONDS * self._listening
        if self._overdue >= patience + _KILL_SECONDS:
            self.give_up()
        elif self._overdue >= patience:
            self._command.exec_streams.end_job(self._job)
            self.exec_stream.send_message({"op": "signal", "number": signal.SIGKILL})
        elif self._overdue % 1 == 0 and (self._listening or first):  # again, if the code had not begun the first time
            self.exec_stream.send_message({"op": "signal", "number": signal.SIGINT})

    def give_up(self) -> None:
        """Kill the job's processes and close its exec stream."""
        self._command.exec_streams.end_job(self._job)
        self.exec_stream.close()

    @contextlib.contextmanager
    def _asked(self, request: _Fields, timeout: float | None) -> Iterator[None]:
        self.exec_stream.send_message({**request, "job": self._job})
        self._timer = asyncio.get_running_loop().call_later(timeout, self.expire) if timeout else None
        try:
            yield
        except (ChannelClosedError, asyncio.CancelledError):
            self.give_up()
            raise
        finally:
            if self._timer:
                self._timer.cancel()

    async def _next(self, *, most: int | None = None) -> guest_messages.ExecReport:
        """Pass output and acknowledgements on, up to the next report. `most` limits the output."""
        while True:
            self._listening = True
            kind, payload = await self.exec_stream.receive()
            self._listening = False
            if kind in (frames.STDOUT, frames.STDERR, frames.TERMINAL):
                if most is not None and (most := most - len(payload)) < 0:
                    raise ChannelClosedError("the guest sent too much")
                if kind in self._to_terminal:
                    kind, payload = frames.TERMINAL, await self._terminal_filter.feed(payload)
                self._client.send(kind, payload)
            elif isinstance(
                report := guest_messages.parse_from_exec_stream(payload),
                guest_messages.Consumed | guest_messages.Suspended,
            ):
                self._client.send_message({"event": type(report).__name__.lower()})
            else:
                return report
            await self._wait_for_client()

    async def _wait_for_client(self) -> None:
        with contextlib.suppress(ChannelClosedError):  # whoever reads from it notices that
            await self._client.drain()

    @functools.cached_property
    def _terminal_filter(self) -> TerminalFilter:
        return self._command.new_terminal_filter()

    def _for_the_log(self, words: list[str]) -> list[str]:
        return for_the_log(map(self._command.redact, words), _MAX_RECORDED)

    def _unrunnable(self, program: str, number: int) -> AgentGuardError:
        if number == errno.EPERM and any(alert.kind == "command" for alert in self._command.reporter.state.alerts):
            fix = f"See `agentguard alerts {self._command.name}`."
            return AgentGuardError(f"{program}: the policy's rules for commands refuse it.", fix, errors.NOT_RUNNABLE)
        if number in (errno.EAGAIN, errno.ENOMEM, errno.E2BIG):
            fix = "Shorten its arguments." if number == errno.E2BIG else "End some of the task's processes."
            return AgentGuardError(f"{program}: cannot be started: {os.strerror(number)}.", fix, errors.NOT_RUNNABLE)
        return unrunnable(program, number)

    async def execute(self, call: Exec) -> _Fields:
        """Run a command, relay its output, and return its exit code or why it could not start."""
        self._to_terminal = terminal_frame_kinds(call.terminal)
        self._command.reporter.record("exec", argv=self._for_the_log(call.argv))
        env = self._command.pager(call.terminal) | {name: self._command.redact(text) for name, text in call.env.items()}
        request = {**msgspec.to_builtins(call), "more_env": env}
        del request["env"]
        try:
            with self._asked(request, call.timeout):
                match await self._next():
                    case guest_messages.Exited(status):
                        return self._exited(status)
                    case guest_messages.Unrunnable(number):
                        failure = self._unrunnable(call.argv[0], number)
                        return {**self._exited(failure.status), "unrunnable": [failure.message, failure.fix]}
                    case guest_messages.Refused(number):
                        return {"errno": number}
                raise ChannelClosedError("the guest answered out of turn")
        except ChannelClosedError:
            if self.timed_out:
                return self._exited(_KILLED)
            raise

    def _exited(self, status: int) -> _Fields:
        if self.timed_out:
            self._command.exec_streams.end_job(self._job)
        return {"exit_code": errors.TIME_LIMIT if self.timed_out else status, "timed_out": self.timed_out}

    async def evaluate(self, call: Python | JavaScript) -> _Fields:
        """Evaluate code. The result has `exit_code` if the interpreter has ended and lost its variables."""
        code = call.code.encode(errors="surrogatepass")
        digest = hashlib.sha256(code).hexdigest()
        op, interpreter = ("python", call.python) if isinstance(call, Python) else ("javascript", call.node)
        self._command.reporter.record(op, sha256=digest, bytes=len(code), warnings=call.warnings)
        request: _Fields = {"op": op, "code": call.code, "interpreter": interpreter, "program": PROGRAMS[op]}
        request["keep_figures"] = isinstance(call, Python) and call.keep_figures
        found: _Fields = {"exit_code": _KILLED}
        self._is_interpreter, fresh = True, False
        with contextlib.suppress(ChannelClosedError), self._asked(request, call.timeout):
            if fresh := isinstance(report := await self._next(), guest_messages.Started):
                report = await self._next()
            results, report = await self._rich_results(report)
            match report:
                case guest_messages.Evaluated():
                    found = {**msgspec.to_builtins(report), "results": results}
                case guest_messages.Exited(status):
                    found = {"exit_code": status}
                case guest_messages.Unrunnable(number) | guest_messages.Refused(number):
                    raise self._unrunnable(interpreter, number)
                case _:
                    raise ChannelClosedError("the guest answered out of turn")
        if "exit_code" in found:
            self._command.exec_streams.end_job(self._job)
            if self._command.ending:
                raise ChannelClosedError("the command has ended")
        return {**found, "fresh": fresh, "timed_out": self.timed_out}

    async def _rich_results(
        self, report: guest_messages.ExecReport
    ) -> tuple[list[dict[str, str]], guest_messages.ExecReport]:
        """Join the pieces of rich results from `report` on. Return them, and the report that follows them."""
        results: dict[int, dict[str, io.StringIO]] = {}
        room = frames.MAX_RESULT_CHARACTERS
        while isinstance(report, guest_messages.Displayed):
            if (room := room - len(report.data)) < 0:
                raise ChannelClosedError("the guest sent too much")
            results.setdefault(report.index, {}).setdefault(report.format, io.StringIO()).write(report.data)
            report = await self._next()
        return [{form: data.getvalue() for form, data in formats.items()} for formats in results.values()], report

    async def transfer(self, call: Read | Write | List) -> _Fields:
        """Read, write or list a path. The result has `errno` if that failed."""
        request = msgspec.to_builtins(call)
        self._command.reporter.record("file", action=request["op"], path=self._for_the_log([call.path])[0])
        room, most = MAX_ENTRIES if isinstance(call, List) else 0, frames.MAX_FILE_BYTES * isinstance(call, Read)
        with self._asked(request, FILE_SECONDS):
            while isinstance(report := await self._next(most=most), guest_messages.Listed):
                if (room := room - max(len(report.entries), 1)) < 0:
                    self.give_up()
                    raise AgentGuardError(
                        f"{call.path} has more than {MAX_ENTRIES} entries.", "Run `find` in the sandbox."
                    )
                self._client.send_message(msgspec.to_builtins(report))
                await self._wait_for_client()
            if not isinstance(report, guest_messages.Done | guest_messages.Refused):
                raise ChannelClosedError("the guest answered out of turn")
        return {"errno": report.errno} if isinstance(report, guest_messages.Refused) else {}
