"""Files that are never on a disk."""

import ctypes
import os
from typing import BinaryIO

# conda's and uv's builds of Python target an old C library, and so lack os.memfd_create.
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
_CLOSE_ON_EXEC = 1


def memory_file(content: bytes = b"") -> BinaryIO:
    """Open for reading and writing, at its start."""
    if (fd := _memfd_create(b"agentguard", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    file = os.fdopen(fd, "w+b")
    file.write(content)
    file.seek(0)
    return file
