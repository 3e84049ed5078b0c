"""Polls host-wide CPU, memory, thread and disk use, so that idle tasks need not be sampled one by one.

Whatever a task consumes also shows in the host's totals.
"""

import asyncio
import os
import re
import time
from typing import NamedTuple

from agentguard.daemon.state.disk import free_bytes

_TICK_SECONDS = 1
_QUIET_TICKS = 60  # after which every task is sampled all the same
_BUSY_TICKS = 3  # the same while processors are in use, as on a desktop they always are
_BUSY_SECONDS = 0.1
_TICKS = os.sysconf("SC_CLK_TCK")
_IN_USE = re.compile(rb"^(?:AnonPages|Shmem): +(\d+)", re.MULTILINE)


class _Taken(NamedTuple):
    disk: int
    memory: int
    threads: int


_MUCH = _Taken(disk=1 << 20, memory=32 << 20, threads=16)


def _start_of(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


def _others_cpu_seconds() -> float:
    return sum(map(int, _start_of("/proc/stat").split(None, 4)[1:4])) / _TICKS - time.process_time()


class HostActivity:
    """One poll of the host, which the samplers of all idle tasks wait on."""

    def __init__(self, data_dir: str) -> None:
        self._data_dir = data_dir
        self._waiting: asyncio.Task[None] | None = None

    async def wait_for_activity(self) -> None:
        """Wait until the host's resource use rises, or for about a minute."""
        if not self._waiting or self._waiting.done():
            self._waiting = asyncio.create_task(self._wait())
        await asyncio.shield(self._waiting)

    def _taken(self) -> _Taken:
        memory = sum(map(int, _IN_USE.findall(_start_of("/proc/meminfo")))) * 1024
        threads = int(_start_of("/proc/loadavg").split()[3].partition(b"/")[2])
        return _Taken(-free_bytes(self._data_dir), memory, threads)

    async def _wait(self) -> None:
        cpu, start, busy = _others_cpu_seconds(), self._taken(), False
        for tick in range(1, _QUIET_TICKS):
            await asyncio.sleep(_TICK_SECONDS)
            before, cpu = cpu, _others_cpu_seconds()
            busy |= cpu - before >= _BUSY_SECONDS
            if busy and tick >= _BUSY_TICKS:
                return
            if any(now - then >= much for now, then, much in zip(self._taken(), start, _MUCH, strict=True)):
                return
