"""Telling without git that a command has changed nothing at all in a small worktree, its git directory included.

Whatever changes a file or a directory's entries sets that one's ctime, and no program can set it back.
"""

import contextlib
import ctypes
import os
import time

_MAX_ENTRIES = 1000  # beyond these git is the quicker
_STEP_NS = 200_000
# ext4, XFS and Btrfs. On tmpfs, for one, a write through a mapping can leave the times as they were.
_EXACT = (0xEF53, 0x58465342, 0x9123683E)


def has_exact_times(path: str) -> bool:
    fields = (ctypes.c_ulong * 32)()  # the type is the first
    return ctypes.CDLL(None).statfs(os.fsencode(path), fields) == 0 and fields[0] in _EXACT


def _clock_offset() -> int:
    """It changes only when the clock is set, or the machine has slept."""
    return time.time_ns() - time.monotonic_ns()


class Mark:
    """A moment, by the clock of the worktree's file system."""

    def __init__(self) -> None:
        self._made: tuple[int, int] | None = None

    def set(self, worktree: str, beside: str) -> None:
        """`beside` is a directory outside the worktree, whose ctime is set and read."""
        offset = _clock_offset()
        with contextlib.suppress(OSError):
            for _ in range(2):  # from Linux 6.13 on, a time that has been looked at is next set by the fine clock
                os.chmod(beside, os.stat(beside).st_mode)
            if (status := os.stat(beside)).st_dev == os.stat(worktree).st_dev and has_exact_times(worktree):
                self._made = status.st_ctime_ns, offset

    def holds(self, worktree: str) -> bool:
        if not self._made or abs(_clock_offset() - self._made[1]) > _STEP_NS:
            return False
        moment, pending, room = self._made[0], [worktree], _MAX_ENTRIES
        try:
            if os.lstat(worktree).st_ctime_ns >= moment:
                return False
            while pending:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        if (room := room - 1) < 0 or entry.stat(follow_symlinks=False).st_ctime_ns >= moment:
                            return False
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
        except OSError:
            return False
        return True
