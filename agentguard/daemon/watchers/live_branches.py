"""Keeps each running task and its branch in step: its commits go out through the gate, and the user's go in."""

import asyncio
import contextlib
import functools
import logging
import os
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator

from agentguard.daemon.operations import live_branch, sync
from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.task_manager import TaskManager
from agentguard.daemon.watchers import ref_stamps
from agentguard.errors import AgentGuardError
from agentguard.protocol.events import DaemonEvent, TaskChanged
from agentguard.sandbox.capabilities import CAPABILITIES

_FAILED = object()
_FIRST_SECONDS = 0.5  # a shorter task pays nothing
_TICK_SECONDS = 2
_REST = 5  # the pause after an update, as a multiple of the time that it took
_RETRY_SECONDS = 30

_log = logging.getLogger(__name__)


class LiveBranchWatcher:
    """Runs a loop for each running task. A tick in which nothing has moved costs a few `lstat` calls."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._jobs: dict[Runner, asyncio.Task[None]] = {}
        self._is_watching = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Follow tasks for the duration of the block. An update that has begun is finished, under its task's lock."""
        self._is_watching = True
        with self._manager.events.listening(self._on_event):
            yield
        self._is_watching = False

    def _on_event(self, event: DaemonEvent) -> None:
        runner = self._manager.runner(event.name) if isinstance(event, TaskChanged) else None
        if runner and runner.task.state == State.RUNNING and runner.task.keeps_work and runner not in self._jobs:
            self._jobs[runner] = job = asyncio.create_task(self._follow(runner))
            job.add_done_callback(lambda _: self._jobs.pop(runner))

    async def _is_running_after(self, runner: Runner, seconds: float) -> bool:
        # Ticks are aligned, so that all tasks wake the daemon once.
        await asyncio.sleep(seconds + -(time.monotonic() + seconds) % _TICK_SECONDS)
        is_current = self._manager.runner(runner.task.name) is runner
        return self._is_watching and is_current and not runner.ending

    async def _follow(self, runner: Runner) -> None:
        manager, task = self._manager, runner.task
        if not await self._is_running_after(runner, _FIRST_SECONDS):
            return
        if not (frozen := runner.frozen).policy.filesystem.live_branch:
            return
        worktree, on_host = os.path.join(task.storage, "worktree"), CAPABILITIES[task.backend].worktree_on_host
        exported: object = () if on_host else 0
        given: object = None
        awaits_turn_end = False
        while True:
            # Where the worktree is not on the host, a new checkpoint is the sign.
            own = ref_stamps.of_worktree(worktree) if on_host else task.checkpoint
            began, pause = time.monotonic(), 0.0
            if own != exported:
                if await self._attempt(runner, lambda: live_branch.update(manager, task, frozen)) is _FAILED:
                    pause = _RETRY_SECONDS
                else:
                    exported = own
            users = ref_stamps.of_refs(frozen.common_dir, [f"refs/heads/{task.branch_name}"]) if task.branch else None
            is_busy = task.activity in ("working", "asking")
            if users != given or (awaits_turn_end and not is_busy):
                give = functools.partial(sync.give_user_commits, manager, task, frozen, check_out=not is_busy)
                if (found := await self._attempt(runner, give)) is _FAILED:
                    pause = _RETRY_SECONDS
                else:
                    given, awaits_turn_end = users, bool(found) and is_busy
            if not await self._is_running_after(runner, pause + _REST * (time.monotonic() - began)):
                return

    async def _attempt(self, runner: Runner, step: Callable[[], Awaitable[object]]) -> object:
        """Take a step under the task's lock, unless its run is over. Return its result, or `_FAILED`."""
        try:
            async with self._manager.exclusive(runner.task.name) as task:
                return await step() if task is runner.task and not runner.ending else None
        except (AgentGuardError, OSError, sqlite3.OperationalError) as error:
            _log.warning("%s and its branch are out of step: %r", runner.task.name, error)
            return _FAILED
