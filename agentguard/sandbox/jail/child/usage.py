"""Measures a jail's usage from its own /proc, which lists only its processes, and from its cgroup if it has one."""

import contextlib
import os
import re
import signal
import stat
from collections.abc import Iterator
from typing import NamedTuple

from agentguard.sandbox import syscalls
from agentguard.sandbox.spec import Usage

_OVERLAYFS_SUPER_MAGIC = 0x794C7630
_PAGE, _TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
_SHARES = re.compile(rb"^(Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", re.MULTILINE)
_ONLY_FORKED = 0x40  # PF_FORKNOEXEC


class _Process(NamedTuple):
    pid: str
    living: str  # the directory of a thread that has not ended
    name: str
    ticks: int  # includes its reaped children's
    threads: int
    resident: int
    only_forked: bool


def _read(proc: int, path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=proc)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def _list(proc: int, path: str) -> list[str]:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc)
    try:
        return os.listdir(folder)
    finally:
        os.close(folder)


def _stat(proc: int, place: str) -> tuple[str, list[bytes]]:
    start, _, rest = _read(proc, f"{place}/stat").rpartition(b")")
    return start.partition(b"(")[2].decode(errors="replace"), rest.split()


def _processes(proc: int) -> Iterator[_Process]:
    for pid in filter(str.isdigit, os.listdir(proc)):
        with contextlib.suppress(OSError, IndexError):
            name, fields = _stat(proc, living := pid)
            pages, threads = int(fields[21]), int(fields[17])
            if fields[0] == b"Z" and threads > 1:
                living = f"{pid}/task/{_list(proc, f'{pid}/task')[-1]}"
                pages = int(_stat(proc, living)[1][21])
            ticks = sum(map(int, fields[11:15]))
            yield _Process(pid, living, name, ticks, threads, pages * _PAGE, bool(int(fields[6]) & _ONLY_FORKED))


def _own_share(proc: int, process: _Process) -> tuple[int, int]:
    """Return a process's proportional share of anonymous and of shared memory. This is slow for a large process."""
    try:
        found = {name: int(kib) * 1024 for name, kib in _SHARES.findall(_read(proc, f"{process.living}/smaps_rollup"))}
    except PermissionError:
        return process.resident, 0
    except FileNotFoundError:
        is_there = os.access(f"{process.living}/stat", os.F_OK, dir_fd=proc)  # gVisor has no such file
        return process.resident * is_there, 0
    except OSError:
        return 0, 0  # it has ended
    return found.get(b"Pss_Anon", 0) + found.get(b"SwapPss", 0), found.get(b"Pss_Shmem", 0)


def _open_files(proc: int, process: _Process) -> int:
    try:
        path = f"{process.living}/fd"
        return os.stat(path, dir_fd=proc).st_size or len(_list(proc, path))  # the size is 0 before Linux 6.2
    except OSError:
        return 0


def _is_on_overlay(proc: int, path: str) -> bool:
    """Tell whether a file is in a cache or an environment, whose changes are on the task's disk."""
    fd = os.open(path, os.O_PATH, dir_fd=proc)
    try:
        return syscalls.file_system_type(fd) == _OVERLAYFS_SUPER_MAGIC
    finally:
        os.close(fd)


def _other_devices(proc: int) -> set[bytes]:
    """Return the devices of writable mounts that a process's maps name otherwise than stat(2) names the task's disk."""
    with open(os.open("1/mountinfo", os.O_RDONLY, dir_fd=proc), "rb") as mounts:
        rows = [line.split() for line in mounts if b" - overlay " in line or b" - btrfs " in line]
    return {b"%02x:%02x" % tuple(map(int, row[2].split(b":"))) for row in rows if row[5].startswith(b"rw")}


def _unlinked(proc: int, disk: int) -> int | None:
    sizes, mapped = {}, set()
    devices = {b"%02x:%02x" % (os.major(disk), os.minor(disk))}
    with contextlib.suppress(OSError):  # the jail has ended
        devices |= _other_devices(proc)
    for process in _processes(proc):
        if process.pid == "1":
            continue
        try:
            with open(os.open(f"{process.living}/maps", os.O_RDONLY, dir_fd=proc), "rb") as maps:
                rows = (line.split() for line in maps if line.endswith(b" (deleted)\n"))
                mapped |= {int(row[4]) for row in rows if row[3] in devices}
            for name in _list(proc, f"{process.living}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path := f"{process.living}/fd/{name}", dir_fd=proc)
                    is_deleted = stat.S_ISREG(status.st_mode) and not status.st_nlink
                    if is_deleted and (status.st_dev == disk or _is_on_overlay(proc, path)):
                        sizes[status.st_ino] = status.st_blocks * 512
        except OSError:
            continue
    return sum(sizes.values()) if mapped <= sizes.keys() else None


class UsageReader:
    """Measures the jail whose root is `root`. It runs in the jail's monitor."""

    def __init__(self, root: int, tmpfs: list[str], memory_limit: int | None, cgroup: int | None) -> None:
        """`tmpfs` has the jail's in-memory mounts, and `cgroup` is a descriptor of its cgroup's directory."""
        self._root, self._tmpfs, self._limit, self._cgroup = root, tmpfs, memory_limit, cgroup
        self._proc = os.open("proc", os.O_RDONLY | os.O_DIRECTORY, dir_fd=root)
        self._last = Usage()
        self._seen: set[str] = set()

    def _in_memory_files(self) -> int:
        used = 0
        for path in self._tmpfs:
            with contextlib.suppress(OSError):
                folder = syscalls.openat2_in_root(self._root, path, os.O_PATH)
                status = os.statvfs(folder)
                os.close(folder)
                used += (status.f_blocks - status.f_bfree) * status.f_frsize
        return used

    def _counts(self, name: str) -> dict[str, int]:
        """Return the counters in the cgroup's file `name`, or none if there is no such file."""
        if self._cgroup is None:
            return {}
        try:
            with open(os.open(name, os.O_RDONLY, dir_fd=self._cgroup), "rb") as file:
                return {key.decode(): int(value) for key, value in map(bytes.split, file)}
        except OSError:
            return {}

    def usage(self) -> Usage:
        """Take a sample. After the jail has ended, return the last one."""
        if not (found := list(_processes(self._proc))):
            return self._last
        seconds = sum(one.ticks for one in found) / _TICKS
        threads = sum(one.threads for one in found if one.pid != "1")
        open_files = max(_open_files(self._proc, one) for one in found)
        usage = Usage(max(seconds, self._last.cpu_seconds), 0, threads, open_files)
        if kinds := self._counts("memory.stat"):
            usage = usage._replace(
                cpu_seconds=self._counts("cpu.stat").get("usage_usec", 0) / 1e6,
                memory=kinds["anon"] + kinds["shmem"] + kinds.get("kernel", 0) - kinds.get("slab_reclaimable", 0),
                killed_for_memory=self._counts("memory.events").get("oom_kill", 0),
                forks_refused=self._counts("pids.events").get("max", 0),
            )
        else:
            usage = usage._replace(memory=self._memory(found))
        self._last = usage
        return usage

    def _memory(self, found: list[_Process]) -> int:
        """Return the memory in use: the sum of RSS, which overcounts shared pages, or near the limit the slower PSS."""
        files = self._in_memory_files()
        # Between fork and exec, a child briefly shares all of its parent's memory.
        counted = [one for one in found if one.pid != "1" and (one.pid in self._seen or not one.only_forked)]
        self._seen = {one.pid for one in found}
        quick = files + sum(one.resident for one in counted)
        if not self._limit or quick < self._limit * 0.8:
            return quick
        shares = [_own_share(self._proc, one) for one in counted]
        return sum(private for private, _ in shares) + max(files, sum(shared for _, shared in shares))

    def unlinked_bytes(self, device: int) -> int | None:
        """Return the space on `device` in files that are deleted but still open, or None if some cannot be measured."""
        return _unlinked(self._proc, device)

    def end_largest(self) -> str | None:
        """Kill the process that uses the most memory, and return its name."""
        others = (one for one in _processes(self._proc) if one.pid != "1" and one.resident)
        if not (largest := max(others, key=lambda one: sum(_own_share(self._proc, one)), default=None)):
            return None
        with contextlib.suppress(OSError):
            handle = os.open(largest.pid, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc)
            try:
                syscalls.pidfd_send_signal(handle, signal.SIGKILL)
            finally:
                os.close(handle)
        return largest.name
