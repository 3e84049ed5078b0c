"""Starts the gate's workers, each in a jail of its own, and keeps one started in advance.

A worker's mounts name no task: it sees git, and an input directory into which the daemon links a job's files.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import shutil
import weakref
from collections.abc import Coroutine, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from agentguard import paths
from agentguard.daemon.state.task import SCRATCH_ROOT, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.gate import worker_messages as messages
from agentguard.gate.worker_client import Worker, WorkerError
from agentguard.git.command import locate, submit
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.events import DaemonEvent, TaskChanged
from agentguard.sandbox.base import SandboxHandle
from agentguard.sandbox.jail.backend import JailBackend
from agentguard.sandbox.mounts.builder import OWN, MountRequest, build_mounts
from agentguard.sandbox.spec import Mount, MountKind, ResourceLimits, SandboxSpec
from agentguard.util import timeouts

INIT = "agentguard.gate.worker.main"
LIMITS = ResourceLimits(memory=messages.MEMORY_BYTES, pids=256)

_SPARE_AFTER_SECONDS = 0.1  # the job that has just ended comes first
_HELLO_SECONDS = timeouts.scaled(30)
# `rm --force` of a running task still puts ordinary work on the branch.
_REMOVAL_SECONDS = timeouts.scaled(3)
_REMOVED = "its task is being removed"

_T = TypeVar("_T")


class Recipe(NamedTuple):
    """All that a worker's mounts depend on."""

    git: str
    env: tuple[tuple[str, str], ...]
    hidden: tuple[str, ...]

    @classmethod
    def of(cls, task: Task, frozen: TaskConfig) -> "Recipe":
        git = locate(frozen.env, task.repository)
        # Any other git may be a shim or a wrapper, and gets the tools that the task has.
        is_system = all(paths.is_within(path, "/usr") or path in ("/bin", "/bin/git") for path in paths.link_chain(git))
        env = {"HOME": f"{OWN}/home"} if is_system else frozen.env
        return cls(git, tuple(env.items()), (task.repository, *frozen.hidden))

    def spec(self, input_dir: str) -> SandboxSpec:
        """Build the spec of a jail that can write only to memory, and has no network. This blocks."""
        wanted = MountRequest(dict(self.env), f"{OWN}/worktree", "", programs=(self.git,), hidden=self.hidden)
        tools = [one for one in build_mounts(wanted).spec.entries if one.kind in (MountKind.RO_BIND, MountKind.SYMLINK)]
        own = (Mount(MountKind.TMPFS, "/tmp"), Mount(MountKind.RO_BIND, messages.INPUT, input_dir))
        return SandboxSpec((*own, *tools), storage=input_dir, network=False, limits=LIMITS)


class _Jailed:
    """The Connection to one worker."""

    def __init__(self, pool: "WorkerPool", recipe: Recipe, jail: SandboxHandle, directory: str) -> None:
        self.recipe, self.jail, self.directory = recipe, jail, directory
        self._pool = pool
        self._closed = False

    async def greet(self) -> None:
        """Check that the worker, which has read nothing of a task's yet, is alive."""
        hello = messages.Hello(self.recipe.git, dict(self.recipe.env).get("PATH", os.defpath))
        self.jail.channel.send_message(msgspec.to_builtins(hello))
        async with asyncio.timeout(_HELLO_SECONDS):
            said = await self.jail.channel.receive_message()
        if "value" not in said:
            raise ChannelClosedError(str(said.get("reason")))

    def send(self, fields: dict[str, Any]) -> None:
        self._pool.loop.call_soon_threadsafe(self.jail.channel.send_message, fields)

    def receive(self, seconds: float) -> tuple[int, bytes]:
        async def receive() -> tuple[int, bytes]:
            async with asyncio.timeout(seconds):
                return await self.jail.channel.receive()

        if seconds <= 0:
            raise TimeoutError
        return self._pool.wait_for(receive())

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._pool.loop.call_soon_threadsafe(self._pool.retire, self)


class WorkerPool:
    """Owns the workers' launcher, the spare worker, and the workers of each task."""

    def __init__(self, data_dir: str) -> None:
        self.loop = asyncio.get_running_loop()
        self._directory = os.path.join(data_dir, "workers")
        self._backend: JailBackend | None = None
        self._spare: asyncio.Task[_Jailed] | None = None
        self._spare_timer: asyncio.TimerHandle | None = None
        self._jobs: set[asyncio.Task[None]] = set()
        self._workers: weakref.WeakKeyDictionary[Worker, str] = weakref.WeakKeyDictionary()  # with the task's directory
        self._refused: set[str] = set()
        self._closed = False
        shutil.rmtree(self._directory, ignore_errors=True)

    def on_event(self, event: DaemonEvent) -> None:
        """Start the launcher with the first task, so that it has loaded the worker's code before any upgrade."""
        if (
            isinstance(event, TaskChanged)
            and event.task["state"] == "running"
            and event.task["repository"] != SCRATCH_ROOT
        ):
            with contextlib.suppress(AgentGuardError):  # the first job says why
                self._launcher()

    def _launcher(self) -> JailBackend:
        if self._closed:
            raise AgentGuardError("the daemon is stopping.", "Try again in a moment.")
        self._backend = self._backend or JailBackend(init=INIT)
        return self._backend

    def wait_for(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Run a coroutine in the event loop, from another thread."""
        try:
            return asyncio.run_coroutine_threadsafe(work, self.loop).result()
        except concurrent.futures.CancelledError:
            raise ChannelClosedError("the daemon is stopping") from None

    def worker(self, task: Task, frozen: TaskConfig, *repositories: str) -> Worker:
        """Return a worker that can read the task's history and `repositories`. Any thread may call this."""

        def connect() -> _Jailed:
            return self.wait_for(self._take(Recipe.of(task, frozen), worker, task.directory))

        worker = Worker(connect, [task.history, *repositories])
        return worker

    async def _take(self, recipe: Recipe, worker: Worker, owner: str) -> _Jailed:
        if owner in self._refused:
            raise WorkerError(f"the gate's worker was ended: {_REMOVED}")
        self._workers[worker] = owner
        spare, self._spare = self._spare, None
        with contextlib.suppress(AgentGuardError, ChannelClosedError, OSError):
            if spare and (jailed := await spare):
                try:
                    if jailed.recipe == recipe:
                        await jailed.greet()  # it may have been killed while it waited
                        return jailed
                except (ChannelClosedError, OSError):
                    pass
                self._run(self._destroy(jailed))
        return await self._start(recipe)

    async def _start(self, recipe: Recipe) -> _Jailed:
        backend, directory = self._launcher(), os.path.join(self._directory, os.urandom(8).hex())
        async with contextlib.AsyncExitStack() as undo:
            undo.callback(shutil.rmtree, directory, ignore_errors=True)
            os.makedirs(os.path.join(directory, "objects/pack"))
            # Not in the default executor, whose every thread may be waiting for a worker.
            jail = await backend.start(await asyncio.wrap_future(submit(lambda: recipe.spec(directory))))
            undo.push_async_callback(jail.destroy)
            await (jailed := _Jailed(self, recipe, jail, directory)).greet()
            undo.pop_all()
        return jailed

    def retire(self, jailed: _Jailed) -> None:
        """Destroy a worker that has had a job, and prepare one like it."""
        self._run(self._destroy(jailed))
        if self._spare_timer:
            self._spare_timer.cancel()
        self._spare_timer = self.loop.call_later(_SPARE_AFTER_SECONDS, self._prepare, jailed.recipe)

    def _prepare(self, recipe: Recipe) -> None:
        if not self._spare and not self._closed:
            self._spare = asyncio.create_task(self._start(recipe))

    async def _destroy(self, jailed: _Jailed) -> None:
        await jailed.jail.destroy()
        await asyncio.to_thread(shutil.rmtree, jailed.directory, ignore_errors=True)

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(job := asyncio.create_task(work))
        job.add_done_callback(self._jobs.discard)

    def _end_workers(self, owner: str) -> None:
        for worker, directory in list(self._workers.items()):
            if directory == owner:
                worker.end(_REMOVED)

    @contextlib.contextmanager
    def removing(self, task: Task) -> Iterator[None]:
        """End a task's workers now. Those that start during the block get a few seconds in all."""

        def refuse() -> None:
            self._refused.add(task.directory)
            self._end_workers(task.directory)

        self._end_workers(task.directory)
        timer = self.loop.call_later(_REMOVAL_SECONDS, refuse)
        try:
            yield
        finally:
            timer.cancel()
            self._refused.discard(task.directory)

    async def close(self) -> None:
        self._closed = True
        for worker in list(self._workers):
            worker.end("the daemon is stopping")
        await asyncio.sleep(0)
        with contextlib.suppress(AgentGuardError, ChannelClosedError, OSError):
            if self._spare:
                await self._destroy(await self._spare)
        await asyncio.gather(*self._jobs)
        if self._backend:
            await self._backend.close()


_current: list[WorkerPool] = []


def open_pool(data_dir: str) -> WorkerPool:
    """Create the daemon's one pool, in its event loop."""
    _current[:] = [WorkerPool(data_dir)]
    return current()


def current() -> WorkerPool:
    """Return the daemon's pool."""
    return _current[-1]
