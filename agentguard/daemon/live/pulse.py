"""One look at the whole machine in place of one at each idle task. To take anything, a task must use a
processor or the disk, and that shows here."""

import asyncio
import os
import time

from agentguard.daemon.state.disk import free_bytes

_TICK_SECONDS = 1
_QUIET_TICKS = 20  # after which every task is sampled all the same
_BUSY_SECONDS = 0.1
_TAKEN_BYTES = 1024 * 1024
_TICKS = os.sysconf("SC_CLK_TCK")


def _others_cpu_seconds() -> float:
    with open("/proc/stat", "rb", buffering=0) as file:
        user, nice, system = map(int, file.read(200).split()[1:4])
    return (user + nice + system) / _TICKS - time.process_time()


class Pulse:
    def __init__(self, data_dir: str) -> None:
        self._data_dir = data_dir
        self._waiting: asyncio.Task[None] | None = None

    async def stirred(self) -> None:
        if not self._waiting or self._waiting.done():
            self._waiting = asyncio.create_task(self._wait())
        await asyncio.shield(self._waiting)

    async def _wait(self) -> None:
        cpu, free = _others_cpu_seconds(), free_bytes(self._data_dir)
        for _ in range(_QUIET_TICKS):
            await asyncio.sleep(_TICK_SECONDS)
            before, cpu = cpu, _others_cpu_seconds()
            if cpu - before >= _BUSY_SECONDS or free - free_bytes(self._data_dir) >= _TAKEN_BYTES:
                return
