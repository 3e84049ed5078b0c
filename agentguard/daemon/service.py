"""All that can be asked of the daemon, whichever way the question comes."""

import asyncio
import difflib
import os
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from agentguard.backends.interface import Backend
from agentguard.channel import Channel
from agentguard.daemon import launch, lifecycle, output
from agentguard.daemon.database import Database
from agentguard.daemon.export import export
from agentguard.daemon.lifecycle import Event, State
from agentguard.daemon.session import Session, Terminal
from agentguard.daemon.task import Task, now
from agentguard.daemon.trash import Trash
from agentguard.errors import Failure
from agentguard.workspace import branch
from agentguard.workspace.repository import user_git


class Service:
    def __init__(self, data_dir: str, database: Database, backend: Backend) -> None:
        self.data_dir = data_dir
        self.backend = backend
        self.trash = Trash(data_dir)
        self._database = database
        self._sessions: dict[str, Session] = {}
        # Tasks on their way to a last state: the record in memory, and the job that is done once there.
        self._busy: dict[str, tuple[Task, asyncio.Task[None]]] = {}
        self._closing = False

    def recover(self) -> None:
        """Sandboxes die with their daemon. Export what they had done."""
        for task in self._database.all():
            if not lifecycle.allows(task.state, Event.RECOVER):
                continue
            if task.state == State.STARTING:
                self._forget(task, Event.RECOVER)
                continue
            task.ended, task.ended_by = task.ended or now(), task.ended_by or "crash"
            self._export(task, Event.RECOVER)

    async def close(self) -> None:
        self._closing = True
        for session in self._sessions.values():
            session.stop("stop")
        while self._busy:
            await asyncio.wait([job for _, job in self._busy.values()])
        await self.trash.emptied()

    def tasks(self) -> list[Task]:
        return [self._live(task.name) or task for task in self._database.all()]

    def active(self) -> int:
        return len(self._sessions.keys() | self._busy.keys())

    def _live(self, name: str) -> Task | None:
        if name in self._busy:
            return self._busy[name][0]
        return self._sessions[name].task if name in self._sessions else None

    def task(self, name: str) -> Task:
        if task := self._live(name) or self._database.find(name):
            return task
        close = difflib.get_close_matches(name, [task.name for task in self._database.all()], n=1)
        raise Failure(
            f"there is no task named {name}.",
            f"Did you mean {close[0]}?" if close else "See `agentguard ls`.",
        )

    def session(self, name: str) -> Session | None:
        return self._sessions.get(name)

    async def prepare(self, request: launch.Request) -> Session:
        """A task that is ready to start. The caller must `start` or `abandon` it."""
        planned = await asyncio.to_thread(launch.work_out, request, self.data_dir)
        task = planned.task
        self._refuse_if_closing()
        if self._database.find(task.name):
            raise Failure(
                f"there is a task named {task.name} already.",
                f"Choose another name, or: agentguard rm {task.name}",
            )
        if any(f"{name}/".startswith(f"{task.branch_name}/") for name in planned.repository.task_branches):
            raise Failure(
                f"the branch {task.branch_name} exists already.",
                "Choose another name, or delete that branch.",
            )
        self._database.add(task, planned.frozen)
        self._sessions[task.name] = session = Session(planned, self._database, self.backend)
        try:
            await session.prepare(os.path.join(self.data_dir, "mirrors"))
        except BaseException:
            await self.abandon(session)
            raise
        return session

    async def start(
        self,
        session: Session,
        terminal: Terminal | None,
        *,
        joined: bool,
        viewer: Channel | None,
        remove: bool,
    ) -> None:
        """Returns once the command runs. With `remove`, the task goes at its end, if no work goes with it."""
        try:
            self._refuse_if_closing()
            await session.start(terminal, joined=joined, viewer=viewer)
        except Exception:
            await self.abandon(session)
            raise

        async def run() -> None:
            try:
                await session.run_to_end()
            finally:
                del self._sessions[session.task.name]
                session.announce()
            if remove and not await self._only_here(session.task):
                self._forget(session.task, Event.REMOVE)

        self._track(session.task, run())

    async def abandon(self, session: Session) -> None:
        await session.abandon()
        del self._sessions[session.task.name]
        self._forget(session.task, Event.REMOVE if session.task.state == State.STARTING else Event.NOT_RUNNABLE)
        session.announce()

    async def stop(self, name: str) -> Task:
        """End the task and export its work. For one whose export failed, try that again."""
        task = self.task(name)
        if session := self._sessions.get(name):
            session.stop("stop")
            while self._sessions.get(name) is session:
                await session.changed.wait()
        elif name not in self._busy and lifecycle.allows(task.state, Event.RETRY):
            self._export(task, Event.RETRY)
        await self.wait(task)
        return task

    async def wait(self, task: Task) -> None:
        """Until a task that has started is in its last state."""
        if self._live(task.name) is task and task.name in self._busy:
            await asyncio.wait([self._busy[task.name][1]])

    async def remove(self, name: str, *, force: bool) -> Task:
        """The branch stays, unless it has been merged. The returned record says which."""
        task = self.task(name)
        if self._live(name) or not lifecycle.allows(task.state, Event.REMOVE):
            if not force:
                raise Failure(f"{name} is {task.state}.", f"Stop it first: agentguard stop {name}")
            task = await self.stop(name)
        if not force and (work := await self._only_here(task)):
            raise Failure(
                f"{name} has work that exists nowhere else: {work}.",
                f"See `agentguard show {name}`. To discard it: agentguard rm --force {name}",
            )
        # Someone else may have removed it, or even reused its name, while we waited.
        if not (current := self._database.find(name)) or current.directory != task.directory:
            return task
        if self._live(name):
            raise Failure(f"{name} is {State.EXPORTING}.", "Try again when it has finished.")
        frozen = self._database.frozen(task)
        self._forget(task, Event.REMOVE)
        if task.branch and task.tip and os.path.isdir(task.repository):
            user = user_git(frozen.env, task.repository, frozen.umask)
            await asyncio.to_thread(branch.delete_if_merged, user, task.branch, task.tip)
            if not await asyncio.to_thread(user.commit, f"refs/heads/{task.branch}"):
                task.branch = None
        return task

    async def output(self, name: str, *, follow: bool) -> AsyncIterator[tuple[int, bytes]]:
        reader = output.Reader(self.task(name).directory)
        while True:
            session = self._sessions.get(name) if follow else None
            changed = session.changed if session else None
            for frame in reader.frames():
                yield frame
            if changed is None:
                return
            await changed.wait()

    async def _only_here(self, task: Task) -> str | None:
        """What would be lost with the task's directory, in words."""
        if task.state == State.FAILED:
            return "its export failed"
        if found := [*(f"held {path}" for path in task.held), *task.left]:
            return ", ".join(found[:5]) + (f" and {len(found) - 5} more" if len(found) > 5 else "")
        if task.tip:
            frozen = self._database.frozen(task)
            user = user_git(frozen.env, task.repository, frozen.umask)
            if not await asyncio.to_thread(branch.holders, user, task.tip):
                return f"its commits, which no ref of {task.repository} reaches any more"
        return None

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise Failure("the daemon is stopping.", "Try again in a moment.")

    def _export(self, task: Task, event: Event) -> None:
        self._database.advance(task, event)
        self._track(task, export(task, self._database, self.backend, None))

    def _track(self, task: Task, work: Coroutine[Any, Any, None]) -> None:
        async def tracked() -> None:
            try:
                await work
            finally:
                del self._busy[task.name]

        self._busy[task.name] = task, asyncio.create_task(tracked())

    def _forget(self, task: Task, event: Event) -> None:
        self.trash.put(task.directory)
        self._database.advance(task, event)
