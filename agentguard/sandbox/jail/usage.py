"""Measures a jail's usage from its own /proc, which lists only its processes, and from its cgroup if it has one."""

import asyncio
import contextlib
import os
import re
import signal
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from agentguard.sandbox import syscalls
from agentguard.sandbox.base import Usage
from agentguard.sandbox.jail.cgroups import Cgroup
from agentguard.sandbox.spec import MountKind, SandboxSpec

_T = TypeVar("_T")
_PAGE, _TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
_FEW = 50  # processes, which take under a millisecond to read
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
    except OSError:
        return 0, 0  # it has ended
    return found.get(b"Pss_Anon", 0) + found.get(b"SwapPss", 0), found.get(b"Pss_Shmem", 0)


def _open_files(proc: int, process: _Process) -> int:
    try:
        return os.stat(f"{process.living}/fd", dir_fd=proc).st_size  # 0 before Linux 6.2
    except OSError:
        return 0


def _unlinked(proc: int, disk: int) -> int | None:
    sizes, mapped = {}, set()
    device = b"%02x:%02x" % (os.major(disk), os.minor(disk))
    for process in _processes(proc):
        if process.pid == "1":
            continue
        try:
            with open(os.open(f"{process.living}/maps", os.O_RDONLY, dir_fd=proc), "rb") as maps:
                rows = (line.split() for line in maps if line.endswith(b" (deleted)\n"))
                mapped |= {int(row[4]) for row in rows if row[3] == device}
            for name in _list(proc, f"{process.living}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(f"{process.living}/fd/{name}", dir_fd=proc)
                    if stat.S_ISREG(status.st_mode) and not status.st_nlink and status.st_dev == disk:
                        sizes[status.st_ino] = status.st_blocks * 512
        except OSError:
            continue
    return sum(sizes.values()) if mapped <= sizes.keys() else None


class JailMeter:
    """The Meter of a jail."""

    def __init__(self, root: int, plan: SandboxSpec, cgroup: Cgroup | None) -> None:
        self._root: int | None = root
        self._plan = plan
        self._cgroup = cgroup
        self._last = Usage()
        self._seen: set[str] = set()
        hard = {"open_files", *(cgroup.holds if cgroup else ())}
        if os.getuid():
            hard.add("pids")
        if plan.limits.cpus and plan.limits.cpus % 1 == 0 and not plan.skip_landlock_and_seccomp:
            hard.add("cpus")  # it is pinned to that many processors
        self.hard = frozenset(hard)

    def close(self) -> None:
        self._root = None

    async def _with_proc(self, read: Callable[[int], _T], ended: _T, *, quick: bool = False) -> _T:
        if self._root is None:
            return ended
        proc = os.open("proc", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._root)

        def run() -> _T:
            try:
                return read(proc)
            finally:
                os.close(proc)

        return run() if quick else await asyncio.shield(asyncio.to_thread(run))

    def _in_memory_files(self) -> int:
        used = 0
        for entry in self._plan.entries:
            if entry.kind == MountKind.TMPFS and self._root is not None:
                with contextlib.suppress(OSError):
                    folder = syscalls.openat2_in_root(self._root, entry.path, os.O_PATH)
                    status = os.statvfs(folder)
                    os.close(folder)
                    used += (status.f_blocks - status.f_bfree) * status.f_frsize
        return used

    async def usage(self) -> Usage:
        def scan(proc: int) -> tuple[list[_Process], int]:
            found = list(_processes(proc))
            return found, max((_open_files(proc, one) for one in found), default=0)

        nothing: list[_Process] = []
        found, open_files = await self._with_proc(scan, (nothing, 0), quick=self._last.processes < _FEW)
        if not found:
            return self._last
        seconds = sum(one.ticks for one in found) / _TICKS
        threads = sum(one.threads for one in found if one.pid != "1")
        usage = Usage(max(seconds, self._last.cpu_seconds), 0, threads, open_files)
        if self._cgroup and (kinds := self._cgroup.counts("memory.stat")):
            usage = usage._replace(
                cpu_seconds=self._cgroup.counts("cpu.stat").get("usage_usec", 0) / 1e6,
                memory=kinds["anon"] + kinds["shmem"] + kinds.get("kernel", 0) - kinds.get("slab_reclaimable", 0),
                killed_for_memory=self._cgroup.counts("memory.events").get("oom_kill", 0),
                forks_refused=self._cgroup.counts("pids.events").get("max", 0),
            )
        else:
            usage = usage._replace(memory=await self._memory(found))
        self._last = usage
        return usage

    async def _memory(self, found: list[_Process]) -> int:
        """Return the memory in use: the sum of RSS, which overcounts shared pages, or near the limit the slower PSS."""
        files, limit = self._in_memory_files(), self._plan.limits.memory
        # Between fork and exec, a child briefly shares all of its parent's memory.
        counted = [one for one in found if one.pid != "1" and (one.pid in self._seen or not one.only_forked)]
        self._seen = {one.pid for one in found}
        quick = files + sum(one.resident for one in counted)
        if not limit or quick < limit * 0.8:
            return quick

        def exact(proc: int) -> int:
            shares = [_own_share(proc, one) for one in counted]
            return sum(private for private, _ in shares) + max(files, sum(shared for _, shared in shares))

        return await self._with_proc(exact, 0)

    async def unlinked_bytes(self) -> int | None:
        return await self._with_proc(lambda proc: _unlinked(proc, os.stat(self._plan.storage).st_dev), 0)

    async def end_largest(self) -> str | None:
        def kill(proc: int) -> str | None:
            others = (one for one in _processes(proc) if one.pid != "1" and one.resident)
            if not (largest := max(others, key=lambda one: sum(_own_share(proc, one)), default=None)):
                return None
            with contextlib.suppress(OSError):
                handle = os.open(largest.pid, os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc)
                try:
                    syscalls.pidfd_send_signal(handle, signal.SIGKILL)
                finally:
                    os.close(handle)
            return largest.name

        return await self._with_proc(kill, None)
