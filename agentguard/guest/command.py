"""Running the task's command and relaying its standard streams, until every process has ended."""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import signal
import struct
import termios
from collections import deque
from typing import Any, NoReturn

from agentguard import wire
from agentguard.descriptors import close_all_but
from agentguard.guest import bounds, keys, requests

# Output waits here when the daemon is slow. Past this the command blocks, as on any full pipe.
_MAX_UNSENT = 4 * wire.CHUNK
_IUTF8 = 0o40000
_PR_SET_DUMPABLE = 4

_libc = ctypes.CDLL(None)


def run(link: wire.Link, request: dict[str, Any]) -> None:
    streams = _Streams(request["terminal"], joined=request["joined"])
    streams.signals_by_hand = request.get("signals_by_hand", False)
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        pid, error = _spawn(request, streams)
        if error:
            link.say(event="unrunnable", errno=error)
            return
        link.say(event="started")
        status, crowd = _Relay(link, streams, pid).until_exit(wake_read)
        link.say(event="exited", status=status, crowd=crowd)
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)


class _Streams:
    """Descriptors 0 to 2 of the command: each is the sandbox's own terminal, or a pipe."""

    def __init__(self, terminal: dict[str, Any] | None, *, joined: bool) -> None:
        self.child: dict[int, int] = {}
        self.outputs: dict[int, int] = {}  # our end -> the kind of frame that it fills
        self.master: int | None = None
        self.slave: int | None = None
        self.input: int | None = None
        self.signals_by_hand = False  # those of the terminal, if the kernel does not send them
        if terminal:
            self._open_terminal(terminal)
        if 0 not in self.child:
            self.child[0], self.input = os.pipe()
        if joined and 1 not in self.child:
            self.child[1] = self.child[2] = self._open_output(wire.STDOUT)
        for number, kind in ((1, wire.STDOUT), (2, wire.STDERR)):
            if number not in self.child:
                self.child[number] = self._open_output(kind)
        for fd in (*self.outputs, self.input):
            if fd is not None:
                os.set_blocking(fd, False)

    def _open_output(self, kind: int) -> int:
        ours, theirs = os.pipe()
        self.outputs[ours] = kind
        return theirs

    def _open_terminal(self, terminal: dict[str, Any]) -> None:
        self.master, self.slave = os.openpty()
        self.resize(terminal["rows"], terminal["columns"])
        modes = termios.tcgetattr(self.slave)
        modes[0] |= _IUTF8
        if not terminal["raw"]:
            # The user's terminal still echoes and translates newlines; ours must not do it again.
            modes[1] &= ~termios.OPOST
            modes[3] &= ~termios.ECHO
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self.outputs[self.master] = wire.TERMINAL
        self.child = dict.fromkeys(terminal["streams"], self.slave)
        if 0 in self.child:
            self.input = self.master
            # Init leads the session, as a shell would: a command that led its own could not be suspended.
            # Where no keys come in there is no /dev/tty, so that a prompt on it fails, and does not hang.
            fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0)

    def resize(self, rows: int, columns: int) -> None:
        if self.master is not None:
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _spawn(request: dict[str, Any], streams: _Streams) -> tuple[int, int]:
    """The command's process id, and the errno if it could not be run."""
    report_read, report_write = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become(request, streams, report_write)
    for fd in {report_write, *streams.child.values()}:
        if fd != streams.slave:
            os.close(fd)
    with open(report_read, "rb") as report:
        return pid, int(report.read() or 0)


def _become(request: dict[str, Any], streams: _Streams, report: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if streams.slave is not None and streams.input == streams.master:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(streams.slave, os.getpid())
            signal.signal(signal.SIGTTOU, signal.SIG_DFL)
        for number, fd in streams.child.items():
            os.dup2(fd, number)
        # The daemon can read what a process is about to start only if it is dumpable. Then so can any
        # process inside, so the channel goes first.
        close_all_but(report)
        _libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1))
        bounds.enter(request.get("limits", {}))
        os.umask(request["umask"])
        # The user may stand in a directory that git does not track.
        os.makedirs(request["cwd"], exist_ok=True)
        os.chdir(request["cwd"])
        os.execvpe(request["argv"][0], request["argv"], request["env"])
    except OSError as error:
        os.write(report, b"%d" % (error.errno or 0))
    finally:
        os._exit(127)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def end_other_processes() -> None:
    _signal(-1, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


class _Relay:
    def __init__(self, link: wire.Link, streams: _Streams, pid: int) -> None:
        self._link = link
        self._streams = streams
        self._pid = pid
        self._unsent = bytearray()
        self._input: deque[bytes] = deque()
        self._status: int | None = None

    def until_exit(self, wake: int) -> tuple[int, int]:
        """The command's status, and how many processes it left."""
        link, streams = self._link, self._streams
        os.set_blocking(link.fd, False)
        self._take_frames()
        while self._status is None:
            readers = [link.fd, wake, *(streams.outputs if len(self._unsent) < _MAX_UNSENT else ())]
            writers = [link.fd] if self._unsent else []
            if self._input and streams.input is not None:
                writers.append(streams.input)
            readable, _, _ = select.select(readers, writers, [])
            for fd in streams.outputs.keys() & readable:
                self._read_output(fd)
            if link.fd in readable:
                link.fill()
                self._take_frames()
            if wake in readable:
                os.read(wake, 4096)
                self._reap()
            self._write_input()
            if self._unsent:
                with contextlib.suppress(BlockingIOError):
                    del self._unsent[: os.write(link.fd, self._unsent)]
        os.set_blocking(link.fd, True)
        crowd = bounds.crowd()
        end_other_processes()
        for fd in list(streams.outputs):
            while self._read_output(fd):
                pass
        wire.write_all(link.fd, bytes(self._unsent))
        return self._status, crowd

    def _read_output(self, fd: int) -> bool:
        try:
            data = os.read(fd, wire.CHUNK)
        except OSError:
            return False
        if data or self._streams.outputs[fd] == wire.ASIDE:
            self._unsent += wire.frame(self._streams.outputs[fd], data)
        if not data:
            self._close_output(fd)
        return bool(data)

    def _close_output(self, fd: int) -> None:
        del self._streams.outputs[fd]
        os.close(fd)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if pid != self._pid:
                    continue
                if os.WIFSTOPPED(status):
                    self._unsent += wire.message({"event": "suspended"})
                else:
                    code = os.waitstatus_to_exitcode(status)
                    self._status = code if code >= 0 else 128 - code

    def _write_input(self) -> None:
        """Each piece is acknowledged once written, so the sender never runs far ahead of the command."""
        while self._input:
            if (rest := self._write_piece(self._input[0])) is not None:
                self._input[0] = rest
                return
            self._input.popleft()
            self._unsent += wire.message({"event": "consumed"})

    def _write_piece(self, piece: bytes) -> bytes | None:
        """What is still to be written, or None when the piece is done with."""
        streams = self._streams
        if streams.input is None:
            return None
        try:
            if piece or streams.input == streams.master:
                return piece[os.write(streams.input, piece or b"\x04") :] or None
        except BlockingIOError:
            return piece
        except OSError:
            if streams.input == streams.master:
                return None
        os.close(streams.input)
        streams.input = None
        return None

    def _take_frames(self) -> None:
        for kind, payload in self._link.buffered():
            if kind == wire.STDIN:
                self._take_input(payload)
            else:
                self._obey(json.loads(payload))

    def _take_input(self, piece: bytes) -> None:
        streams = self._streams
        by_hand = piece and streams.signals_by_hand and streams.input == streams.master
        if by_hand and streams.slave is not None and not (piece := keys.without_signals(streams.slave, piece)):
            self._unsent += wire.message({"event": "consumed"})
        else:
            self._input.append(piece)

    def _obey(self, request: dict[str, Any]) -> None:
        streams = self._streams
        if request["op"] == "resize":
            streams.resize(request["rows"], request["columns"])
            if (request.get("redraw") or streams.signals_by_hand) and streams.slave is not None:
                with contextlib.suppress(OSError):
                    _signal(-os.tcgetpgrp(streams.slave), signal.SIGWINCH)
        elif request["op"] == "signal":
            with contextlib.suppress(ProcessLookupError):
                _signal(-1 if request.get("everyone") else -os.getpgid(self._pid), request["number"])
        elif request["op"] == "close":
            # Whoever read this stream has gone: the command gets its SIGPIPE.
            self._close_outputs(request["stream"])
        elif request["op"] == "aside":
            self._close_outputs(wire.ASIDE)
            streams.outputs[_answer_aside(request["request"])] = wire.ASIDE

    def _close_outputs(self, kind: int) -> None:
        for fd, its_kind in list(self._streams.outputs.items()):
            if its_kind == kind != wire.TERMINAL:
                self._close_output(fd)


def _answer_aside(request: dict[str, Any]) -> int:
    """In a process of its own, so that the command's streams keep flowing. Returns where to read the answer."""
    ours, theirs = os.pipe()
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            close_all_but(theirs)
            requests.answer(wire.Link(theirs), request)
        finally:
            os._exit(0)
    os.close(theirs)
    os.set_blocking(ours, False)
    return ours
