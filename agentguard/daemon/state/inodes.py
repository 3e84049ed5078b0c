"""Keeps a task from using up the file system's inodes, which empty files do without taking any space."""

import contextlib
import os
import shutil
import subprocess

from agentguard.daemon.state.trash import SYSTEM_TOOLS

_LOW = 50_000  # or a twentieth of all, if that is less; more than a task makes between two samples
_FEW = 1_000_000  # with fewer in all, a task can take every one between two samples
_RESERVED = 500  # an export needs about a hundred


def free_inodes(path: str) -> int:
    return os.statvfs(path).f_favail


def are_low(path: str) -> bool:
    """Tell whether few inodes are left. A file system that makes them as needed, such as Btrfs, reports none."""
    status = os.statvfs(path)
    return bool(status.f_files) and status.f_favail <= min(_LOW, status.f_files // 20)


def count_inodes(path: str) -> int:
    said = subprocess.run(["du", "-sx", "--inodes", "--", path], env=SYSTEM_TOOLS, capture_output=True).stdout
    return int(said.split()[0]) if said else 0


def reserve(data_dir: str) -> None:
    """Set inodes aside for an export, as empty files, if the file system has few."""
    status, directory = os.statvfs(data_dir), os.path.join(data_dir, "reserve")
    if 0 < status.f_files < _FEW and not os.path.isdir(directory) and not are_low(data_dir):
        with contextlib.suppress(OSError):
            os.mkdir(directory)
            for number in range(min(_RESERVED, status.f_favail // 8)):
                os.mknod(os.path.join(directory, str(number)))


def release_if_low(data_dir: str) -> None:
    if are_low(data_dir):
        shutil.rmtree(os.path.join(data_dir, "reserve"), ignore_errors=True)
