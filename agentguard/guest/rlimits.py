"""What the command's processes get, and the guest's own do not."""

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
    for kind, most in ((resource.RLIMIT_NPROC, pids), (resource.RLIMIT_NOFILE, open_files)):
        if most:
            soft, hard = resource.getrlimit(kind)
            resource.setrlimit(kind, (soft if 0 <= soft < most else most, hard if 0 <= hard < most else most))


def enter(limits: dict[str, int | None]) -> None:
    """In the command's process. It yields to the user's own programs, and is the first to go if memory runs out.

    Each page that Python touches here is copied, hence the plain calls.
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
    """The processes and threads besides init."""
    count = 0
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            with contextlib.suppress(OSError):
                count += len(os.listdir(f"/proc/{name}/task"))
    return count
