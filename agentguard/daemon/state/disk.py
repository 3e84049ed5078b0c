"""Measures a task's disk usage, and reserves space for exports."""

import asyncio
import contextlib
import os
import subprocess
import time
from typing import NamedTuple

from agentguard.daemon.state import inodes
from agentguard.daemon.state.trash import SYSTEM_TOOLS
from agentguard.sandbox.base import Meter

RESERVE_BYTES = 256 * 1024 * 1024  # or an eighth of what is free, if that is less

_NOTICED_INODES = 100
_WALK_SECONDS = 30  # others may free as much as a task takes, so the free space does not tell all


def free_bytes(path: str) -> int:
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


class DiskReserve:
    """Disk space that is reserved in an unnamed file, and freed when an export needs it or the daemon exits.

    Sampling alone is not enough: one `fallocate` can fill a disk between two samples.
    """

    def __init__(self, data_dir: str) -> None:
        self.size = 0
        self._directory = data_dir
        self._fd: int | None = None
        self._making = asyncio.Lock()

    async def keep(self) -> None:
        """Allocate the reserve, unless it is allocated already."""
        async with self._making:
            if self._fd is None:
                await asyncio.shield(asyncio.to_thread(self._make))
            await asyncio.to_thread(inodes.reserve, self._directory)

    def _make(self) -> None:
        with contextlib.suppress(OSError):
            fd = os.open(self._directory, os.O_TMPFILE | os.O_WRONLY, 0o600)
            size = min(RESERVE_BYTES, free_bytes(self._directory) // 8)
            try:
                os.posix_fallocate(fd, 0, size)
            except OSError:
                os.close(fd)
            else:
                self._fd, self.size = fd, size

    def is_tight(self) -> bool:
        """Tell whether the free space is no more than the reserve's size."""
        return free_bytes(self._directory) <= self.size

    def give_up_if_tight(self) -> None:
        """Free the reserve if the disk is nearly full."""
        inodes.release_if_low(self._directory)
        if self._fd is not None and self.is_tight():
            os.close(self._fd)
            self._fd = None


class Reading(NamedTuple):
    """A task's disk usage in bytes, and whether it is what fills the disk."""

    used: int
    fills_the_disk: bool


class DiskUsage:
    """Measures one task's disk usage. Walking a worktree is slow, so it waits until free space has dropped enough."""

    def __init__(self, storage: str, reserve: DiskReserve, before: int) -> None:
        self._storage, self._reserve = storage, reserve
        self._before = self._used = before
        self._free_at_start = self._free_at_walk = free_bytes(storage)
        self._inodes_at_start = self._inodes_at_walk = inodes.free_inodes(storage)
        self._walked = time.monotonic()

    def is_due(self, mark: float, *, active: bool) -> bool:
        """Tell whether to measure again. `mark` is the next usage that would matter."""
        lost = self._free_at_walk - free_bytes(self._storage)
        late = active and time.monotonic() - self._walked > _WALK_SECONDS
        if inodes.are_low(self._storage) and inodes.free_inodes(self._storage) < self._inodes_at_walk:
            return True
        return late or (lost > 0 and (self._used + lost > mark or self._reserve.is_tight()))

    async def read(self, meter: Meter) -> Reading:
        """Measure the task's storage, including deleted files that it holds open."""
        self._free_at_walk = free_bytes(self._storage)
        used, is_all = await asyncio.to_thread(_walk, self._storage)
        unlinked = await meter.unlinked_bytes()
        used, is_all = used + (unlinked or 0), is_all and unlinked is not None
        self._walked, lost = time.monotonic(), self._free_at_start - free_bytes(self._storage)
        # Files that cannot be read may account for all the space that the file system has lost.
        self._used = used if is_all else max(used, self._before + lost)
        takes_the_space = self._reserve.is_tight() and 0 < lost <= 2 * (self._used - self._before)
        return Reading(self._used, takes_the_space or await self._takes_the_inodes())

    async def _takes_the_inodes(self) -> bool:
        """Tell whether few inodes are left, and the task has at least half as many as have gone since it started."""
        self._inodes_at_walk = inodes.free_inodes(self._storage)
        lost = self._inodes_at_start - self._inodes_at_walk
        if lost < _NOTICED_INODES or not inodes.are_low(self._storage):
            return False
        return lost <= 2 * await asyncio.to_thread(inodes.count_inodes, self._storage)


def _walk(path: str) -> tuple[int, bool]:
    """Return a tree's size in bytes, and whether all of it was readable. du follows no link, and handles any depth."""
    command, is_all = ["du", "-sxk", "--", path], True
    with subprocess.Popen(command, env=SYSTEM_TOOLS, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as du:
        assert du.stdout and du.stderr
        last = b""
        while piece := du.stderr.read(1 << 16):  # the task decides how much there is of it
            is_all, last = is_all and b"Permission denied" not in last + piece, piece[-20:]
        total = du.stdout.read().split()
    return int(total[0]) * 1024 if total else 0, is_all
