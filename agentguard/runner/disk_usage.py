"""Measures a task's disk usage."""

import asyncio
import os
import stat
import time
from typing import NamedTuple

from agentguard.sandbox.base import Meter
from agentguard.util.statvfs import free_bytes, free_inodes, inodes_are_low

_NOTICED_INODES = 100
_WALK_SECONDS = 30  # others may free as much as a task takes, so the free space does not tell all
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Reading(NamedTuple):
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

    async def read(self, meter: Meter) -> Reading:
        """Measure the task's storage, including deleted files that it holds open."""
        self._free, self._lost = free_bytes(self._storage), 0
        used, inodes, is_all = await asyncio.to_thread(walk, self._storage)
        unlinked = await meter.unlinked_bytes()
        used, is_all = used + (unlinked or 0), is_all and unlinked is not None
        self._walked, lost = time.monotonic(), self._free_at_start - free_bytes(self._storage)
        # Files that cannot be read may account for all the space that the file system has lost.
        self._used = used if is_all else max(used, self._before + lost)
        takes_the_space = self._is_tight() and 0 < lost <= 2 * (self._used - self._before)
        return Reading(self._used, takes_the_space or self._takes_the_inodes(inodes))

    def _takes_the_inodes(self, count: int) -> bool:
        """Tell whether few inodes are left, and the task has at least half as many as have gone since it started."""
        self._inodes_at_walk = free_inodes(self._storage)
        lost = self._inodes_at_start - self._inodes_at_walk
        if lost < _NOTICED_INODES or not inodes_are_low(self._storage):
            return False
        return lost <= 2 * count


class TreeSize(NamedTuple):
    """What a tree takes, and whether all of it could be read."""

    size: int
    inodes: int
    is_all: bool


class _Walk:
    def __init__(self) -> None:
        self.size = self.inodes = 0
        self.is_all = True
        self._linked: set[int] = set()

    def count(self, directory: int) -> list[str]:
        """Add up a directory's entries, and return those that are directories."""
        subdirectories = []
        with os.scandir(directory) as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except OSError as error:
                    self.is_all &= isinstance(error, FileNotFoundError)
                    continue
                if stat.S_ISDIR(status.st_mode):
                    subdirectories.append(entry.name)
                elif status.st_ino in self._linked:
                    continue
                elif status.st_nlink > 1:
                    self._linked.add(status.st_ino)
                self.size += status.st_blocks * 512
                self.inodes += 1
        return subdirectories


def walk(path: str) -> TreeSize:
    """Measure a tree as du does, which a runner cannot start. Follow no link, and count a file's hard links once.

    The task chooses the depth, so this keeps one descriptor, and climbs back through `..`.
    """
    found, here = _Walk(), os.open(path, _DIRECTORY)
    try:
        levels = [(os.fstat(here).st_ino, found.count(here))]  # each directory, and its subdirectories that are left
        while levels[1:] or levels[0][1]:
            if not levels[-1][1]:
                here = _enter(here, "..")
                levels.pop()
                if os.fstat(here).st_ino != levels[-1][0]:  # a directory has been moved meanwhile
                    return TreeSize(found.size, found.inodes, is_all=False)
                continue
            try:
                below = os.open(levels[-1][1].pop(), _DIRECTORY, dir_fd=here)
            except OSError as error:
                found.is_all &= not isinstance(error, PermissionError)
                continue
            if subdirectories := found.count(below):
                here, below = below, here
                levels.append((os.fstat(here).st_ino, subdirectories))
            os.close(below)
    except OSError:
        found.is_all = False
    finally:
        os.close(here)
    return TreeSize(found.size, found.inodes, found.is_all)


def _enter(directory: int, name: str) -> int:
    entered = os.open(name, _DIRECTORY, dir_fd=directory)
    os.close(directory)
    return entered
