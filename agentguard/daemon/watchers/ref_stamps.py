"""Tells from a few files' times, without running git, that refs may have moved."""

import contextlib
import os
from collections.abc import Iterable

Stamp = tuple[tuple[int, int, int] | None, ...]

_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def _stamp(path: str, directory: int | None = None) -> tuple[int, int, int] | None:
    try:
        status = os.lstat(path, dir_fd=directory)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def of_refs(common_dir: str, refs: Iterable[str]) -> Stamp:
    """Stamp some refs of the user's repository, or directories of refs, in either of git's formats."""
    return tuple(_stamp(os.path.join(common_dir, name)) for name in ("packed-refs", "reftable/tables.list", *refs))


def of_worktree(worktree: str) -> Stamp:
    """Stamp the reflog of a task's HEAD, following no link. The stamp is empty until HEAD has first moved."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        fd = None
        for name in (worktree, ".git", "logs"):
            stack.callback(os.close, fd := os.open(name, _DIRECTORY, dir_fd=fd))
        return (_stamp("HEAD", fd),)
    return ()
