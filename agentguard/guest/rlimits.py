"""Resource limits and priorities that apply to the command's processes, but not to the guest's own."""

import contextlib
import os
import resource

# Linux has ignored this limit since 2.4, yet children inherit it and cannot raise it. That makes it a mark
# by which the daemon tells the command's programs from the guest's git.
MARK = 10  # RLIMIT_LOCKS
MARKED = (0, 0)

_NICENESS = 5
_OOM_SCORE = b"500"


def lower(*, pids: int | None = None, open_files: int | None = None) -> None:
    """Lower RLIMIT_NPROC and RLIMIT_NOFILE to the given values. Never raise them."""
    for kind, most in ((resource.RLIMIT_NPROC, pids), (resource.RLIMIT_NOFILE, open_files)):
        if most:
            soft, hard = resource.getrlimit(kind)
            resource.setrlimit(kind, (soft if 0 <= soft < most else most, hard if 0 <= hard < most else most))


def enter(limits: dict[str, int | None]) -> None:
    """Apply the limits to the command's process, mark it, and raise its niceness and OOM score.

    It then yields to the user's own programs, and is killed first if memory runs out. This runs after a fork, where
    each page that Python touches is copied, hence the plain calls.
    """
    pids = limits.get("pids")
    lower(pids=pids and pids + 1, open_files=limits.get("open_files"))  # init counts too
    try:
        resource.setrlimit(MARK, MARKED)
    except (OSError, ValueError):
        pass
    try:
        os.nice(_NICENESS)
        os.write(os.open(b"/proc/self/oom_score_adj", os.O_WRONLY), _OOM_SCORE)  # the exec closes it
    except OSError:
        pass


def leftover_processes() -> int:
    """Count the processes and threads other than init."""
    count = 0
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            with contextlib.suppress(OSError):
                count += len(os.listdir(f"/proc/{name}/task"))
    return count
