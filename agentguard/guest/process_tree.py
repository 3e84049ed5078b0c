"""Kills processes: all of them, or those of one job, which is all that one request started, even if they detached."""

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
    """Mark the calling process and its future children as part of `job`, a positive number that the daemon chooses."""
    resource.setrlimit(_KIND, (_mark(job),) * 2)


def send(pid: int, number: int) -> None:
    """Send signal `number` as kill(2) does, ignoring a process that is gone or may not be signalled."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def end(job: int) -> None:
    """Kill every process of `job`. A killed process cannot fork, so a pass that finds no new one is the last."""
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
    """Kill and reap every other process. Only process 1 may call this."""
    send(-1, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
