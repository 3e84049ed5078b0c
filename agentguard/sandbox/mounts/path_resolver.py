"""Resolves and collects host paths to mount, and records what it examined so that it can tell when it is stale."""

import errno
import fnmatch
import os
import stat
import tomllib
from typing import Any

with open(os.path.join(os.path.dirname(__file__), "visible.toml"), "rb") as _file:
    LISTS: dict[str, Any] = tomllib.load(_file)

_MAX_LINKS = 40  # the kernel's own limit

_Mark = tuple[int, int, int] | None


def _mark(path: str, *, listed: bool) -> _Mark:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # A directory's time matters only if we listed it: HOME's changes all day.
    changed = status.st_ctime_ns if listed or not stat.S_ISDIR(status.st_mode) else 0
    return status.st_ino, status.st_mode, changed


def ancestors(path: str) -> list[str]:
    """Return a path's parent directories, nearest first, without the root."""
    found = []
    while (path := path.rpartition("/")[0]) != "":
        found.append(path)
    return found


class PathResolver:
    """A set of host paths to mount, with the symlinks that lead to them."""

    def __init__(self) -> None:
        self.shown: set[str] = set()  # real paths
        self.links: dict[str, str] = {}  # the symbolic links by which they are reached
        self._marks: dict[tuple[str, bool], _Mark] = {}
        self._unwatched: dict[str, _Mark] = {}

    def is_current(self) -> bool:
        """Tell whether every path that was examined is unchanged."""
        return all(_mark(path, listed=listed) == mark for (path, listed), mark in self._marks.items())

    def mode(self, path: str) -> int:
        """Return the path's `st_mode`, or 0 if it does not exist."""
        if (path, False) in self._marks:
            mark = self._marks[path, False]
        elif path in self._unwatched:
            mark = self._unwatched[path]
        elif any(folder in self.shown for folder in ancestors(path)):
            # It is inside a mounted directory, so a change does not matter. There are thousands of these.
            mark = self._unwatched[path] = _mark(path, listed=False)
        else:
            mark = self._marks[path, False] = _mark(path, listed=False)
        return mark[1] if mark else 0

    def names(self, directory: str) -> list[str]:
        self._marks[directory, True] = _mark(directory, listed=True)
        try:
            return sorted(os.listdir(directory))
        except OSError:
            return []

    def glob(self, pattern: str, start: str = "") -> list[str]:
        """Expand `pattern` below `start`. Only `pattern` may hold wildcards, and they match no dotfiles."""
        found = [start]
        for part in pattern.strip("/").split("/"):
            if "*" not in part and "?" not in part:
                found = [f"{folder}/{part}" for folder in found]
                continue
            found = [
                f"{folder}/{name}"
                for folder in found
                if (real := self.resolve(folder or "/"))
                for name in fnmatch.filter(self.names(real), part)
                if not name.startswith(".")
            ]
        return found

    def resolve(self, path: str, links: dict[str, str] | None = None) -> str | None:
        """Return the real path, or None if it does not exist. Add the symlinks on the way to `links`."""
        real, pending, followed = "", path.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            if part == "..":
                real = real.rpartition("/")[0]
            elif part not in ("", "."):
                if not (mode := self.mode(step := f"{real}/{part}")):
                    return None
                if not stat.S_ISLNK(mode):
                    real = step
                    continue
                if (followed := followed + 1) > _MAX_LINKS or (target := _read_link(step)) is None:
                    return None
                if links is not None:
                    links[step] = target
                pending += target.split("/")[::-1]
                real = "" if target.startswith("/") else real
        return real or "/"

    def show(self, path: str) -> str | None:
        """Add a path, and the symlinks that lead to it, to the set. Return its real path, or None if it is missing."""
        links: dict[str, str] = {}
        if real := self.resolve(path, links):
            self.shown.add(real)
            self.links |= links
        return real


def _read_link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINVAL, errno.EACCES):
            return None
        raise
