"""Reads a file system's type, and how much room it has left."""

import ctypes
import os

_LOW_INODES = 50_000  # or a twentieth of all, if that is less; more than a task makes between two samples


def type_of(path: str) -> int | None:
    """Return the `f_type` of statfs(2), or None if that fails."""
    fields = (ctypes.c_ulong * 32)()  # struct statfs, whose first field is the type
    return None if ctypes.CDLL(None).statfs(os.fsencode(path), fields) else int(fields[0])


def free_bytes(path: str) -> int:
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


def free_inodes(path: str) -> int:
    return os.statvfs(path).f_favail


def inodes_are_low(path: str) -> bool:
    """Tell whether few inodes are left. A file system that makes them as needed, such as Btrfs, reports none."""
    status = os.statvfs(path)
    return bool(status.f_files) and status.f_favail <= min(_LOW_INODES, status.f_files // 20)
