"""Measures the disk space of a directory tree that a task controls."""

import os
import stat
from collections.abc import Collection
from typing import NamedTuple

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class TreeSize(NamedTuple):
    """What a tree takes, and whether all of it could be read."""

    size: int
    inodes: int
    is_all: bool


class _Walk:
    def __init__(self, skipped: Collection[tuple[int, int]]) -> None:
        self._skipped = skipped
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
                if (status.st_dev, status.st_ino) in self._skipped:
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


def walk(path: str, skipped: Collection[tuple[int, int]] = ()) -> TreeSize:
    """Measure a tree as du does, which a runner cannot start. Follow no link, and count a file's hard links once.

    `skipped` has the device and inode of each entry to leave out.
    The task chooses the depth, so this keeps one descriptor, and climbs back through `..`.
    """
    found, here = _Walk(skipped), os.open(path, _DIRECTORY)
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
