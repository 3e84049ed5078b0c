"""Keeps a Python or JavaScript interpreter for an exec stream, and hands it one piece of code at a time.

The interpreter is the sandbox's own, and a command like any other. It has a socket, on which it gets its program
(`interpreter.py` or `interpreter.js`) and then a line for each piece of code. It answers each with lines for the pieces
of rich results, and a last line. Python gets the socket as its standard input, and moves it. Node.js cannot, so it gets
a further descriptor.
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

_START_PYTHON = "import sys; exec(sys.stdin.buffer.read(int(sys.argv.pop())))"
_START_NODE = (
    "((fd, text) => { for (let at = 0; at < text.length; ) at += fs.readSync(fd, text, at, text.length - at) || 1 / 0;"
    " Function('require', 'fd', text)(require, fd) })(+process.argv.pop(), Buffer.alloc(+process.argv.pop()))"
)
# Stopping a timer's callback leaves Node's stack of async contexts unbalanced, at which it would abort.
_NODE_OPTIONS = ("--no-force-async-hooks-checks",)
_DISPLAYED = b'{"event":"displayed",'
_MAX_ANSWER = 5 * frames.CHUNK


class _Interpreter(GuestStdio):
    def __init__(self, link: frames.BlockingChannel, streams: Streams, pid: int, control: int, op: str) -> None:
        super().__init__(link, streams, pid)
        self.answer = bytearray()
        self.question = bytearray()
        self._control: int | None = control
        self._op = op

    def _obey(self, request: dict[str, Any]) -> None:
        super()._obey(request)
        if self._op == "javascript" and request.get("number") == signal.SIGINT:
            self.question += b"\n"  # Node.js handles a signal only once the code yields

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
                while self.answer.startswith(_DISPLAYED) and (end := self.answer.find(b"\n") + 1):
                    self._unsent += frames.frame(frames.MESSAGE, bytes(self.answer[:end]))
                    del self.answer[:end]
                if is_too_long := len(self.answer) > _MAX_ANSWER:
                    self.answer.clear()
                    process_tree.send(self._pid, signal.SIGKILL)
                if not data or is_too_long:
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


class Repl:
    """An interpreter that keeps its state between calls, and is started again if it has exited."""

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
        interpreter.question += json.dumps({key: request[key] for key in ("code", "keep_figures")}).encode() + b"\n"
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
            if request["op"] == "python":
                os.dup2(theirs.fileno(), streams.child[0], inheritable=False)
                theirs.close()
                arguments = ["-u", "-c", _START_PYTHON, str(len(program))]
            else:
                with open(os.devnull, "rb") as null:
                    os.dup2(null.fileno(), streams.child[0], inheritable=False)
                os.set_inheritable(fd := theirs.detach(), True)
                streams.child[fd] = fd
                arguments = [*_NODE_OPTIONS, "-e", _START_NODE, str(len(program)), str(fd)]
            pid, error = spawn({**request, "argv": [request["interpreter"], *arguments]}, streams)
            if error:
                self._link.send_message(event="unrunnable", errno=error)
                return None
            unless_started.pop_all()
        ours.setblocking(False)
        self._link.send_message(event="started")
        interpreter = _Interpreter(self._link, streams, pid, ours.detach(), request["op"])
        interpreter.question += program
        return interpreter
