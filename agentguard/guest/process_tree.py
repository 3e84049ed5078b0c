"""Ending processes: all of them, or all that one request has started, wherever they have gone since."""

import contextlib
import os
import resource
import signal

# No kernel enforces this limit, yet children inherit it through any setsid or double fork, and cannot raise it.
# A subreaper would do as well, but not every gVisor has those.
_KIND = resource.RLIMIT_RSS
_HIGHEST = 1 << 62


def _mark(job: int) -> int:
    hard = resource.getrlimit(_KIND)[1]
    return (_HIGHEST if hard < 0 else hard) - job


def join(job: int) -> None:
    """In a command's process. A family's number is the daemon's choice, and above 0."""
    resource.setrlimit(_KIND, (_mark(job),) * 2)


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def end(job: int) -> None:
    """A process that has been killed cannot fork, so a pass that finds no new one has found them all."""
    mark, killed = _mark(job), set[int]()
    while True:
        before = len(killed)
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - killed:
            with contextlib.suppress(OSError):
                if resource.prlimit(pid, _KIND)[1] == mark:
                    killed.add(pid)
                    send(pid, signal.SIGKILL)
        if len(killed) == before:
            return


def end_all() -> None:
    """For process 1."""
    send(-1, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
