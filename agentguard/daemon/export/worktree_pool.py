"""Spares: worktrees checked out ahead of time for the recently used repositories. No command has ever run in one."""

import asyncio
import contextlib
import dataclasses
import os
import time
from typing import Any, NamedTuple

from agentguard.daemon.planning.sandbox_request import Carried, bare_sandbox, describe_workspace, mount_request
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.state.trash import Trash, disk_used
from agentguard.errors import AgentGuardError
from agentguard.git import mirror
from agentguard.git.command import run_cancellable
from agentguard.git.repository import Repository
from agentguard.protocol import guest_messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.base import Backend
from agentguard.sandbox.capabilities import CAPABILITIES

MAX_REPOSITORIES = 3
MAX_SPARES = 8  # of one repository
LARGE_INDEX_BYTES = 100_000  # about a thousand files; fewer are checked out in a few hundredths of a second

_ROOM_BYTES = 5 * 1024**3
_SHARE = 0.1  # of the free space, which all spares together may take if a repository has more than one
_AFTER_SECONDS = 1  # the task that has just started comes first
_DEMAND_SECONDS = 4 * 86400  # longer than a weekend


class _Spare(NamedTuple):
    directory: str
    base: str
    begun: int
    recipe: object
    size: int


@dataclasses.dataclass
class _Spares:
    """One repository's spares, and how many its tasks have needed."""

    ready: list[_Spare] = dataclasses.field(default_factory=list)  # the newest last
    owed: int = 0  # starts that no new spare has made up for yet
    needed_at: dict[int, float] = dataclasses.field(default_factory=dict)  # when so many were last owed
    # Kept while they are being made. With an earlier one's refs, the mirror would be taken back.
    last_start: tuple[Task, TaskConfig, Repository, Carried] | None = None
    making: "asyncio.Task[None] | None" = None
    expiry: asyncio.TimerHandle | None = None

    def count_start(self, now: float) -> None:
        self.owed = min(self.owed + 1, MAX_SPARES)
        self.needed_at[self.owed] = now

    def wanted(self, now: float) -> int:
        return max((count for count, at in self.needed_at.items() if now - at < _DEMAND_SECONDS), default=1)


def has_room(disk: os.statvfs_result, used: int, size: int | None) -> bool:
    """Tell whether another spare may be made. `size` is that of the repository's last one, if it has any."""
    free = disk.f_bavail * disk.f_frsize
    if size is None:
        return free > _ROOM_BYTES
    return free - size > _ROOM_BYTES and used + size <= _SHARE * free and disk.f_favail >= disk.f_files // 4


def _is_slow_to_make(repository: Repository, carried: Carried) -> bool:
    with contextlib.suppress(OSError):
        index = os.path.getsize(os.path.join(repository.common_dir, "index"))
        return index >= LARGE_INDEX_BYTES or any(map(os.path.isdir, carried.sources.values()))
    return False


def _recipe(frozen: TaskConfig) -> object:
    """Return the settings besides the commit that affect what a checkout writes."""
    return frozen.umask, frozen.image, {name: text for name, text in frozen.git_files.items() if name != "info/exclude"}


class WorktreePool:
    """Makes spares in the background and hands them to new jail tasks."""

    def __init__(self, data_dir: str, mirrors: str, backend: Backend, trash: Trash) -> None:
        self._data_dir, self._directory = data_dir, os.path.join(data_dir, "spares")
        self._mirrors, self._backend, self._trash = mirrors, backend, trash
        self._repositories: dict[str, _Spares] = {}  # by the checkout's path, the most recently used last
        self._jobs: set[asyncio.Task[None]] = set()
        trash.put(self._directory)
        trash.put(os.path.join(data_dir, "ahead"))  # which 0.1.0 leaves if it is killed

    def take(self, task: Task, frozen: TaskConfig, repository: Repository, carried: Carried) -> tuple[str, int] | None:
        """Move a matching spare into the task's storage. Return its commit and a time before its checkout, or None."""
        if not CAPABILITIES[task.backend].worktree_on_host or not task.base:
            return None
        if task.repository not in self._repositories and not _is_slow_to_make(repository, carried):
            return None
        self._repositories[task.repository] = spares = self._repositories.pop(task.repository, None) or _Spares()
        for place in list(self._repositories)[:-MAX_REPOSITORIES]:
            self._forget(place)
        spares.count_start(time.time())
        while spares.ready:
            spare = spares.ready.pop()
            try:
                if spare.recipe == _recipe(frozen):
                    os.makedirs(task.storage, 0o700, exist_ok=True)
                    os.rename(os.path.join(spare.directory, "sandbox/worktree"), os.path.join(task.storage, "worktree"))
                    return spare.base, spare.begun
            except OSError:
                continue
            finally:
                self._trash.put(spare.directory)
        return None

    def replace(self, task: Task, frozen: TaskConfig, repository: Repository, carried: Carried) -> None:
        """Start making as many spares as the repository's tasks have lately needed at once, one after another."""
        spares = self._repositories.get(task.repository)
        if not (spares and CAPABILITIES[task.backend].worktree_on_host and _is_slow_to_make(repository, carried)):
            return
        if spares.expiry:
            spares.expiry.cancel()
        spares.expiry = asyncio.get_running_loop().call_later(_DEMAND_SECONDS, self._keep, spares, 1)
        spares.last_start = task, frozen, repository, carried
        if not spares.making or spares.making.done():
            spares.making = job = asyncio.create_task(self._fill(spares))
            self._jobs.add(job)
            job.add_done_callback(self._jobs.discard)

    async def _fill(self, spares: _Spares) -> None:
        await asyncio.sleep(_AFTER_SECONDS)
        with contextlib.suppress(AgentGuardError, ChannelClosedError, OSError):
            while spares.last_start and len(spares.ready) < spares.wanted(time.time()) and self._has_room_for(spares):
                spare = await self._make(*spares.last_start)
                spares.ready.append(spare)
                spares.owed = max(spares.owed - 1, 0)
        spares.owed, spares.last_start = 0, None

    def _has_room_for(self, spares: _Spares) -> bool:
        used = sum(spare.size for one in self._repositories.values() for spare in one.ready)
        return has_room(os.statvfs(self._data_dir), used, spares.ready[-1].size if spares.ready else None)

    async def _make(self, task: Task, frozen: TaskConfig, repository: Repository, carried: Carried) -> _Spare:
        directory, begun = os.path.join(self._directory, os.urandom(8).hex()), int(time.time())
        history = os.path.join(directory, "history")
        needs = mount_request(task, frozen, copied=carried.sources)
        needs = dataclasses.replace(needs, storage=f"{directory}/sandbox", history=history)
        with contextlib.ExitStack() as undo:
            undo.callback(self._trash.put, directory)
            await run_cancellable(lambda: mirror.link_history(self._mirrors, repository, history))
            async with bare_sandbox(self._backend, needs) as (sandbox, mounts):
                workspace: dict[str, Any] = describe_workspace(task, frozen, mounts.home) | {"base": repository.base}
                request = {"workspace": workspace, "umask": frozen.umask, "carry": carried.orders}
                sandbox.channel.send_message({"op": "spare", "keep_free": _ROOM_BYTES, **request})
                await guest_messages.expect(sandbox.channel, guest_messages.Prepared)
            size = await asyncio.to_thread(disk_used, needs.storage)
            self._trash.put(history)
            undo.pop_all()
        return _Spare(directory, workspace["base"], begun, _recipe(frozen), size)

    def _keep(self, spares: _Spares, count: int) -> None:
        """Delete all but the newest `count`."""
        while len(spares.ready) > count:
            self._trash.put(spares.ready.pop(0).directory)

    def _forget(self, place: str) -> None:
        if spares := self._repositories.pop(place, None):
            if spares.making:
                spares.making.cancel()
            if spares.expiry:
                spares.expiry.cancel()
            self._keep(spares, 0)

    async def drop(self) -> None:
        """Delete all spares, including those being made."""
        for place in list(self._repositories):
            self._forget(place)
        if self._jobs:
            await asyncio.wait(self._jobs)
        if not self._repositories:  # or a task has started meanwhile
            self._trash.put(self._directory)
