"""Lists the command's processes, for the supervisor under gVisor."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple


class Process(NamedTuple):
    """One process's name and resource usage."""

    pid: int
    name: str
    threads: int
    pages: int
    open_files: int


def below(guest: int, proc: int) -> Iterator[Process]:
    """Yield each process but init, ourselves and the guest. `proc` is a descriptor of the supervisor's /proc."""
    for pid in map(int, filter(str.isdigit, os.listdir(proc))):
        if pid in (1, os.getpid(), guest):
            continue
        with contextlib.suppress(OSError, IndexError):
            with open(os.open(f"{pid}/stat", os.O_RDONLY, dir_fd=proc), "rb") as file:
                start, _, rest = file.read().rpartition(b")")
            name, fields = start.partition(b"(")[2].decode(errors="replace"), rest.split()
            yield Process(pid, name, int(fields[17]), int(fields[21]), _open_files(pid, proc))


def _open_files(pid: int, proc: int) -> int:
    try:
        folder = os.open(f"{pid}/fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc)
    except PermissionError:
        return 0
    try:
        return len(os.listdir(folder))
    finally:
        os.close(folder)
