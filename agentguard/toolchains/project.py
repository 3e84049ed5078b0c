"""Finds the directories of a checkout that hold a project, by the names of their files."""

import functools
import os
import stat
import time
from collections.abc import Iterable
from typing import NamedTuple

from agentguard import paths
from agentguard.git.working_copy import first_link, folders_of

MAX_FOLDERS = 200
_DEPTH = 2
_MAX_MANIFEST = 1 << 20
_SETTLED_NS = 10**9  # file times are coarse, so a directory that has just changed may change again unnoticed
_INSTALLED = frozenset({"node_modules", "vendor", "target", "build", "dist", "__pycache__"})
_ENVIRONMENT = frozenset({"pyvenv.cfg", "conda-meta"})


class Listing(NamedTuple):
    """A directory's entries."""

    names: frozenset[str] = frozenset()
    folders: tuple[str, ...] = ()  # not links to them
    links: tuple[str, ...] = ()


def listing(path: str) -> Listing:
    """List a directory, from a cache while it is unchanged. One that cannot be read is empty."""
    try:
        status = os.stat(path)
        list_it = _list if time.time_ns() - status.st_ctime_ns > _SETTLED_NS else _list.__wrapped__
        return list_it(path, status.st_ino, status.st_ctime_ns)
    except (OSError, ValueError):
        return Listing()


@functools.lru_cache(maxsize=16384)
def _list(path: str, *version: int) -> Listing:
    entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    return Listing(
        frozenset(entry.name for entry in entries),
        tuple(entry.name for entry in entries if entry.is_dir(follow_symlinks=False)),
        tuple(entry.name for entry in entries if entry.is_symlink()),
    )


def is_environment(path: str) -> bool:
    """Tell whether a directory is a virtual environment or one of conda's."""
    return any(os.path.exists(f"{path}/{name}") for name in _ENVIRONMENT)


def text_of(path: str) -> str:
    """Return the start of a regular file, or "" for anything else. A link is not followed."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            return file.read(_MAX_MANIFEST).decode("utf-8-sig", "replace") if is_regular else ""
    except (OSError, ValueError):
        return ""


class ProjectTree:
    """The top two levels of a checkout, and the directories down to the caller's."""

    def __init__(self, root: str, cwd: str | None = None, ignored: Iterable[str] = ()) -> None:
        """`ignored` has the paths that git ignores, each for all that is below it."""
        self.root, self.cwd = root, cwd or root
        self.ignored = frozenset(ignored)
        self.consulted: set[str] = set()  # the ignored paths on which a decision rests
        self._names: dict[str, frozenset[str]] = {}
        here = self.cwd
        while here != root and paths.is_within(here, root):
            self._names[here], here = listing(here).names, os.path.dirname(here)
        level = [root]
        for _ in range(_DEPTH + 1):
            below: list[str] = []
            for folder in level[: MAX_FOLDERS - len(self._names)]:
                found = listing(folder)
                if folder == root or _ENVIRONMENT.isdisjoint(found.names):
                    self._names[folder] = found.names
                    below += (f"{folder}/{name}" for name in found.folders if name[0] != "." and name not in _INSTALLED)
            level = [folder for folder in below if folder[len(root) + 1 :] not in self.ignored]

    def having(self, *markers: str) -> list[str]:
        """Return the directories that have a file of one of these names, the caller's own first."""
        return [folder for folder, names in self._names.items() if not names.isdisjoint(markers)]

    def relative(self, path: str) -> str | None:
        """Return a path from the root, or None if it is not below the root."""
        return path[len(self.root) + 1 :] if path.startswith(self.root + "/") else None

    def is_ignored(self, path: str) -> bool:
        """Tell whether a path exists and is the user's own doing: git ignores it, so no commit has put it there."""
        name = self.relative(path)
        if not name or self.ignored.isdisjoint((name, *folders_of(name))):
            return False
        if first_link(self.root, name) != name or not os.path.lexists(path):
            return False
        self.consulted.add(name)
        return True
