"""Reserves disk space and inodes for exports."""

import asyncio
import contextlib
import os
import shutil

from agentguard.util.statvfs import free_bytes, inodes_are_low

RESERVE_BYTES = 256 * 1024 * 1024  # or an eighth of what is free, if that is less

_FEW_INODES = 1_000_000  # with fewer in all, a task can take every one between two samples
_RESERVED_INODES = 500  # an export needs about a hundred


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
            await asyncio.to_thread(_reserve_inodes, self._directory)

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
        if inodes_are_low(self._directory):
            shutil.rmtree(os.path.join(self._directory, "reserve"), ignore_errors=True)
        if self._fd is not None and self.is_tight():
            os.close(self._fd)
            self._fd = None


def _reserve_inodes(data_dir: str) -> None:
    """Set inodes aside for an export, as empty files, if the file system has few."""
    status, directory = os.statvfs(data_dir), os.path.join(data_dir, "reserve")
    if 0 < status.f_files < _FEW_INODES and not os.path.isdir(directory) and not inodes_are_low(data_dir):
        with contextlib.suppress(OSError):
            os.mkdir(directory)
            for number in range(min(_RESERVED_INODES, status.f_favail // 8)):
                os.mknod(os.path.join(directory, str(number)))
