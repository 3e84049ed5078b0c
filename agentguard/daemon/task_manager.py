"""Starts, adopts and stops tasks, and takes each through its runs."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NamedTuple

from agentguard.credentials.logins import claude
from agentguard.daemon import token_refresh
from agentguard.daemon.export import merging
from agentguard.daemon.export.receive import export
from agentguard.daemon.export.worktree_pool import WorktreePool
from agentguard.daemon.planning import agent_setup, planner
from agentguard.daemon.runners import likely_cause
from agentguard.daemon.runners.budgets import Budgets
from agentguard.daemon.runners.handle import STOP_SECONDS, Runner, RunnerServices
from agentguard.daemon.runners.pool import RunnerPool
from agentguard.daemon.runners.prices import PriceCache
from agentguard.daemon.runners.registration import Registration, RunnerFiles
from agentguard.daemon.runners.startup import StartOptions, Startup
from agentguard.daemon.state import lifecycle
from agentguard.daemon.state.approvals import Approvals
from agentguard.daemon.state.audit_writer import Auditor
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.disk import DiskReserve
from agentguard.daemon.state.lifecycle import Event, State
from agentguard.daemon.state.task import Task, now
from agentguard.daemon.state.trash import Trash
from agentguard.daemon.task_registry import TaskRegistry
from agentguard.errors import FAILED, AgentGuardError, WrongStateError
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.control import StartRequest
from agentguard.protocol.events import ApprovalChanged, ApprovalResolved, DaemonEvent, TaskChanged
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.jail import cgroups
from agentguard.sandbox.registry import BackendRegistry
from agentguard.util.aio import run_until

_REFILL_SECONDS = 0.15  # before the next runner is forked, to leave the CPU to the task that has just started


class _StartFailedError(Exception):
    pass


class _Start(NamedTuple):
    startup: Startup
    client: Channel | None  # the start is given up if it leaves
    options: Callable[[], Coroutine[Any, Any, StartOptions]]  # called once the worktree is ready
    done: "asyncio.Future[None]"


class TaskManager(TaskRegistry):
    """Owns all tasks and their runners, and the services that they share."""

    def __init__(self, data_dir: str, database: Database, backend: BackendRegistry, pool: RunnerPool) -> None:
        super().__init__(database)
        self.data_dir = data_dir
        self.mirrors = os.path.join(data_dir, "mirrors")
        self.events = database.events
        self.approvals = Approvals(self.events)
        self.auditor = Auditor(data_dir, database)
        self.backend = backend
        self._pool, self._reserve = pool, DiskReserve(data_dir)
        self._budgets = Budgets(database, self.approvals, self.task, self.runner)
        self._services = RunnerServices(
            data_dir, database, self.approvals, self.auditor, self._reserve, self._budgets, PriceCache(data_dir)
        )
        self.trash = Trash(data_dir)
        self.spares = WorktreePool(data_dir, self.mirrors, backend, self.trash)
        self.token_refresher = token_refresh.TokenRefresher(data_dir, backend, self.trash)
        self.remove_if_safe: Callable[[str], Coroutine[Any, Any, object]] | None = None  # for `run --rm`
        self._jobs: set[asyncio.Task[None]] = set()
        self._closing = False
        self.events.listen(self._tell_of_waiting)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._jobs.add(job := asyncio.create_task(work))
        job.add_done_callback(self._jobs.discard)
        return job

    def recover(self) -> None:
        """Take up what an earlier daemon left: adopt its runners, export the work of ended runs, complete removals."""
        self.backend.remove_abandoned_volumes()
        for task in self.database.all():
            if task.gate_state.removing:
                self.trash.put(task.opened)
                self.forget(task, Event.REMOVE)
                continue
            if merging.is_unsettled(task):
                self._spawn(self._record_completed_merge(task.name))
            files = RunnerFiles(task.directory)
            if task.state == State.STARTING:
                self.forget(task, Event.RECOVER)
            elif task.state == State.RUNNING:
                self._adopt(task, files)
            elif task.state == State.EXPORTING:
                self._export(task, Event.RECOVER)
            else:
                if files.exist():  # a resume that never started
                    files.remove()
                self.export_if_needed(task)

    def _adopt(self, task: Task, files: RunnerFiles) -> None:
        registration = files.registration()
        task.clear_activity()  # until its runner says
        runner = self._runners[task.name] = Runner(
            task, self._services, files.connect(), registration or Registration()
        )
        if registration:
            self.auditor.follow(task, files.spool, registration.audit_start)
        self._busy[task.name] = task, asyncio.Event()
        self._runs[task.name] = self._spawn(self._run(runner, None))
        self.events.emit(TaskChanged(task.public()))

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
        """Stop all tasks, or with `keep_tasks` leave those that run. Wait for exports, and for requests with a lock."""
        self._closing = True
        for runner in list(self._runners.values()):
            if not keep_tasks or not runner.started.is_set():
                runner.stop("stop")
        for name, runner in list(self._runners.items()) if keep_tasks else ():
            async with self._locks.setdefault(name, asyncio.Lock()):  # a rewind is not left half done
                runner.leave()
        while self._jobs:
            await asyncio.wait(self._jobs)
        for lock in list(self._locks.values()):
            await lock.acquire()  # a merge is not left half done
        await self.token_refresher.close()
        await self.spares.drop()
        await self.trash.emptied()
        self.auditor.close()
        self._pool.close()

    async def create(self, request: StartRequest) -> Startup:
        """Create a task. The caller must pass the result to `start`."""
        planned = await asyncio.to_thread(planner.plan_start, request, self.data_dir, self.database.trusted())
        self._refuse_if_closing()
        assert planned.first is not None
        if planned.first.agent.wanted:
            agent_setup.check_conversation(planned.first.agent, planned.task, self.tasks())
        repository = planned.first.repository
        self.check_name_is_free(planned.task, repository.task_branches if repository else frozenset())
        self._budgets.join(planned.task)
        connection = self._pool.take()
        self.database.add(planned.task, planned.frozen)
        return self._register(planned, connection)

    async def reopen(self, name: str, request: StartRequest) -> Startup:
        """Plan another run of a task that has ended. The caller must pass the result to `start`."""
        async with self.exclusive(name) as task:
            if name in self._runners:
                raise WrongStateError(f"{name} is running already.", f"agentguard attach {name}")
            planned = await asyncio.to_thread(
                planner.plan_resume, task, self.database.frozen(task), request, self.data_dir
            )
            self._refuse_if_closing()
            return self._register(planned, self._pool.take())

    def _register(self, planned: planner.LaunchPlan, connection: socket.socket) -> Startup:
        runner = Runner(planned.task, self._services, connection, Registration())
        self._runners[planned.task.name] = runner
        self._results.pop(planned.task.name, None)
        return Startup(planned, runner, self.backend, self.mirrors, self.spares, self.count_starting)

    async def start(
        self, startup: Startup, client: Channel | None, options: Callable[[], Coroutine[Any, Any, StartOptions]]
    ) -> None:
        """Run a task, and return once its command has started. `options` is called when its worktree is ready."""
        done = asyncio.get_running_loop().create_future()
        self._runs[startup.task.name] = self._spawn(self._run(startup.runner, _Start(startup, client, options, done)))
        await asyncio.shield(done)

    async def _run(self, runner: Runner, start: _Start | None) -> None:
        """Take a task through one run, from its start or its adoption to its client's result."""
        task, login, adopted = runner.task, None, start is None
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._forget_run, task.name, asyncio.current_task())
            if start:
                try:
                    login = await self._start(start)
                except _StartFailedError:
                    return
                del start  # it has the secrets, and the caller's environment
            runner.started.set()
            runner.notify_changed()
            stack.push_async_callback(self._finish, runner)
            stack.callback(self._end_busy, task, runner)
            stack.callback(self._drop, runner)

            with self.token_refresher.keep_token_fresh(runner, login, lambda: self.exclusive(task.name)):
                ended = await runner.wait_for_end(adopted=adopted)
            if runner.is_left:
                return
            self._record_end(runner, ended)
            live = (await runner.open_guest(), runner.home) if ended and ended.guest_answers else None
            await export(task, self.database, self.backend, live)

    async def _start(self, start: _Start) -> claude.Login | None:
        """Prepare a task and start its command. Return the login that it was given, if any."""
        startup, runner = start.startup, start.startup.runner
        try:
            async with self.starting(startup):
                left = start.client.receive() if start.client else asyncio.Event().wait()
                await runner.unless_stopped(run_until(startup.prepare(), left, ChannelClosedError()))
                options = await runner.unless_stopped(start.options())
                login = await runner.unless_stopped(self.token_refresher.first_token(startup.launch))
                self._refuse_if_closing()
                await startup.start(options, token_refresh.delivery(runner.home, login) if login else None)
        except Exception as error:
            start.done.set_exception(error)
            raise _StartFailedError from None
        self._busy[runner.task.name] = runner.task, asyncio.Event()
        start.done.set_result(None)
        asyncio.get_running_loop().call_later(_REFILL_SECONDS, self._pool.refill)
        return login

    @contextlib.asynccontextmanager
    async def starting(self, startup: Startup) -> AsyncIterator[None]:
        """Enclose steps that come before a command's start. If one fails, a new task is removed."""
        try:
            yield
        except Exception as error:
            task, runner = startup.task, startup.runner
            await startup.abandon()
            runner.started.set()
            self._close_run_files(runner)
            self._drop(runner)
            if task.state == State.RUNNING:
                task.exit_code = error.status if isinstance(error, AgentGuardError) else FAILED
            if startup.launch.first:
                self.forget(task, Event.REMOVE if task.state == State.STARTING else Event.NOT_RUNNABLE)
            elif task.state == State.RUNNING:
                task.ended, task.ended_by = now(), "exit"
                self._export(task, Event.END)
            raise

    def _record_end(self, runner: Runner, ended: messages.Ended | None) -> None:
        task = runner.task
        self.approvals.withdraw(task.name)
        if ended:
            runner.apply(ended.state)
            task.ended, task.ended_by, task.exit_code = ended.time, ended.ended_by, ended.exit_code
            task.sent, task.received = task.sent + ended.sent, task.received + ended.received
        else:
            task.ended, task.ended_by = now(), runner.stopped_for or "crash"
            task.exit_code = 128 + signal.SIGKILL if runner.sealed else None  # unknown if it ended with no daemon
        task.published, task.likely_cause = [], likely_cause.of_run(task)
        task.clear_activity()
        self._reserve.give_up_if_tight()
        self.auditor.unfollow(task, runner.lost_records)
        self.database.advance(task, Event.END)

    def _close_run_files(self, runner: Runner) -> None:
        self.auditor.unfollow(runner.task, runner.lost_records)
        runner.files.remove()
        cgroups.remove_unused()

    def _drop(self, runner: Runner) -> None:
        if not runner.is_left:
            self._close_run_files(runner)
        del self._runners[runner.task.name]
        runner.notify_changed()

    async def _finish(self, runner: Runner) -> None:
        """Remove the task if that was asked for, and give its client the result."""
        task = runner.task
        if runner.is_left:
            return
        if runner.registration.remove and self.remove_if_safe:
            with contextlib.suppress(AgentGuardError):  # it has work that is nowhere else, and stays
                await self.remove_if_safe(task.name)
        await runner.close(self._keep_result(task))

    def _tell_of_waiting(self, event: DaemonEvent) -> None:
        if isinstance(event, ApprovalChanged | ApprovalResolved) and (runner := self.runner(event.approval["task"])):
            waiting = any(one.task == runner.task.name and one.waiting for one in self.approvals.pending())
            runner.link.send(messages.Waiting(waiting, waiting and isinstance(event, ApprovalChanged) and event.new))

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

    def forget(self, task: Task, event: Event) -> None:
        """Delete a task's directory and record, by an event that removes it."""
        if lifecycle.TRANSITIONS[task.state, event] is not None:
            raise ValueError(f"{event} does not end a task that is {task.state}")
        self._budgets.leave(task)
        self._delete_files(task, task.directory)
        self.database.advance(task, event)
        if task.state != State.STARTING:
            self.auditor.write(task, "removed", branch=task.branch, exit_code=task.exit_code)

    def _delete_files(self, task: Task, directory: str) -> None:
        """Delete a directory that is or holds a task's storage, and the volumes that an engine has for it."""
        self.trash.put(directory)
        if CAPABILITIES[task.backend].has_engine:
            self.backend.remove_abandoned_volumes()

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise AgentGuardError("the daemon is stopping.", "Try again in a moment.")

    def _export(self, task: Task, event: Event) -> None:
        """Export a task that has no runner, from a fresh sandbox."""
        self._reserve.give_up_if_tight()
        self.database.advance(task, event)
        self._busy[task.name] = task, asyncio.Event()

        async def run() -> None:
            try:
                files = RunnerFiles(task.directory)
                if registration := files.registration():  # its runner has lost its daemon, and destroys its sandbox
                    await files.end(registration.process, STOP_SECONDS)
                files.remove()
                await export(task, self.database, self.backend, None)
            finally:
                self._end_busy(task, None)

        self._spawn(run())

    def _end_busy(self, task: Task, runner: Runner | None) -> None:
        try:
            if not (runner and runner.is_left):
                self.auditor.ended(task)
                if task.scratch:
                    self.forget(task, Event.REMOVE)
                elif not task.keeps_work:
                    self._delete_files(task, task.storage)
        finally:
            self._busy.pop(task.name)[1].set()
