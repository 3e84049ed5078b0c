"""The files by which any daemon finds a task's runner, and tells whether it and its sandbox have gone.

| In the task's directory | What it is                                                                             |
|-------------------------|----------------------------------------------------------------------------------------|
| `runner.json`           | The `Registration`. It exists from just before the command starts until the run's end. |
| `runner.sock`           | The socket on which the runner listens.                                                |
| `run/`                  | The runner's own files. It and its sandbox's monitor hold a lock on this directory.    |
"""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from agentguard.protocol import runner as messages
from agentguard.sandbox import syscalls
from agentguard.util import atomic

VERSION = 1

_POLL_SECONDS = 0.01
_MAX_BYTES = 4 * 1024 * 1024

_T = TypeVar("_T")


class ProcessId(msgspec.Struct):
    """A process. Its start time tells it from a later one with the same id."""

    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        with open(f"/proc/{pid}/stat", "rb") as file:
            return cls(pid, file.read().rpartition(b") ")[2].split()[19].decode())

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            pidfd = syscalls.pidfd_open(self.pid)
            try:
                if self.of(self.pid) == self:
                    syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
            finally:
                os.close(pidfd)


class Registration(msgspec.Struct, kw_only=True):
    """What a later daemon must know of a run, and cannot take its runner's word for."""

    version: int = VERSION
    process: ProcessId | None = None
    home: str = ""  # the task's HOME, as the guest sees it
    key: str = ""  # opens what the runner keeps sealed
    audit_start: int = 0  # the offset in the audit log at which the run begins
    remove: bool = False  # the task is removed when it ends, if that loses nothing
    uses_login: bool = False  # it has Claude Code's own access token


class RunnerFiles:
    """Those files, for one task."""

    def __init__(self, task_directory: str) -> None:
        self._task_directory = task_directory
        self._registration = os.path.join(task_directory, "runner.json")
        self.directory = os.path.join(task_directory, "run")
        self.spool = os.path.join(self.directory, messages.AUDIT_SPOOL)

    def exist(self) -> bool:
        return os.path.isdir(self.directory)

    @contextlib.contextmanager
    def _address(self) -> Iterator[str]:
        directory = os.open(self._task_directory, os.O_PATH)
        try:
            yield f"/proc/self/fd/{directory}/runner.sock"  # the real path may be too long for a socket
        finally:
            os.close(directory)

    def create(self) -> dict[str, int]:
        """Make the directory and the socket, and return the descriptors `lock` and `listener`."""
        self.remove()
        os.mkdir(self.directory)
        with socket.socket(socket.AF_UNIX) as listener, self._address() as address:
            listener.bind(address)
            listener.listen()
            fcntl.flock(lock := os.open(self.directory, os.O_RDONLY), fcntl.LOCK_EX)
            return {"lock": lock, "listener": listener.detach()}

    def connect(self) -> socket.socket:
        """Return a connection to the runner, which is closed at once if there is none."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with self._address() as address:
                connection.connect(address)
        except OSError:
            connection.close()
            connection, other = socket.socketpair()
            other.close()
        return connection

    def register(self, registration: Registration) -> None:
        atomic.replace(self._registration, json.dumps(msgspec.to_builtins(registration)).encode())

    def registration(self) -> Registration | None:
        return _read(self._registration, Registration)

    def ended(self) -> messages.Ended | None:
        """Return what a runner has stored of its command's end."""
        return _read(os.path.join(self.directory, messages.ENDED_FILE), messages.Ended)

    async def end(self, process: ProcessId | None, grace: float) -> None:
        """Wait until no process of the run's sandbox is left. Kill its runner, `process`, after `grace` seconds."""
        try:
            await asyncio.wait_for(self._wait_until_unlocked(), grace)
        except TimeoutError:
            if process:
                process.kill()
            await self._wait_until_unlocked()

    async def _wait_until_unlocked(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(self.directory, os.O_RDONLY)
            try:
                while not _try_lock(lock):
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                os.close(lock)

    def remove(self) -> None:
        for name in ("runner.json", "runner.sock"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._task_directory, name))
        shutil.rmtree(self.directory, ignore_errors=True)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read(path: str, kind: type[_T]) -> _T | None:
    try:
        with open(path, "rb") as file:
            return msgspec.convert(json.loads(file.read(_MAX_BYTES)), kind)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None
