"""Finds, starts and stops tasks, and serializes the requests on each."""

import asyncio
import contextlib
import difflib
import os
import weakref
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from agentguard.daemon import token_refresh
from agentguard.daemon.export import merging
from agentguard.daemon.export.receive import export
from agentguard.daemon.export.worktree_pool import WorktreePool
from agentguard.daemon.planning import planner
from agentguard.daemon.state import lifecycle
from agentguard.daemon.state.approvals import Approvals
from agentguard.daemon.state.audit_writer import Auditor
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.disk import DiskReserve
from agentguard.daemon.state.lifecycle import Event, State
from agentguard.daemon.state.task import Task, now
from agentguard.daemon.state.trash import Trash
from agentguard.errors import AgentGuardError
from agentguard.git.repository import BRANCH_PREFIX
from agentguard.protocol.channel import Channel
from agentguard.protocol.control import StartRequest
from agentguard.runner.host_activity import HostActivity
from agentguard.runner.monitor import Monitor
from agentguard.runner.task_runner import TaskRunner
from agentguard.runner.terminal import TerminalInfo
from agentguard.sandbox.base import Backend


class TaskManager:
    """Owns all tasks and their runners, and the services that they share."""

    def __init__(self, data_dir: str, database: Database, backend: Backend) -> None:
        self.data_dir = data_dir
        self.mirrors = os.path.join(data_dir, "mirrors")
        self.database = database
        self.events = database.events
        self.approvals = Approvals(self.events)
        self.auditor = Auditor(data_dir, database)
        self.backend = backend
        self._reserve, self._host_activity = DiskReserve(data_dir), HostActivity(data_dir)
        self.trash = Trash(data_dir)
        self.spares = WorktreePool(data_dir, self.mirrors, backend, self.trash)
        self.token_refresher = token_refresh.TokenRefresher(data_dir, backend, self.trash)
        self._runners: dict[str, TaskRunner] = {}
        # Tasks that are running or exporting: the record in memory, and the asyncio task that ends when they do.
        self._busy: dict[str, tuple[Task, asyncio.Task[None]]] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._settling: set[asyncio.Task[None]] = set()
        self._closing = False

    def recover(self) -> None:
        """Finish what an earlier daemon left: export the tasks whose sandboxes died with it, and complete removals."""
        for task in self.database.all():
            if task.gate_state.removing:
                self.trash.put(task.opened)
                self.forget(task, Event.REMOVE)
                continue
            if merging.is_unsettled(task):
                self._settling.add(job := asyncio.create_task(self._record_completed_merge(task.name)))
                job.add_done_callback(self._settling.discard)
            self.export_if_needed(task)
            if task.name in self._busy or not lifecycle.allows(task.state, Event.RECOVER):
                continue
            if task.state == State.STARTING:
                self.forget(task, Event.RECOVER)
                continue
            task.ended, task.ended_by = task.ended or now(), task.ended_by or "crash"
            task.published = []
            self._export(task, Event.RECOVER)

    def export_if_needed(self, task: Task) -> None:
        """Export an ended task whose worktree a rewind has changed, unless the rewind got as far as that."""
        if task.gate_state.needs_export and task.state == State.FINISHED:
            self._export(task, Event.EXPORT_AGAIN)

    async def _record_completed_merge(self, name: str) -> None:
        with contextlib.suppress(AgentGuardError, OSError):  # the next merge or rm meets that again, and says so
            async with self.exclusive(name) as task:
                await self.recover_merge(task, roll_back=False)

    async def recover_merge(self, task: Task, *, roll_back: bool) -> None:
        """Record or roll back a merge that a kill or a full disk has cut short. The caller holds the task's lock."""
        if merging.is_unsettled(task):
            frozen = self.database.frozen(task)
            if outcome := await asyncio.to_thread(merging.settle, task, frozen, roll_back=roll_back):
                self.record_merge(task, outcome)

    def record_merge(self, task: Task, outcome: dict[str, Any]) -> None:
        """Save the task, write the merge's audit record, and delete its journal."""
        self.database.save(task)
        self.auditor.write(task, "merge", **{key: outcome[key] for key in ("how", "into", "head")})
        merging.finish(task)

    async def close(self, *, keep_tasks: bool = False) -> None:
        """Stop all tasks, and wait for their exports and for the requests that hold a task's lock."""
        self._closing = True
        for runner in self._runners.values():
            runner.stop("stop")
        while self._busy:
            await asyncio.wait([job for _, job in self._busy.values()])
        for lock in list(self._locks.values()):
            await lock.acquire()  # a merge is not left half done
        await self.token_refresher.close()
        await self.spares.drop()
        await self.trash.emptied()
        self.auditor.close()

    def tasks(self) -> list[Task]:
        return [self._live(task.name) or task for task in self.database.all()]

    def active(self) -> int:
        """Count the tasks that are starting, running or exporting."""
        return len(self._runners.keys() | self._busy.keys())

    def _live(self, name: str) -> Task | None:
        if name in self._busy:
            return self._busy[name][0]
        return self._runners[name].task if name in self._runners else None

    def task(self, name: str) -> Task:
        if task := self._live(name) or self.database.find(name):
            return task
        close = difflib.get_close_matches(name, [task.name for task in self.database.all()], n=1)
        fix = f"Did you mean {close[0]}?" if close else "See `agentguard ls`."
        raise AgentGuardError(f"there is no task named {name}.", fix)

    def runner(self, name: str) -> TaskRunner | None:
        return self._runners.get(name)

    def running(self, name: str, fix: str = "To go on with it: agentguard resume {}") -> TaskRunner:
        """Return a running task's runner, or raise AgentGuardError with the advice `fix`."""
        task, runner = self.task(name), self._runners.get(name)
        if not runner or task.state != State.RUNNING:
            raise AgentGuardError(f"{name} is {task.state}, not running.", fix.format(name))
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

    async def create(self, request: StartRequest) -> TaskRunner:
        """Create a task and return its runner. The caller must `prepare` and `start` it, within `starting`."""
        planned = await asyncio.to_thread(planner.plan_start, request, self.data_dir, self.database.trusted())
        self._refuse_if_closing()
        assert planned.first is not None
        repository = planned.first.repository
        self._check_name_is_free(planned.task, repository.task_branches if repository else frozenset())
        self.database.add(planned.task, planned.frozen)
        return self._register(planned)

    async def reopen(self, name: str, request: StartRequest) -> TaskRunner:
        """Return a new runner for a task that has ended, to be used as one from `create` is."""
        async with self.exclusive(name) as task:
            if name in self._runners:
                raise AgentGuardError(f"{name} is running already.", f"agentguard attach {name}")
            planned = await asyncio.to_thread(
                planner.plan_resume, task, self.database.frozen(task), request, self.data_dir
            )
            self._refuse_if_closing()
            return self._register(planned)

    def _register(self, planned: planner.LaunchPlan) -> TaskRunner:
        monitor = Monitor(planned, self.database, self.approvals, self.auditor, self._reserve, self._host_activity)
        runner = TaskRunner(planned, monitor, self.database, self.backend, self.mirrors, self.spares)
        self._runners[planned.task.name] = runner
        return runner

    def _check_name_is_free(self, task: Task, branches: frozenset[str]) -> None:
        name, own = task.name, task.branch_name
        if self.database.find(name):
            raise AgentGuardError(
                f"there is a task named {name} already.", f"Choose another name, or: agentguard rm {name}"
            )
        if (bare := BRANCH_PREFIX.rstrip("/")) in branches:
            raise AgentGuardError(
                f"the branch {bare} is in the way: git cannot have {own} beside it.",
                f"Rename it: git branch -m {bare} OTHER-NAME",
            )
        if any(f"{other}/".startswith(f"{own}/") for other in branches):
            raise AgentGuardError(f"the branch {own} exists already.", "Choose another name, or delete that branch.")

    async def start(
        self, runner: TaskRunner, terminal: TerminalInfo | None, *, joined: bool, viewer: Channel | None
    ) -> None:
        """Start a prepared task's command, and return once it runs. The run goes on in the background."""
        lent = await self.token_refresher.deliver_token(runner)
        self._refuse_if_closing()
        await runner.start(terminal, joined=joined, viewer=viewer)

        async def run() -> None:
            try:
                async with self.token_refresher.keep_token_fresh(
                    runner, lent, lambda: self.exclusive(runner.task.name)
                ):
                    await runner.run_to_end()
            finally:
                self._drop(runner)

        self._track(runner.task, run())
        runner.notify_changed()

    @contextlib.asynccontextmanager
    async def starting(self, runner: TaskRunner) -> AsyncIterator[None]:
        """Enclose the steps from a new runner to its running command. If one fails, the runner is given up."""
        try:
            yield
        except Exception:
            await self._abandon(runner)
            raise

    async def _abandon(self, runner: TaskRunner) -> None:
        """Give up a runner whose command never ran. A new task is removed with it; a resumed one stays."""
        await runner.abandon()
        self._drop(runner)
        task = runner.task
        if runner.is_first:
            self.forget(task, Event.REMOVE if task.state == State.STARTING else Event.NOT_RUNNABLE)
        elif task.state == State.RUNNING:
            task.ended, task.ended_by = now(), "exit"
            self._export(task, Event.END)

    def _drop(self, runner: TaskRunner) -> None:
        del self._runners[runner.task.name]
        runner.notify_changed()

    async def stop(self, name: str) -> Task:
        """End the task and export its work. For one whose export failed, try that again."""
        if runner := self._runners.get(name):
            runner.stop("stop")
            while self._runners.get(name) is runner:
                await runner.changed.wait()
            await self.wait(runner.task)
            return runner.task
        async with self.exclusive(name) as task:
            if name not in self._runners and lifecycle.allows(task.state, Event.RETRY):
                self._export(task, Event.RETRY)
                await self.wait(task)
            return task

    async def publish(self, name: str, ports: str, *, remove: bool) -> Task:
        """Add or remove a running task's port forward."""
        runner = self.running(name)
        await runner.network.publish(ports, remove=remove)
        return runner.task

    async def wait(self, task: Task) -> None:
        """Wait until a task that has started has ended and its export is over."""
        if self._live(task.name) is task and task.name in self._busy:
            await asyncio.wait([self._busy[task.name][1]])

    def forget(self, task: Task, event: Event) -> None:
        """Delete a task's directory and record, by an event that removes it."""
        if lifecycle.TRANSITIONS[task.state, event] is not None:
            raise ValueError(f"{event} does not end a task that is {task.state}")
        self.trash.put(task.directory)
        self.database.advance(task, event)
        if task.state != State.STARTING:
            self.auditor.write(task, "removed", branch=task.branch, exit_code=task.exit_code)

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise AgentGuardError("the daemon is stopping.", "Try again in a moment.")

    def _export(self, task: Task, event: Event) -> None:
        self._reserve.give_up_if_tight()
        self.database.advance(task, event)
        self._track(task, export(task, self.database, self.backend, None))

    def _track(self, task: Task, work: Coroutine[Any, Any, None]) -> None:
        async def tracked() -> None:
            try:
                await work
                self.auditor.ended(task)
                if task.scratch:
                    self.forget(task, Event.REMOVE)
                elif not task.keeps_work:
                    self.trash.put(task.storage)
            finally:
                del self._busy[task.name]

        self._busy[task.name] = task, asyncio.create_task(tracked())
