"""Lists the symbolic links among a user's dotfiles, such as those that GNU Stow makes."""

import collections
import itertools
import os
from collections.abc import Collection, Iterable, Iterator

MAX_ENTRIES = 30_000
MAX_DEPTH = 6
_MAX_DIRECTORY = 2_000  # the subdirectories of a larger one are not searched
_READ_ONLY = ("/nix/store/", "/gnu/store/", "/usr/", "/proc/", "/sys/", "/dev/")


def entries(folder: str) -> list[os.DirEntry[str]]:
    """List up to MAX_ENTRIES entries of a directory, or none if it cannot be read."""
    try:
        with os.scandir(folder) as listing:
            return list(itertools.islice(listing, MAX_ENTRIES))
    except OSError:
        return []


def links_below(folders: Iterable[str], skipped: Collection[str]) -> Iterator[str]:
    """Yield the symlinks below these directories, breadth first, within MAX_ENTRIES and MAX_DEPTH.

    `skipped` has names and real paths. A link to a directory is followed.
    """
    pending = collections.deque((folder, 1) for folder in folders)
    seen, left = set(), MAX_ENTRIES
    while pending and left > 0:
        folder, depth = pending.popleft()
        if (real := os.path.realpath(folder)) in seen or real in skipped or real.startswith(_READ_ONLY):
            continue
        seen.add(real)
        found = entries(folder)
        left -= min(len(found), _MAX_DIRECTORY) + 1
        for entry in found:
            if entry.name in skipped:
                continue
            if entry.is_symlink():
                yield entry.path
            is_folder = os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
            if is_folder and depth < MAX_DEPTH and len(found) <= _MAX_DIRECTORY:
                pending.append((entry.path, depth + 1))
