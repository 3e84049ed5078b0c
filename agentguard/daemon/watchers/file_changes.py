"""Reports the files that running tasks change, as they change them. A hint only: the gate never depends on it.

A task's worktree is watched while it runs and somebody subscribes, by one observer for all subscribers.
"""

import asyncio
import contextlib
import datetime
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task, now
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.gate.protected_paths import CARRIED, Patterns, Rule, listed
from agentguard.protocol.events import DaemonEvent, TaskChanged, TaskRemoved
from agentguard.protocol.loopback import ready
from agentguard.sandbox.capabilities import CAPABILITIES

MAX_KEPT = 2000  # paths of one task
MAX_OBSERVERS = 64  # half of the inotify instances that a user has by default
_PAUSE_SECONDS = 0.1


class FileChange(msgspec.Struct, frozen=True):
    """The latest change to one path of a worktree."""

    path: str  # from the worktree's root, as the task named it
    kind: Literal["created", "changed", "deleted", "gone"]  # gone: created, and then deleted
    time: datetime.datetime
    protected: str | None  # why the gate would hold it


# Called in the event loop with the task's name. The list is empty if only the observer's `note` is new.
Subscriber = Callable[[str, list[FileChange]], None]


class Observer:
    """Watches the worktree during one run of one task."""

    def __init__(self, task: Task, frozen: TaskConfig, since_ns: int, tell: Callable[[list[FileChange]], None]) -> None:
        self.changes: dict[str, FileChange] = {}  # the last of each path, the newest last
        self.note = ""  # why `changes` is incomplete
        self._tell = tell
        self._stopping = asyncio.Event()
        self.job = asyncio.create_task(self._run(os.path.join(task.storage, "worktree"), frozen, since_ns))

    def stop(self) -> None:
        """Stop watching, after reporting the events that the kernel has queued."""
        self._stopping.set()

    async def _run(self, root: str, frozen: TaskConfig, since_ns: int) -> None:
        from agentguard.daemon.watchers.inotify import TreeWatch

        try:
            protected, skip = await asyncio.to_thread(_matchers, frozen)
            tree = TreeWatch(root, skip, since_ns)
        except OSError as error:
            self._say(f"Its files cannot be watched: {error.strerror}.")
            return

        def step() -> list[FileChange]:
            moment = now()
            return [FileChange(path, kind, moment, protected(path)) for path, kind in _without_repeats(tree.step())]

        stopped = asyncio.create_task(self._stopping.wait())
        while True:
            last, began = stopped.done(), time.monotonic()
            # Cancelled only as the daemon exits, when the thread may still use the descriptors: they stay open.
            self._take(await asyncio.to_thread(step))
            if tree.partial:
                self._say("The worktree is too large to watch whole, so some changes are missing here.")
            if last:
                break
            # Whatever the task does, watching it takes a third of a core at most.
            pause = max(0 if tree.busy else _PAUSE_SECONDS, 2 * (time.monotonic() - began))
            await asyncio.wait([stopped], timeout=pause)
            if not tree.busy:
                readable = asyncio.create_task(ready(tree.fd))
                await asyncio.wait([readable, stopped], return_when=asyncio.FIRST_COMPLETED)
                readable.cancel()
                await asyncio.wait([readable])
        await asyncio.to_thread(tree.close)

    def _say(self, note: str) -> None:
        if not self.note:
            self.note = note
            self._tell([])

    def _take(self, found: list[FileChange]) -> None:
        told: dict[str, FileChange] = {}
        for event in found:
            known = self.changes.values() if event.path.endswith("/") else ()
            inside = [one for one in known if one.path.startswith(event.path)]
            for one in [msgspec.structs.replace(one, kind="deleted", time=event.time) for one in inside] or [event]:
                told[one.path] = self._merge(one)
        if len(self.changes) > MAX_KEPT:
            # The oldest go, and protected ones last.
            for one in sorted(self.changes.values(), key=lambda one: bool(one.protected))[:-MAX_KEPT]:
                del self.changes[one.path]
            self._say(f"Only the last {MAX_KEPT} paths are listed.")
        if told:
            self._tell(list(told.values()))

    def _merge(self, change: FileChange) -> FileChange:
        if (before := self.changes.pop(change.path, None)) and before.kind == "created":
            change = msgspec.structs.replace(change, kind="gone" if change.kind == "deleted" else "created")
        elif before and change.kind == "created":
            change = msgspec.structs.replace(change, kind="changed")
        if change.kind != "gone":
            self.changes[change.path] = change
        return change


def _without_repeats(found: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    last: dict[str, str] = {}
    for path, kind in found:
        if last.get(path) != kind:
            last[path] = kind
            yield path, kind


def _matchers(frozen: TaskConfig) -> tuple[Callable[[str], str | None], Callable[[str], bool]]:
    """Return two matchers: why a path is protected, and whether to skip it as git's own or as carried."""
    carried = [rule for rule in frozen.protected if rule.reason == CARRIED]
    skipped = Patterns(
        [Rule("/.git", "git"), *carried, *(Rule(pattern, CARRIED) for pattern in frozen.policy.filesystem.carry)]
    )
    protected = Patterns([*listed("protected"), *frozen.protected])
    return functools.lru_cache(MAX_KEPT)(protected.reason), lambda path: skipped.reason(path) is not None


class FileChangeWatcher:
    """Starts and stops observers as tasks and subscribers come and go."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._subscribers: list[tuple[str | None, Subscriber]] = []
        self._running: dict[str, int] = {}  # since when, in nanoseconds
        self._observers: dict[str, Observer] = {}
        self._jobs: set[asyncio.Task[None]] = set()
        manager.events.listen(self._on_event)

    @contextlib.contextmanager
    def subscribed(self, subscriber: Subscriber, name: str | None = None) -> Iterator[None]:
        """Subscribe to the changes of one task or of all, in later runs too. Earlier changes are reported first."""
        self._subscribers.append((name, subscriber))
        self._adjust()
        try:
            for watched in list(self._observers):
                if name in (None, watched) and (changes := self.changes(watched)):
                    subscriber(watched, changes)
            yield
        finally:
            self._subscribers.remove((name, subscriber))
            self._adjust()

    def changes(self, name: str) -> list[FileChange]:
        return list(self._observers[name].changes.values()) if name in self._observers else []

    def count(self, name: str) -> int | None:
        """Count a task's changed paths, or return None if it is not watched."""
        return len(self._observers[name].changes) if name in self._observers else None

    def note(self, task: Task) -> str:
        """Return why a running task's list of changes is incomplete, or an empty string."""
        if not CAPABILITIES[task.backend].worktree_on_host:
            return f"The {task.backend} back end keeps no worktree on the host, so there are no files to watch."
        if task.name in self._observers:
            return self._observers[task.name].note
        return f"Files are watched in {MAX_OBSERVERS} tasks at most." if task.name in self._running else ""

    def _on_event(self, event: DaemonEvent) -> None:
        if isinstance(event, TaskChanged) and event.state == State.RUNNING:
            if CAPABILITIES[event.task["backend"]].worktree_on_host:
                self._running.setdefault(event.name, time.time_ns())
        elif isinstance(event, TaskChanged | TaskRemoved):
            self._running.pop(event.name, None)
        else:
            return
        self._adjust()

    def _adjust(self) -> None:
        names = {name for name, _ in self._subscribers}
        wanted = [name for name in self._running if name in names or None in names]
        for name in self._observers.keys() - wanted:
            self._observers.pop(name).stop()
        for name in wanted:
            if name not in self._observers and len(self._observers) < MAX_OBSERVERS:
                self._observe(self._manager.task(name))

    def _observe(self, task: Task) -> None:
        def tell(changes: list[FileChange]) -> None:
            for name, subscriber in list(self._subscribers):
                if name in (None, task.name):
                    subscriber(task.name, changes)

        frozen = self._manager.database.frozen(task)
        self._observers[task.name] = observer = Observer(task, frozen, self._running[task.name], tell)
        self._jobs.add(observer.job)
        observer.job.add_done_callback(self._jobs.discard)
