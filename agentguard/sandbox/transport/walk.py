"""Lists and reads host files to copy into a sandbox. It follows no symlink, and takes no device or socket."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from typing import NamedTuple

_PIECE = 1024 * 1024


class Item(NamedTuple):
    """One file, directory or symlink to copy."""

    name: str  # relative, in the guest
    mode: int
    size: int
    modified: int  # in nanoseconds
    target: str  # of a link
    source: str


def walk(source: str, name: str, without: Collection[str] = ()) -> Iterator[Item]:
    """Yield a tree's entries, each directory before its content. Skip what is unreadable or has just been removed."""
    pending = [(source, name)]
    while pending:
        source, name = pending.pop()
        if source in without:
            continue
        try:
            status = os.lstat(source)
            mode, target = status.st_mode, os.readlink(source) if stat.S_ISLNK(status.st_mode) else ""
        except OSError:
            continue
        if stat.S_ISDIR(mode):
            with contextlib.suppress(OSError):
                children = sorted(os.listdir(source), reverse=True)
                pending += ((os.path.join(source, child), os.path.join(name, child)) for child in children)
        elif not (target or (stat.S_ISREG(mode) and os.access(source, os.R_OK))):
            continue
        yield Item(name, mode, status.st_size if stat.S_ISREG(mode) else 0, status.st_mtime_ns, target, source)


def content(item: Item) -> Iterator[bytes]:
    """Yield a file's content, up to its listed size. Yield nothing if it is no longer a regular file."""
    try:
        fd = os.open(item.source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        return
    try:
        left = item.size if stat.S_ISREG(os.fstat(fd).st_mode) else 0
        while left and (data := os.read(fd, min(left, _PIECE))):
            left -= len(data)
            yield data
    finally:
        os.close(fd)
