"""Relays our standard input and signals to a task, and its output back.

Output has its own thread, so that a stalled reader cannot block signals or the detach key.
"""

from __future__ import annotations

import _thread
import os
import select

from agentguard.cli import output, summary
from agentguard.cli.terminal import DetachKey, UserTerminal, spellings
from agentguard.client import connection
from agentguard.errors import FAILED, AgentGuardError
from agentguard.protocol import frames
from agentguard.util import coredumps

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal  # `signal` only adds enums, which are slow to import

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)
_HANDLED = (*_FORWARDED, signal.SIGHUP, signal.SIGWINCH)
_NEWS = b"\0"  # on the wake-up pipe, where any other byte is a signal's number


class _DetachedError(Exception):
    pass


class StdioRelay:
    """Connects the user's standard streams, terminal and signals to one command in a sandbox."""

    def __init__(self, link: frames.BlockingChannel, terminal: UserTerminal, key: DetachKey, name: str) -> None:
        coredumps.disable()  # our environment holds API keys while the task runs, and we start no other program
        self._link = link
        self._terminal = terminal
        self._key = key
        self._name = name
        self._news: list[dict[str, Any] | AgentGuardError] = []
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._screen = _thread.allocate_lock()  # held while writing to the terminal, and while it is not ours
        self._unacknowledged = 0
        self._reading = True
        self._exited = False
        self._suspend_asked = False

    def run(self, go: dict[str, Any]) -> dict[str, Any] | None:
        """Send `go`, and relay until the command ends. Return the daemon's result, or None if the user detached."""
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        for number in _HANDLED:
            # Under nohup, or as a script's background job, some are ignored and must stay so.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _note_signal)
        self._terminal.attach()
        try:
            self._send_message(**go)
            _thread.start_new_thread(self._carry_output, ())
            while (task := self._step()) is None:
                pass
        except _DetachedError:
            return None
        finally:
            self._screen.acquire(timeout=1)
            self._terminal.restore()
        return task

    def _carry_output(self) -> None:
        try:
            if not self._relay_output():
                from agentguard.client.daemon_control import run_result

                self._post({"event": "exited"})
                self._post({"event": "result", "value": run_result(self._name)})
        except AgentGuardError as failure:
            self._post(failure)

    def _relay_output(self) -> bool:
        """Relay until the result has come. Return False if a task's command has started, and its runner then gone."""
        closed: set[int] = set()
        started = False
        try:
            while True:
                kind, payload = self._link.receive()
                if kind == frames.MESSAGE:
                    if (message := connection.checked(payload))["event"] == "waiting":
                        self._show_waiting(message)
                        continue
                    started |= message["event"] == "started"
                    self._post(message)
                    if message["event"] == "result":
                        return True
                elif kind not in closed and not self._write(kind, payload):
                    closed.add(kind)
                    self._post({"event": "closed", "stream": kind})
        except EOFError:
            if started:
                return False
            raise connection.connection_lost(self._name) from None

    def _write(self, kind: int, payload: bytes) -> bool:
        try:
            if kind == frames.TERMINAL:
                with self._screen:
                    self._terminal.write(payload)
            else:
                frames.write_all(1 if kind == frames.STDOUT else 2, payload)
        except OSError:
            return False
        return True

    def _show_waiting(self, message: dict[str, Any]) -> None:
        try:
            with self._screen:
                self._terminal.show_waiting(message["name"] if message["waiting"] else None, ring=message["ring"])
                if message["ring"] and not self._terminal.raw:  # in raw mode a line would garble the program's screen
                    output.note(f"agentguard: {message['name']} waits for your answer. See: agentguard approvals")
        except OSError:
            pass  # the terminal has gone

    def _post(self, news: dict[str, Any] | AgentGuardError) -> None:
        self._news.append(news)
        frames.write_all(self._wake_write, _NEWS)

    def _send(self, frame: bytes) -> None:
        try:
            frames.write_all(self._link.fd, frame)
        except ConnectionError:
            pass  # the output thread will report why

    def _send_message(self, **fields: object) -> None:
        self._send(frames.message(fields))

    def _step(self) -> dict[str, Any] | None:
        # Keys are always read, so that the detach key works even if the command reads none.
        wanted = self._reading and (self._terminal.raw or self._unacknowledged < frames.INPUT_WINDOW)
        allowed = wanted and self._terminal.may_read()
        ready, _, _ = select.select([self._wake_read, *[0] * allowed], [], [], 0.25 if wanted and not allowed else None)
        if self._wake_read in ready:
            for number in os.read(self._wake_read, 4096).replace(_NEWS, b""):
                self._on_signal(number)
            while self._news:
                if task := self._on_news(self._news.pop(0)):
                    return task
        elif ready and self._terminal.may_read():
            self._on_input()
        return None

    def _on_input(self) -> None:
        try:
            data = os.read(0, frames.CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if self._terminal.raw:
            if not data:
                raise _DetachedError  # the terminal has gone
            if (position := self._key.position(data)) is not None:
                if position:
                    self._send(frames.frame(frames.STDIN, data[:position]))
                raise _DetachedError
            self._suspend_asked = any(one in data for one in spellings("z")) or (
                self._suspend_asked and data[0] == 0x1B
            )
        self._reading = bool(data)
        self._unacknowledged += 1
        self._send(frames.frame(frames.STDIN, data))

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._send_message(op="resize", **self._terminal.size())
        elif number == signal.SIGHUP and self._terminal.raw:
            raise _DetachedError
        elif self._exited:
            if number != signal.SIGTSTP:
                raise AgentGuardError("the export goes on in the daemon.", "See `agentguard ls`.", 128 + number)
        else:
            self._suspend_asked = number == signal.SIGTSTP
            self._send_message(op="signal", number=number)

    def _on_news(self, news: dict[str, Any] | AgentGuardError) -> dict[str, Any] | None:
        if isinstance(news, AgentGuardError):
            raise news
        event = news["event"]
        if event == "consumed":
            self._unacknowledged -= 1
        elif event == "closed":
            self._send_message(op="close", stream=news["stream"])
        elif event == "suspended":
            self._suspend()
        elif event == "replaced":
            raise _DetachedError
        elif event == "exited":
            self._exited, self._reading = True, False
            self._terminal.restore()
        elif event == "result":
            task: dict[str, Any] = news["value"]
            return task
        return None

    def _suspend(self) -> None:
        """Handle a stopped command: if the user asked for that, suspend ourselves until `fg`. Then continue it."""
        if self._suspend_asked:
            self._suspend_asked = False
            with self._screen:
                self._terminal.restore()
                handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                # A raw terminal sent no SIGTSTP, so signal our whole process group.
                os.kill(0 if self._terminal.raw else os.getpid(), signal.SIGTSTP)
                signal.signal(signal.SIGTSTP, handler)
                self._terminal.attach()
            self._send_message(op="resize", **self._terminal.size())
        self._send_message(op="signal", number=signal.SIGCONT)


def _note_signal(number: int, frame: object) -> None:
    """Do nothing: the signal's number reaches the loop through the wake-up pipe."""


def view(
    link: frames.BlockingChannel, task: dict[str, Any], terminal: UserTerminal, key: DetachKey, go: dict[str, Any]
) -> int:
    """Relay until the task ends or the user detaches, print the outcome, and return our exit status."""
    ended = StdioRelay(link, terminal, key, task["name"]).run({**go, "terminal": terminal.describe()})
    if ended is None:
        output.note(f"agentguard: detached. {task['name']} goes on; to return: agentguard attach {task['name']}")
        return 0
    output.note(*summary.summary(ended))
    return FAILED if ended["state"] == "failed" or ended["exit_code"] is None else int(ended["exit_code"])
