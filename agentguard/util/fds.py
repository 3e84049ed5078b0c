"""Wraps memfd_create and close_range, which conda's and uv's Pythons lack, since they target an old C library."""

import ctypes
import os
from typing import BinaryIO

_libc = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1
_CLOSE_RANGE = 436  # on every architecture that we support


def _checked(result: int, call: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), call)
    return result


def memory_file(content: bytes = b"") -> BinaryIO:
    """Return an in-memory file (memfd) with this content, open for reading and writing, at its start."""
    file = os.fdopen(_checked(_libc.memfd_create(b"agentguard", _CLOSE_ON_EXEC), "memfd_create"), "w+b")
    file.write(content)
    file.seek(0)
    return file


def close_all_but(*kept: int) -> None:
    """Close every descriptor but those `kept` and the standard three.

    Without close_range, os.closerange tries two billion descriptors in turn.
    """
    first = 3
    for fd in (*sorted(kept), 2**31):
        if first < fd:
            _checked(_libc.syscall(*map(ctypes.c_long, (_CLOSE_RANGE, first, fd - 1, 0))), "close_range")
        first = max(first, fd + 1)
