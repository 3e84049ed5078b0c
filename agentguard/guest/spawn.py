"""Starts a command: opens its standard streams, and sets its process up between fork and exec."""

import _thread
import ctypes
import errno
import fcntl
import os
import signal
import struct
import termios
from typing import Any, NoReturn

from agentguard.guest import process_tree, rlimits
from agentguard.protocol import frames
from agentguard.util.fds import close_all_but

_IUTF8 = 0o40000
_PR_SET_DUMPABLE = 4
_CLEAR_AMBIENT_CAPABILITIES = tuple(map(ctypes.c_ulong, (47, 4, 0, 0, 0)))  # prctl's arguments

_libc = ctypes.PyDLL(None, use_errno=True)
_prctl, _bare_fork = _libc.prctl, _libc.fork


def _fork() -> int:
    """Call fork(2) directly, skipping Python's after-fork work, which a single thread that will exec does not need."""
    if _thread._count():  # in a container. The child would wait for another thread to take the interpreter's lock.
        return os.fork()
    if (pid := int(_bare_fork())) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


class Streams:
    """Descriptors 0 to 2 of the command: each is the sandbox's own terminal, or a pipe."""

    def __init__(self, request: dict[str, Any]) -> None:
        terminal, joined = request["terminal"], request["joined"]
        # send the terminal's signals ourselves, if the kernel does not
        self.signals_by_hand = request.get("signals_by_hand", False)
        self.child: dict[int, int] = {}
        self.outputs: dict[int, int] = {}  # our end -> the kind of frame that it fills
        self.master: int | None = None
        self.slave: int | None = None
        self.input: int | None = None
        if terminal:
            self._open_terminal(terminal)
        if 0 not in self.child:
            self.child[0], self.input = os.pipe()
        if joined and 1 not in self.child:
            self.child[1] = self.child[2] = self._open_output(frames.STDOUT)
        for number, kind in ((1, frames.STDOUT), (2, frames.STDERR)):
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
        self.outputs[self.master] = frames.TERMINAL
        self.child = dict.fromkeys(terminal["streams"], self.slave)
        if 0 in self.child:
            self.input = self.master
            # We are the session leader, as a shell would be: a command that led its own session could not be suspended.
            # If stdin is not the terminal there is no /dev/tty, so that a prompt on it fails instead of hanging.
            fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0)

    def resize(self, rows: int, columns: int) -> None:
        if self.master is not None:
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def close(self) -> None:
        for fd in {*self.outputs, self.input, self.slave}:
            if fd is not None:
                os.close(fd)


def spawn(request: dict[str, Any], streams: Streams) -> tuple[int, int]:
    """Start the command. Return its pid, and the errno if it could not be run, or else 0."""
    env = request["env"] | request.get("more_env", {})
    # Do all that is possible before the fork: after it, each page that Python touches is copied.
    programs = _candidates(request["argv"][0], env.get("PATH", os.defpath))
    report_read, report_write = os.pipe()
    with open(report_read, "rb", buffering=0) as report:
        try:
            if (pid := _fork()) == 0:
                _become(request, programs, env, streams, report_write)
        except OSError as error:
            return 0, error.errno or 0
        finally:
            for fd in {report_write, *streams.child.values()}:
                if fd != streams.slave:
                    os.close(fd)
        return pid, int(report.read(16) or 0)


def _candidates(name: str, search: str) -> list[str]:
    """Return the paths that execvp would try, without missing ones, since each execve is a query to the daemon."""
    if "/" in name:
        return [name]
    places = (f"{folder or '.'}/{name}" for folder in search.split(":"))
    return [place for place in places if not place.startswith("/") or os.access(place, os.F_OK)]


def _become(
    request: dict[str, Any], programs: list[str], env: dict[str, str], streams: Streams, report: int
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if "job" in request:
            process_tree.join(request["job"])
        if streams.slave is not None and streams.input == streams.master:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(streams.slave, os.getpid())
            signal.signal(signal.SIGTTOU, signal.SIG_DFL)
        for number, fd in streams.child.items():
            os.dup2(fd, number)
        # The daemon can read a process's execve arguments only if it is dumpable. Any process in the sandbox can then
        # inspect it too, so close the channel first.
        close_all_but(report, *streams.child)
        _prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1))
        if request.get("docker") and _prctl(*_CLEAR_AMBIENT_CAPABILITIES) < 0:
            raise OSError(ctypes.get_errno(), "prctl")
        rlimits.enter(request.get("limits", {}))
        os.umask(request["umask"])
        try:
            os.chdir(request["cwd"])
        except FileNotFoundError:  # the user's working directory may be one that git does not track
            os.makedirs(request["cwd"], exist_ok=True)
            os.chdir(request["cwd"])
        reason = errno.ENOENT
        for program in programs:
            try:
                os.execve(program, request["argv"], env)
            except OSError as error:
                if reason in (errno.ENOENT, errno.ENOTDIR):
                    reason = error.errno or reason
        os.write(report, b"%d" % reason)
    except OSError as error:
        os.write(report, b"%d" % (error.errno or 0))
    finally:
        os._exit(127)
