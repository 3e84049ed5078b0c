"""What a jail uses, read from its own /proc, which lists just its processes, and from its cgroup if it has one."""

import asyncio
import contextlib
import os
import re
import signal
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from agentguard.backends.interface import Usage
from agentguard.backends.jail import syscalls
from agentguard.backends.jail.cgroups import Cgroup
from agentguard.backends.plan import Kind, Plan

_T = TypeVar("_T")
_PAGE, _TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
_FEW = 50  # processes, which take under a millisecond to read
_OWN_SHARE = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", re.MULTILINE)


class _Process(NamedTuple):
    pid: str
    name: str
    ticks: int  # its ended children's too
    threads: int
    resident: int


def _read(proc: int, path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=proc)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def _processes(proc: int) -> Iterator[_Process]:
    for pid in filter(str.isdigit, os.listdir(proc)):
        with contextlib.suppress(OSError, IndexError):
            start, _, rest = _read(proc, f"{pid}/stat").rpartition(b")")
            name, fields = start.partition(b"(")[2].decode(errors="replace"), rest.split()
            yield _Process(pid, name, sum(map(int, fields[11:15])), int(fields[17]), int(fields[21]) * _PAGE)


def _own_share(proc: int, process: _Process) -> int:
    """Without files' pages, and with only its part of what it shares. Slow for a large process."""
    try:
        return 1024 * sum(map(int, _OWN_SHARE.findall(_read(proc, f"{process.pid}/smaps_rollup"))))
    except OSError:
        return process.resident


def _open_files(proc: int, process: _Process) -> int:
    try:
        return os.stat(f"{process.pid}/fd", dir_fd=proc).st_size  # 0 before Linux 6.2
    except OSError:
        return 0


class JailMeter:
    def __init__(self, root: int, plan: Plan, cgroup: Cgroup | None) -> None:
        self._root: int | None = root
        self._plan = plan
        self._cgroup = cgroup
        self._last = Usage()
        hard = {"open_files", *(cgroup.holds if cgroup else ())}
        if os.getuid():
            hard.add("pids")
        if plan.limits.cpus and plan.limits.cpus % 1 == 0 and not plan.nests:
            hard.add("cpus")  # it is pinned to so many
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
            if entry.kind == Kind.MEMORY and self._root is not None:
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
        """The quick figure counts shared pages many times, so near the limit the true one is worth its cost."""
        files, limit = self._in_memory_files(), self._plan.limits.memory
        quick = sum(one.resident for one in found if one.pid != "1")
        if not limit or files + quick < limit * 0.8:
            return files + quick
        return files + await self._with_proc(lambda proc: sum(_own_share(proc, one) for one in found[1:]), 0)

    async def unlinked_bytes(self) -> int:
        def scan(proc: int) -> int:
            sizes, disk = {}, os.stat(self._plan.storage).st_dev
            for pid in filter(str.isdigit, os.listdir(proc)):
                with contextlib.suppress(OSError):
                    folder = os.open(f"{pid}/fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc)
                    try:
                        for name in os.listdir(folder):
                            status = os.stat(name, dir_fd=folder)
                            if stat.S_ISREG(status.st_mode) and not status.st_nlink and status.st_dev == disk:
                                sizes[status.st_ino] = status.st_blocks * 512
                    finally:
                        os.close(folder)
            return sum(sizes.values())

        return await self._with_proc(scan, 0)

    async def end_largest(self) -> str | None:
        def kill(proc: int) -> str | None:
            others = (one for one in _processes(proc) if one.pid != "1" and one.resident)
            if not (largest := max(others, key=lambda one: _own_share(proc, one), default=None)):
                return None
            with contextlib.suppress(OSError):
                handle = os.open(largest.pid, os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc)
                try:
                    syscalls.pidfd_send_signal(handle, signal.SIGKILL)
                finally:
                    os.close(handle)
            return largest.name

        return await self._with_proc(kill, None)
