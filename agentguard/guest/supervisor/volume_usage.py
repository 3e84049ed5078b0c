"""Measures a container's volumes from inside, since the host may not be able to see them."""

import os
import time
from collections.abc import Callable
from typing import NoReturn

from agentguard.util.statvfs import free_bytes
from agentguard.util.tree_size import walk

_LOOK_SECONDS, _WALK_SECONDS = 0.2, 30
_NEAR = 0.9
_RESERVE_BYTES = 256 * 1024 * 1024  # of the engine's disk, so that the work can still be exported


class VolumeUsage:
    """The disk space in some volumes. Walking them is slow, so it waits until the free space has dropped enough."""

    def __init__(
        self, volumes: list[str], mounts: list[str], limit: int | None, unlinked: Callable[[int], int | None]
    ) -> None:
        """`mounts` are all the mount points. `unlinked` gives a device's space in files that are deleted but open."""
        self.used: int | None = None
        self.fills_the_disk = False
        self._limit, self._unlinked = limit, unlinked
        self._volumes = volumes
        inner = [path for path in mounts if any(path.startswith(f"{volume}/") for volume in volumes)]
        self._mounted = {(status.st_dev, status.st_ino) for status in map(os.stat, inner)}

    def _measure(self) -> tuple[int, bool]:
        """Return the bytes in use, and whether all could be read."""
        trees = [walk(path, skipped=self._mounted) for path in self._volumes]
        unlinked = self._unlinked(os.stat(self._volumes[0]).st_dev)
        return sum(tree.size for tree in trees) + (unlinked or 0), unlinked is not None and all(t.is_all for t in trees)

    def run(self) -> NoReturn:
        disk = self._volumes[0]
        free_at_start = free = free_bytes(disk)
        self.used = before = self._measure()[0]
        lost, changed, walked = 0, False, time.monotonic()
        while True:
            time.sleep(_LOOK_SECONDS)
            earlier, free = free, free_bytes(disk)
            lost, changed = lost + max(earlier - free, 0), changed or earlier != free
            is_near = free <= _RESERVE_BYTES or bool(self._limit and self.used + lost > self._limit * _NEAR)
            if (lost and is_near) or (changed and time.monotonic() - walked > _WALK_SECONDS):
                used, is_all = self._measure()
                lost, changed, walked = 0, False, time.monotonic()
                # Files that cannot be read may account for all the space that the file system has lost.
                self.used = used if is_all else max(used, before + free_at_start - free)
                self.fills_the_disk = free <= _RESERVE_BYTES and 0 < free_at_start - free <= 2 * (self.used - before)
