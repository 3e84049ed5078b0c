"""Finds tasks, their runners and their results by name, and serializes the requests on each."""

import asyncio
import contextlib
import difflib
import weakref
from collections.abc import AsyncIterator
from typing import Any

from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.errors import AgentGuardError, NoSuchTaskError, TaskExistsError, WrongStateError
from agentguard.git.repository import BRANCH_PREFIX
from agentguard.protocol.channel import ChannelClosedError

_KEPT_RESULTS = 100


class TaskRegistry:
    """All tasks: those in the database, and the newer records in memory of those that are active."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._runners: dict[str, Runner] = {}
        # Tasks that are running or exporting: the record in memory, and an event that is set when that is over.
        self._busy: dict[str, tuple[Task, asyncio.Event]] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._results: dict[str, dict[str, Any]] = {}  # of the last runs, for clients that have lost their runners

    def tasks(self) -> list[Task]:
        return [self._live(task.name) or task for task in self.database.all()]

    def active(self) -> int:
        """Count the tasks that are starting, running or exporting."""
        return len(self._runners.keys() | self._busy.keys())

    def count_starting(self) -> int:
        return len(self._runners.keys() - self._busy.keys())

    def _live(self, name: str) -> Task | None:
        if name in self._busy:
            return self._busy[name][0]
        return self._runners[name].task if name in self._runners else None

    def task(self, name: str) -> Task:
        if task := self._live(name) or self.database.find(name):
            return task
        close = difflib.get_close_matches(name, [task.name for task in self.database.all()], n=1)
        fix = f"Did you mean {close[0]}?" if close else "See `agentguard ls`."
        raise NoSuchTaskError(f"there is no task named {name}.", fix)

    def runner(self, name: str) -> Runner | None:
        return self._runners.get(name)

    def running(self, name: str, fix: str = "To go on with it: agentguard resume {}") -> Runner:
        """Return a running task's runner, or raise AgentGuardError with the advice `fix`."""
        task, runner = self.task(name), self._runners.get(name)
        if not runner or task.state != State.RUNNING:
            raise WrongStateError(f"{name} is {task.state}, not running.", fix.format(name))
        return runner

    @contextlib.asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[Task]:
        """Lock a task against other requests, and yield it once it is neither starting nor exporting."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            while (runner := self._runners.get(name)) and name not in self._busy:
                await runner.changed.wait()
            if (task := self.task(name)).state == State.EXPORTING:
                await self.wait(task)
            yield task

    async def wait(self, task: Task) -> None:
        """Wait until a task that has started has ended and its export is over."""
        if self._live(task.name) is task and task.name in self._busy:
            await self._busy[task.name][1].wait()

    def check_name_is_free(self, task: Task, branches: frozenset[str]) -> None:
        name, own = task.name, task.branch_name
        if self.database.find(name):
            raise TaskExistsError(
                f"there is a task named {name} already.", f"Choose another name, or: agentguard rm {name}"
            )
        if (bare := BRANCH_PREFIX.rstrip("/")) in branches:
            raise AgentGuardError(
                f"the branch {bare} is in the way: git cannot have {own} beside it.",
                f"Rename it: git branch -m {bare} OTHER-NAME",
            )
        if any(f"{other}/".startswith(f"{own}/") for other in branches):
            raise AgentGuardError(f"the branch {own} exists already.", "Choose another name, or delete that branch.")

    def _keep_result(self, task: Task) -> dict[str, Any]:
        self._results.pop(task.name, None)
        self._results[task.name] = result = task.final_record()
        if len(self._results) > _KEPT_RESULTS:
            del self._results[next(iter(self._results))]
        return result

    def _forget_run(self, name: str, job: object) -> None:
        if self._runs.get(name) is job:
            del self._runs[name]

    async def result(self, name: str) -> dict[str, Any]:
        """Return the last record of a run, for a client whose connection to its runner has ended without it."""
        if runner := self._runners.get(name):
            await runner.sample()
            if not runner.ending and not runner.is_left:
                raise AgentGuardError(f"the connection to {name} was cut, and it goes on.", f"agentguard attach {name}")
        if job := self._runs.get(name):
            await asyncio.wait([job])
        if name not in self._results:
            await self.wait(task := self.task(name))
            if task.state == State.RUNNING:
                raise ChannelClosedError("the daemon is restarting")
            return task.final_record()
        return self._results[name]
