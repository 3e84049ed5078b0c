"""Enforces the limits that the kernel does not, and warns of each limit that a live task nears or hits."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from agentguard.policy import values
from agentguard.protocol import runner as messages
from agentguard.runner.disk_usage import DiskUsage
from agentguard.runner.reporter import Reporter
from agentguard.sandbox.base import Meter
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.spec import ResourceLimits, Usage

NEAR = 0.9

_SAMPLE_SECONDS, _IDLE_SAMPLE_SECONDS = 0.2, 1
_IDLE_SAMPLES = 10  # after this many unchanged samples, a task counts as idle
_WARNING_SECONDS = 300  # before the time limit, or a tenth of it if that is less
_THROTTLED_SECONDS = 2
_ROOM_TO_TIDY = 1024 * 1024
_log = logging.getLogger(__name__)


class LimitEnforcer:
    """Samples one task's resource use, raises alerts, and stops the task or kills a process when over a limit."""

    def __init__(
        self,
        config: messages.Configure,
        meter: Meter,
        reporter: Reporter,
        warn: Callable[[str, str], None],
        stop: Callable[[], None],
    ) -> None:
        """Set up the enforcer. `warn` takes an alert's subject and its detail."""
        self.usage = Usage()
        self._policy, self._storage, self._meter = config.policy.limits, config.storage, meter
        self._has_engine = CAPABILITIES[config.policy.backend].has_engine
        self._limits = ResourceLimits(**config.run["limits"])
        self._reporter, self._used = reporter, reporter.state.used
        self._warn, self._stop = warn, stop
        self._warned: set[str] = set()
        self._killing: asyncio.Task[None] | None = None
        self._active = True  # since the disk was last looked at
        self._unchanged = 0
        self._sampled = asyncio.Event()
        self._window = time.monotonic(), 0.0

    def _once(self, subject: str, detail: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._warn(subject, detail)

    async def run(self, reserve: Callable[[], Awaitable[int]]) -> None:
        """Watch processes, disk and time until cancelled. If one watcher fails, stop the task and say why."""
        try:
            async with asyncio.TaskGroup() as watches:
                disk = self._watch_volumes() if self._has_engine else self._watch_disk(reserve)
                for watch in (self._watch_processes(), disk, self._watch_clock()):
                    watches.create_task(watch)
        except ExceptionGroup as failures:
            self._stop()
            _log.exception("the limits cannot be enforced")
            cause = type(failures.exceptions[0]).__name__
            self._warn("unmeasured", f"it was stopped, since its usage cannot be measured ({cause}; see daemon.log)")

    async def _watch_clock(self) -> None:
        if limit := self._policy.timeout:
            left = min(values.seconds(limit) * (1 - NEAR), _WARNING_SECONDS)
            await asyncio.sleep(values.seconds(limit) - left)
            self._once("timeout near", f"{left:.3g} seconds are left of its {limit} (limits.timeout)")

    async def _watch_processes(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS if self._unchanged < _IDLE_SAMPLES else _IDLE_SAMPLE_SECONDS)
            before = self.usage
            await self.sample()
            self._unchanged = self._unchanged + 1 if self.usage[:3] == before[:3] else 0
            self._active |= not self._unchanged
            if not self._unchanged:
                self._reporter.progress(state=True)
            self._sampled.set()
            await self._enforce()

    async def sample(self, leftover_count: int = 0) -> None:
        """Read the task's usage, update its peaks, and warn of limits.

        `leftover_count` is how many processes the command has left behind, by the guest's count.
        """
        if self._killing:
            await asyncio.wait([self._killing])
        before, used, limits = self.usage, self._used, self._limits
        self.usage = usage = await self._meter.usage()
        used.cpu_seconds, used.memory = round(usage.cpu_seconds, 2), max(used.memory, usage.memory)
        used.pids = max(used.pids, usage.processes, leftover_count and leftover_count + 1)
        if usage.killed_for_memory > before.killed_for_memory:
            self._warn("memory", f"the kernel killed a process at the limit of {self._policy.memory} (limits.memory)")
        elif limits.memory and limits.memory * NEAR <= usage.memory <= limits.memory and "memory" not in self._warned:
            self._once("memory near", f"it has most of its {self._policy.memory} (limits.memory)")
        if limits.pids and (used.pids + usage.own_threads >= limits.pids or usage.forks_refused):
            self._once("pids", f"it reached its {limits.pids} processes and threads (limits.pids)")
        elif limits.pids and used.pids >= limits.pids * NEAR:
            self._once("pids near", f"it has most of its {limits.pids} processes and threads (limits.pids)")
        if limits.open_files and usage.open_files >= limits.open_files:
            self._once("open_files", f"a process reached its {limits.open_files} open files (limits.open_files)")
        since, cpu_before = self._window
        if limits.cpus and (elapsed := time.monotonic() - since) >= _THROTTLED_SECONDS:
            self._window = since + elapsed, usage.cpu_seconds
            if usage.cpu_seconds - cpu_before >= limits.cpus * elapsed * NEAR:
                self._once("cpus", f"it uses all of its {limits.cpus:g} processors (limits.cpus)")

    async def _enforce(self) -> None:
        limits, usage, hard = self._limits, self.usage, self._meter.hard
        if "pids" not in hard and limits.pids and usage.processes > limits.pids:
            self._stop()
        if "memory" not in hard and limits.memory and usage.memory > limits.memory:
            # If that kills the command, this job is cancelled, and the last sample waits for the alert.
            self._killing = asyncio.create_task(self._end_largest())
            await asyncio.shield(self._killing)

    async def _end_largest(self) -> None:
        if name := await self._meter.end_largest():
            self._warned.add("memory")
            self._warn("memory", f"{name} was killed: the task was over its {self._policy.memory} (limits.memory)")

    async def _watch_disk(self, reserve: Callable[[], Awaitable[int]]) -> None:
        used, limit = self._used, values.size(self._policy.disk)
        gauge = DiskUsage(self._storage, await reserve(), used.disk)
        if used.disk > limit:  # it was stopped for that, and may be resumed to tidy up
            used.disk = (await gauge.read(self._meter)).used
            limit = max(limit, used.disk + _ROOM_TO_TIDY)
        while True:
            await self._sampled.wait()
            self._sampled.clear()
            if not gauge.is_due(limit if "disk near" in self._warned else limit * NEAR, active=self._active):
                continue
            self._active = False
            used.disk, fills_the_disk = await gauge.read(self._meter)
            self._reporter.progress(state=True)
            if self._stops_for_disk(limit, fills_the_disk=fills_the_disk):
                return

    async def _watch_volumes(self) -> None:
        """Hold a task to its disk limit by its meter's figures, since its volumes are not on the host."""
        used, limit = self._used, values.size(self._policy.disk)
        is_resumed_to_tidy = used.disk > limit
        while True:
            await self._sampled.wait()
            self._sampled.clear()
            if self.usage.disk is None:
                continue
            if is_resumed_to_tidy:
                is_resumed_to_tidy, limit = False, max(limit, self.usage.disk + _ROOM_TO_TIDY)
            if used.disk != self.usage.disk:
                used.disk = self.usage.disk
                self._reporter.progress(state=True)
            if self._stops_for_disk(limit, fills_the_disk=self.usage.fills_the_disk):
                return

    def _stops_for_disk(self, limit: int, *, fills_the_disk: bool) -> bool:
        used, written = self._used, self._policy.disk
        if fills_the_disk or (used.disk > limit and "disk" not in self._meter.hard):
            why = f"it was over its {written} (limits.disk)" if used.disk > limit else "it was filling the disk"
            self._once("disk", f"it was stopped: {why}")
            self._stop()
            return True
        if used.disk >= limit * NEAR:
            self._once("disk near", f"it has most of its {written} (limits.disk)")
        return False
