"""Deletes what a sandbox wrote, in the background and without following its symlinks."""

import asyncio
import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

SYSTEM_TOOLS = {"PATH": "/usr/bin:/bin:/run/current-system/sw/bin"}


class Trash:
    """A directory whose contents are deleted in the background."""

    def __init__(self, data_dir: str) -> None:
        self._directory = os.path.join(data_dir, "trash")
        self._deleting: set[asyncio.Task[None]] = set()
        os.makedirs(self._directory, exist_ok=True)
        for name in os.listdir(self._directory):
            self._delete_later(os.path.join(self._directory, name))

    def put(self, directory: str) -> None:
        """Move a directory into the trash, if it exists. No sandbox may be using it."""
        moved = os.path.join(self._directory, os.urandom(8).hex())
        with contextlib.suppress(FileNotFoundError):
            os.rename(directory, moved)
            self._delete_later(moved)

    def _delete_later(self, path: str) -> None:
        job = asyncio.create_task(asyncio.to_thread(_delete, path))
        self._deleting.add(job)
        job.add_done_callback(self._deleting.discard)

    async def emptied(self) -> None:
        """Wait for the deletions that are under way."""
        await asyncio.gather(*self._deleting, return_exceptions=True)


def _delete(path: str) -> None:
    # These two follow no link that they meet, and unlike shutil.rmtree cope with any depth.
    remove = ["rm", "-rf", "--", path]
    if subprocess.run(remove, env=SYSTEM_TOOLS, stderr=subprocess.DEVNULL).returncode:
        subprocess.run(["chmod", "-R", "u+rwx", "--", path], env=SYSTEM_TOOLS, stderr=subprocess.DEVNULL)
        subprocess.run(remove, env=SYSTEM_TOOLS, stderr=subprocess.DEVNULL)


def disk_used_by(paths: list[str]) -> list[int]:
    """Return each path's disk usage in bytes.

    A pack that a task shares with a mirror counts for each, but once in a directory with both.
    """
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(disk_used, paths))


def disk_used(path: str) -> int:
    said = subprocess.run(["du", "-sk", "--", path], env=SYSTEM_TOOLS, capture_output=True).stdout
    return int(said.split()[0]) * 1024 if said else 0
