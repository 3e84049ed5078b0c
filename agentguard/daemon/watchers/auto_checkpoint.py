"""Takes automatic checkpoints of running tasks.

Where files are watched, one is taken when changes have settled. Otherwise one is taken periodically while the task
shows activity: CPU time, traffic or output, all of which its runner sees without asking the sandbox.
"""

import asyncio
import contextlib
import logging
import sqlite3
import time
from typing import NamedTuple

from agentguard.daemon.operations.checkpoints import Checkpoints
from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.task_manager import TaskManager
from agentguard.daemon.watchers.file_changes import FileChangeWatcher
from agentguard.errors import AgentGuardError
from agentguard.protocol.events import DaemonEvent, TaskChanged, TaskRemoved
from agentguard.util import timeouts

_FIRST_SECONDS = 0.5  # a shorter task pays nothing
_QUIET_SECONDS = 1.5
_LONGEST_SECONDS = 30  # of changes that never settle
_TICK_SECONDS, _SLOWEST_SECONDS = 5, 30
_BUSY_SECONDS = 0.25  # of the processor in one tick; an idle gVisor or QEMU was measured at 0.09 to 0.14
_REST = 10  # the pause after a checkpoint, as a multiple of the time that it took
_PATIENCE_SECONDS = timeouts.scaled(120)  # other requests wait meanwhile

_log = logging.getLogger(__name__)


class CheckpointSchedule:
    """Decides when to try a checkpoint in the absence of file events, backing off while nothing changes."""

    def __init__(self, now: float) -> None:
        self._active = self._looked = now
        self._gap = _TICK_SECONDS

    def note_activity(self, now: float) -> None:
        """Note that the task showed activity."""
        self._active = now

    def rest(self, now: float, *, watched: bool) -> float:
        """Return the seconds until the next poll for activity. Long-idle tasks are aligned, to wake the daemon once."""
        if now - self._active <= _SLOWEST_SECONDS:
            return _TICK_SECONDS
        gap = _SLOWEST_SECONDS if watched else _TICK_SECONDS
        return 1 + (-now - 1) % gap

    def is_due(self, now: float, *, watched: bool) -> bool:
        """Tell whether to try a checkpoint now."""
        if self._active > self._looked:
            return now - self._looked >= self._gap
        # A small write can show no activity, so an idle task is checked each time its idle time has doubled.
        return not watched and now - self._looked >= max(_TICK_SECONDS, self._looked - self._active)

    def looked(self, now: float, *, found: bool) -> None:
        """Note an attempt at a checkpoint, and whether it found changes."""
        self._looked, self._gap = now, _TICK_SECONDS if found else min(2 * self._gap, _SLOWEST_SECONDS)
        self._active = now if found else self._active


class AutoCheckpointer:
    """Runs a checkpoint loop for each running task whose policy asks for one."""

    def __init__(self, manager: TaskManager, files: FileChangeWatcher, checkpoints: Checkpoints) -> None:
        self._manager, self._files, self._checkpoints = manager, files, checkpoints
        self._jobs: dict[str, asyncio.Task[None]] = {}
        manager.events.listen(self._on_event)

    def _on_event(self, event: DaemonEvent) -> None:
        if not isinstance(event, TaskChanged | TaskRemoved):
            return
        name = event.name
        if isinstance(event, TaskRemoved) or event.state != State.RUNNING:
            if job := self._jobs.pop(name, None):
                job.cancel()
        elif name not in self._jobs and (runner := self._manager.runner(name)):
            self._jobs[name] = asyncio.create_task(self._follow(runner))

    async def _follow(self, runner: Runner) -> None:
        if not (runner.task.keeps_work and runner.frozen.policy.checkpoints.auto):
            return
        await asyncio.sleep(_FIRST_SECONDS)
        name, files_changed = runner.task.name, asyncio.Event()
        with self._files.subscribed(lambda _, changes: files_changed.set(), name):
            if self._files.count(name):
                files_changed.set()
            pace, before = CheckpointSchedule(time.monotonic() - _FIRST_SECONDS), await _signs(runner)
            pace.note_activity(time.monotonic())
            while True:
                watched = not self._files.note(runner.task)
                if hinted := await _is_set(files_changed, pace.rest(time.monotonic(), watched=watched)):
                    await _settled(files_changed)
                signs, began = await _signs(runner), time.monotonic()
                if hinted or signs.cpu_seconds - before.cpu_seconds >= _BUSY_SECONDS or signs[1:] != before[1:]:
                    pace.note_activity(began)
                before = signs
                if hinted or pace.is_due(began, watched=watched):
                    pace.looked(began, found=await self._take(runner))
                    before = signs._replace(cpu_seconds=(await _signs(runner, fresh=True)).cpu_seconds)
                    await asyncio.sleep(_REST * (time.monotonic() - began))

    async def _take(self, runner: Runner) -> bool:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await self._checkpoints.take_automatically(runner)
        except (AgentGuardError, OSError, sqlite3.OperationalError) as error:
            _log.warning("no checkpoint of %s: %r", runner.task.name, error)
            return False


async def _is_set(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def _settled(files_changed: asyncio.Event) -> None:
    deadline = time.monotonic() + _LONGEST_SECONDS
    while files_changed.is_set() and time.monotonic() < deadline:
        files_changed.clear()
        await _is_set(files_changed, _QUIET_SECONDS)


class _Signs(NamedTuple):
    cpu_seconds: float
    traffic: int
    output: int


async def _signs(runner: Runner, *, fresh: bool = False) -> _Signs:
    """Return the task's activity counters. `fresh` samples anew, so that a checkpoint's cost is not taken for work."""
    sample = await runner.sample(fresh=fresh)
    return _Signs(sample.cpu_seconds, sample.sent + sample.received, sample.output)
