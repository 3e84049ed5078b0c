"""Keeps `merged` and `conflicts` in the tasks' records up to date. They are computed only when a ref has moved."""

import asyncio
import contextlib
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from agentguard.daemon.export import publish_branch
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.task_manager import TaskManager
from agentguard.daemon.watchers import ref_stamps
from agentguard.errors import AgentGuardError
from agentguard.gate.forecast import Forecaster, Outlook, TaskBranch
from agentguard.git.command import Git, run_cancellable
from agentguard.git.repository import BRANCH_PREFIX
from agentguard.protocol.events import DaemonEvent, TaskChanged, TaskRemoved
from agentguard.util import timeouts

_TICK_SECONDS = 2
_REST = 30  # the pause after a forecast that nobody waits for, as a multiple of the time that it took
_PATIENCE_SECONDS = timeouts.scaled(60)
_WAIT_SECONDS, _BRIEF_WAIT_SECONDS = 3, 0.02

_log = logging.getLogger(__name__)


@dataclass
class _Repository:
    common_dir: str
    user: Git
    tasks: dict[str, TaskBranch] = field(default_factory=dict)
    forecaster: Forecaster = field(default_factory=Forecaster)
    outlooks: dict[str, Outlook] = field(default_factory=dict)
    seen: object = None

    def state(self) -> object:
        """Return a value that changes when the forecast may."""
        targets = sorted({task.target for task in self.tasks.values() if task.target})
        remotes = {"/".join(ref.split("/")[:3]) for task in self.tasks.values() for ref in task.pushed}
        refs = ("refs/heads", f"refs/heads/{BRANCH_PREFIX}", "refs/remotes/origin", *sorted(remotes), *targets)
        return ref_stamps.of_refs(self.common_dir, refs), dict(self.tasks)


class ConflictForecast:
    """Follows the repositories of all tasks that have a branch."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._scratch = os.path.join(manager.data_dir, "forecast")
        self._repositories: dict[str, _Repository] = {}
        self._changed: set[str] = set()  # the tasks whose records are to be read again
        self._has_seen_all = False
        self._pass: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Keep the forecast up to date for the duration of the block."""
        ticking = asyncio.create_task(self._tick())
        with self._manager.events.listening(self._on_event):
            yield
        for job in filter(None, (ticking, self._pass)):
            job.cancel()

    def _on_event(self, event: DaemonEvent) -> None:
        if isinstance(event, TaskRemoved) or (isinstance(event, TaskChanged) and event.task["tip"]):
            self._changed.add(event.name)

    async def refresh(self, *, briefly: bool = False) -> None:
        """Wait a while for the records to be up to date. With `briefly`, hardly at all as long as tasks are running."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BRIEF_WAIT_SECONDS if briefly and self._manager.active() else _WAIT_SECONDS):
                if self._pass and not self._pass.done():  # it may have begun before the last change
                    await asyncio.wait([self._pass])
                await asyncio.wait([self._start_pass()])

    def _start_pass(self) -> "asyncio.Task[None]":
        if not self._pass or self._pass.done():
            self._pass = asyncio.create_task(self._update())
        return self._pass

    async def _tick(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS + min(_REST * took, _PATIENCE_SECONDS))
            began = time.monotonic()
            await asyncio.wait([self._start_pass()])
            took = time.monotonic() - began

    async def _update(self) -> None:
        names = self._read_changed_records()
        for repository in list(self._repositories.values()):
            if (state := repository.state()) != repository.seen:
                repository.seen, earlier = state, repository.outlooks
                await self._forecast(repository)
                names |= {name for name, outlook in repository.outlooks.items() if outlook != earlier.get(name)}
            for name in names & repository.outlooks.keys() & repository.tasks.keys():
                self._store(name, repository.tasks[name], repository.outlooks[name])

    def _read_changed_records(self) -> set[str]:
        manager, names, self._changed = self._manager, self._changed, set()
        if self._has_seen_all:
            tasks = [manager.task(name) for name in names if manager.database.find(name)]
        else:
            tasks, self._has_seen_all = manager.tasks(), True
        homes = {}
        for task in (task for task in tasks if task.tip):
            frozen = manager.database.frozen(task)
            with contextlib.suppress(AgentGuardError):  # the repository is gone
                user = publish_branch.user_repo_git(task, frozen)
                repository = self._repositories.setdefault(frozen.common_dir, _Repository(frozen.common_dir, user))
                repository.user, homes[task.name] = user, repository
                repository.tasks[task.name] = _branch_of(task, frozen.base_ref)
        for repository in list(self._repositories.values()):
            for name in names & repository.tasks.keys():
                if homes.get(name) is not repository:
                    del repository.tasks[name]
            if not repository.tasks:
                del self._repositories[repository.common_dir]
        return set(homes)

    async def _forecast(self, repository: _Repository) -> None:
        def forecast() -> dict[str, Outlook]:
            shutil.rmtree(self._scratch, ignore_errors=True)  # what a killed daemon has left
            os.mkdir(self._scratch)
            return repository.forecaster.forecast(repository.user, repository.tasks, self._scratch)

        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                repository.outlooks = await run_cancellable(forecast)
        except (AgentGuardError, OSError) as error:
            _log.warning("no forecast for %s: %r", repository.common_dir, error)
            repository.outlooks = {}

    def _store(self, name: str, branch: TaskBranch, outlook: Outlook) -> None:
        """Save an outlook. If a request then saves an older copy of the record, its event leads here again."""
        manager = self._manager
        with contextlib.suppress(AgentGuardError, sqlite3.OperationalError):
            task = manager.task(name)
            is_steady = task.state == State.RUNNING or (task.state != State.EXPORTING and not manager.runner(name))
            new = outlook.merged and task.is_all_on_branch, outlook.conflicts
            if is_steady and task.tip == branch.tip and (task.merged, task.conflicts) != new:
                task.merged, task.conflicts = new
                manager.database.save(task)


def _branch_of(task: Task, base_ref: str | None) -> TaskBranch:
    gate_state, snapshot = task.gate_state, task.base if task.from_edits else None
    ref = f"refs/heads/{task.branch_name}"
    return TaskBranch(ref, str(task.tip), base_ref, snapshot, gate_state.squashed, tuple(gate_state.pushed))
