"""The guest's end of file sync: copies of host files, on a disk or in a volume, which the command can only read."""

import os
import shutil
import stat
from typing import Any

from agentguard.protocol import frames


class FileCache:
    """The directory that holds the copies of host files."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._offered: set[str] = set()
        self._error: OSError | None = None
        os.makedirs(directory, exist_ok=True)

    def offer(self, link: frames.BlockingChannel, request: dict[str, Any]) -> None:
        """Ask for the offered files that are missing or stale, and store them.

        `sweep` reports any failure later, since the daemon keeps sending.
        """
        wanted, links = {}, {}
        for number, (name, mode, size, modified, target) in enumerate(request["items"]):
            self._offered.add(path := os.path.join(self._directory, name))
            try:
                self._make_parents(path)
                if not _make_ready(path, mode, size, modified, target):
                    continue
                if name in request["links"]:
                    links[path] = os.path.join(self._directory, request["links"][name])
                else:
                    wanted[number] = path, mode, modified
            except OSError as error:
                self._error = self._error or error
        link.send_message(event="wanted", items=list(wanted))
        for path, mode, modified in wanted.values():
            pieces = iter(lambda: link.receive()[1], b"")
            try:
                # Replace it atomically: a running command may be reading the old one.
                fd = os.open(incoming := f"{self._directory}/incoming", os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600)
                try:
                    for piece in pieces:
                        frames.write_all(fd, piece)
                    os.fchmod(fd, _permissions(mode))
                    os.utime(fd, ns=(modified, modified))
                finally:
                    os.close(fd)
                os.rename(incoming, path)
            except OSError as error:
                self._error = self._error or error
                for _ in pieces:
                    pass
        for path, first in links.items():
            try:
                _remove(path)
                os.link(first, path)
            except OSError as error:
                self._error = self._error or error

    def _make_parents(self, path: str) -> None:
        """Make the directories above a copy whose name has several parts."""
        if (folder := os.path.dirname(path)) != self._directory and folder not in self._offered:
            self._make_parents(folder)
            self._offered.add(folder)
            _make_ready(folder, stat.S_IFDIR | 0o755, 0, 0, "")

    def sweep(self, link: frames.BlockingChannel, request: dict[str, Any]) -> None:
        """Remove what was not offered this time."""
        offered, error, self._offered, self._error = self._offered, self._error, set(), None
        names = os.listdir(self._directory) if request["within"] is None else request["within"]
        pending = [os.path.join(self._directory, name) for name in names]
        while pending:
            if (path := pending.pop()) not in offered:
                _remove(path)
            elif os.path.isdir(path) and not os.path.islink(path):
                pending += (entry.path for entry in os.scandir(path))
        if error:
            link.send_message(event="failed", reason=f"cannot keep a copy: {error.strerror}")
        else:
            link.send_message(event="done")


def _permissions(mode: int) -> int:
    """Return `mode` with access for the owner, since the guest's user owns every copy, whoever does on the host."""
    return mode & 0o777 | (0o700 if stat.S_ISDIR(mode) else 0o500 if mode & 0o111 else 0o400)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _make_ready(path: str, mode: int, size: int, modified: int, target: str) -> bool:
    """Create a directory or symlink, or remove an entry of the wrong type. Return whether file content is needed."""
    try:
        has = os.lstat(path)
    except FileNotFoundError:
        has = None
    if has and (stat.S_IFMT(has.st_mode) != stat.S_IFMT(mode) or (target and os.readlink(path) != target)):
        _remove(path)
        has = None
    if stat.S_ISREG(mode):
        return not has or (has.st_size, has.st_mtime_ns, has.st_mode & 0o777) != (size, modified, _permissions(mode))
    if not has:
        os.symlink(target, path) if target else os.mkdir(path, _permissions(mode))
    return False
