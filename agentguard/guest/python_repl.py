"""Keeps a Python interpreter for an exec stream, and hands it one piece of code at a time.

The interpreter is the sandbox's own, and a command like any other. Its standard input is a socket, on which it
gets its program (`interpreter.py`), then a line for each piece of code, and gives a line for each result.
"""

import contextlib
import json
import os
import select
import signal
import socket
from typing import Any

from agentguard.guest import process_tree
from agentguard.guest.spawn import Streams, spawn
from agentguard.guest.stdio import GuestStdio
from agentguard.protocol import frames

_START = "import sys; exec(sys.stdin.buffer.read(int(sys.argv.pop())))"
_MAX_ANSWER = 4 * frames.CHUNK


class _Interpreter(GuestStdio):
    def __init__(self, link: frames.BlockingChannel, streams: Streams, pid: int, control: int) -> None:
        super().__init__(link, streams, pid)
        self.answer = bytearray()
        self.question = bytearray()
        self._control: int | None = control

    def _is_done(self) -> bool:
        return self.answer.endswith(b"\n") or self.status is not None

    def _waits_for(self) -> tuple[list[int], list[int]]:
        return ([], []) if self._control is None else ([self._control], [self._control] * bool(self.question))

    def _attend(self, readable: list[int]) -> None:
        if self._control is None:
            return
        try:
            if self._control in readable:
                self.answer += (data := os.read(self._control, frames.CHUNK))
                if len(self.answer) > _MAX_ANSWER:
                    self.answer.clear()
                    process_tree.send(self._pid, signal.SIGKILL)
                if not data or not self.answer:
                    self._hang_up()
            elif self.question:
                del self.question[: os.write(self._control, self.question)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._control is not None:
            os.close(self._control)
        self._control = None

    def discard_until_asked(self) -> None:
        """Discard output until the next request, since background processes would block on a full pipe."""
        pipes = list(self._streams.outputs)
        while pipes and not self._link.has_unread:
            if self._link.fd in (readable := select.select([self._link.fd, *pipes], [], [])[0]):
                return
            for fd in readable:
                with contextlib.suppress(BlockingIOError):
                    if not os.read(fd, frames.CHUNK):
                        pipes.remove(fd)

    def close(self) -> None:
        self._hang_up()
        self._streams.close()


class PythonRepl:
    """A Python interpreter that keeps its state between calls, and is started again if it has exited."""

    def __init__(self, link: frames.BlockingChannel, wake: int) -> None:
        self._link, self._wake = link, wake
        self._interpreter: _Interpreter | None = None

    def run(self, request: dict[str, Any]) -> None:
        """Run the code and send its result.

        Send `started` first for a new interpreter, and `exited` if it gives no result.
        """
        if self._interpreter:
            self._interpreter.reap()
            self._drop_if_ended()
        self._interpreter = self._interpreter or self._start(request)
        if not (interpreter := self._interpreter):
            return
        interpreter.question += json.dumps(request["code"]).encode() + b"\n"
        interpreter.run(self._wake)
        interpreter.finish()
        if interpreter.answer.endswith(b"\n"):
            self._link.send(frames.MESSAGE, bytes(interpreter.answer))
        else:
            self._link.send_message(event="exited", status=interpreter.status)
        interpreter.answer.clear()
        self._drop_if_ended()

    def idle(self) -> None:
        """Discard the interpreter's output until the next request arrives."""
        if self._interpreter:
            self._interpreter.discard_until_asked()

    def _drop_if_ended(self) -> None:
        if self._interpreter and self._interpreter.status is not None:
            self._interpreter.close()
            self._interpreter = None

    def _start(self, request: dict[str, Any]) -> _Interpreter | None:
        program = request["program"].encode()
        with contextlib.ExitStack() as unless_started:
            streams = unless_started.enter_context(contextlib.closing(Streams({"terminal": None, "joined": False})))
            ours, theirs = map(unless_started.enter_context, socket.socketpair())
            os.dup2(theirs.fileno(), streams.child[0], inheritable=False)
            theirs.close()
            pid, error = spawn({**request, "argv": [request["python"], "-u", "-c", _START, str(len(program))]}, streams)
            if error:
                self._link.send_message(event="unrunnable", errno=error)
                return None
            unless_started.pop_all()
        ours.setblocking(False)
        self._link.send_message(event="started")
        interpreter = _Interpreter(self._link, streams, pid, ours.detach())
        interpreter.question += program
        return interpreter
