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
            soft, hard = (most if now < 0 else min(now, most) for now in resource.getrlimit(kind))
            resource.setrlimit(kind, (soft, hard))


def enter(limits: dict[str, int | None]) -> None:
    """In the command's process. It yields to the user's own programs, and is the first to go if memory runs out."""
    pids = limits.get("pids")
    lower(pids=pids and pids + 1, open_files=limits.get("open_files"))  # init counts too
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(MARK, MARKED)
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(_OOM_SCORE)


def crowd() -> int:
    """The processes and threads besides init."""
    count = 0
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            with contextlib.suppress(OSError):
                count += len(os.listdir(f"/proc/{name}/task"))
    return count
