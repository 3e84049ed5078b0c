"""Measures a task's disk usage."""

import asyncio
import time
from typing import NamedTuple

from agentguard.sandbox.base import Meter
from agentguard.util.statvfs import free_bytes, free_inodes, inodes_are_low
from agentguard.util.tree_size import walk

_NOTICED_INODES = 100
_WALK_SECONDS = 30  # others may free as much as a task takes, so the free space does not tell all


class DiskReading(NamedTuple):
    """A task's disk usage in bytes, and whether it is what fills the disk."""

    used: int
    fills_the_disk: bool


class DiskUsage:
    """Measures one task's disk usage. Walking a worktree is slow, so it waits until free space has dropped enough."""

    def __init__(self, storage: str, reserve: int, before: int) -> None:
        """`reserve` is the size of the space that the daemon has set aside for exports."""
        self._storage, self._reserve = storage, reserve
        self._before = self._used = before
        self._free_at_start = self._free = free_bytes(storage)
        self._lost = 0  # since the last walk; what others free meanwhile does not make up for it
        self._inodes_at_start = self._inodes_at_walk = free_inodes(storage)
        self._walked = time.monotonic()

    def _is_tight(self) -> bool:
        return free_bytes(self._storage) <= self._reserve

    def is_due(self, mark: float, *, active: bool) -> bool:
        """Tell whether to measure again. `mark` is the next usage that would matter."""
        before, self._free = self._free, free_bytes(self._storage)
        self._lost = lost = self._lost + max(before - self._free, 0)
        late = active and time.monotonic() - self._walked > _WALK_SECONDS
        if inodes_are_low(self._storage) and free_inodes(self._storage) < self._inodes_at_walk:
            return True
        return late or (lost > 0 and (self._used + lost > mark or self._is_tight()))

    async def read(self, meter: Meter) -> DiskReading:
        """Measure the task's storage, including deleted files that it holds open."""
        self._free, self._lost = free_bytes(self._storage), 0
        used, inodes, is_all = await asyncio.to_thread(walk, self._storage)
        unlinked = await meter.unlinked_bytes()
        used, is_all = used + (unlinked or 0), is_all and unlinked is not None
        self._walked, lost = time.monotonic(), self._free_at_start - free_bytes(self._storage)
        # Files that cannot be read may account for all the space that the file system has lost.
        self._used = used if is_all else max(used, self._before + lost)
        takes_the_space = self._is_tight() and 0 < lost <= 2 * (self._used - self._before)
        return DiskReading(self._used, takes_the_space or self._takes_the_inodes(inodes))

    def _takes_the_inodes(self, count: int) -> bool:
        """Tell whether few inodes are left, and the task has at least half as many as have gone since it started."""
        self._inodes_at_walk = free_inodes(self._storage)
        lost = self._inodes_at_start - self._inodes_at_walk
        if lost < _NOTICED_INODES or not inodes_are_low(self._storage):
            return False
        return lost <= 2 * count
