"""Spares: a worktree checked out ahead of time for each recently used repository. No command has ever run in one."""

import asyncio
import contextlib
import dataclasses
import os
import time
from typing import Any, NamedTuple

from agentguard.daemon.planning.sandbox_request import Carried, bare_sandbox, describe_workspace, mount_request
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.state.trash import Trash
from agentguard.errors import AgentGuardError
from agentguard.git import mirror
from agentguard.git.command import run_cancellable
from agentguard.git.repository import Repository
from agentguard.protocol import guest_messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.base import Backend
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.util.statvfs import free_bytes

MAX_SPARES = 3
LARGE_INDEX_BYTES = 100_000  # about a thousand files; fewer are checked out in a few hundredths of a second

_ROOM_BYTES = 5 * 1024**3
_AFTER_SECONDS = 1  # the task that has just started comes first


class _Spare(NamedTuple):
    directory: str
    base: str
    begun: int
    recipe: object


def _recipe(frozen: TaskConfig) -> object:
    """Return the settings besides the commit that affect what a checkout writes."""
    return frozen.umask, {name: text for name, text in frozen.git_files.items() if name != "info/exclude"}


class WorktreePool:
    """Makes spares in the background and hands them to new jail tasks."""

    def __init__(self, data_dir: str, mirrors: str, backend: Backend, trash: Trash) -> None:
        self._data_dir, self._directory = data_dir, os.path.join(data_dir, "spares")
        self._mirrors, self._backend, self._trash = mirrors, backend, trash
        self._ready: dict[str, _Spare] = {}  # by the checkout's path, the newest last
        self._making: dict[str, asyncio.Task[None]] = {}
        trash.put(self._directory)
        trash.put(os.path.join(data_dir, "ahead"))  # which 0.1.0 leaves if it is killed

    def take(self, task: Task, frozen: TaskConfig) -> tuple[str, int] | None:
        """Move a matching spare into the task's storage. Return its commit and a time before its checkout, or None."""
        if not CAPABILITIES[task.backend].worktree_on_host or not (spare := self._ready.pop(task.repository, None)):
            return None
        try:
            if spare.recipe != _recipe(frozen) or not task.base:
                return None
            os.makedirs(task.storage, 0o700, exist_ok=True)
            os.rename(os.path.join(spare.directory, "sandbox/worktree"), os.path.join(task.storage, "worktree"))
        except OSError:
            return None
        finally:
            self._trash.put(spare.directory)
        return spare.base, spare.begun

    def replace(self, task: Task, frozen: TaskConfig, repository: Repository, carried: Carried) -> None:
        """Start making the repository's next spare, if it has many files or a carried directory."""
        place = task.repository
        if not CAPABILITIES[task.backend].worktree_on_host or place in self._ready or place in self._making:
            return
        with contextlib.suppress(OSError):
            index = os.path.getsize(os.path.join(repository.common_dir, "index"))
            large = index >= LARGE_INDEX_BYTES or any(map(os.path.isdir, carried.sources.values()))
            if large and free_bytes(self._data_dir) > _ROOM_BYTES:
                self._making[place] = job = asyncio.create_task(self._make(task, frozen, repository, carried))
                job.add_done_callback(lambda _: self._making.pop(place))

    async def _make(self, task: Task, frozen: TaskConfig, repository: Repository, carried: Carried) -> None:
        await asyncio.sleep(_AFTER_SECONDS)
        directory, begun = os.path.join(self._directory, os.urandom(8).hex()), int(time.time())
        history = os.path.join(directory, "history")
        needs = mount_request(task, frozen, copied=carried.sources)
        needs = dataclasses.replace(needs, storage=f"{directory}/sandbox", history=history)
        with contextlib.ExitStack() as undo, contextlib.suppress(AgentGuardError, ChannelClosedError, OSError):
            undo.callback(self._trash.put, directory)
            await run_cancellable(lambda: mirror.link_history(self._mirrors, repository, history))
            async with bare_sandbox(self._backend, needs) as (sandbox, mounts):
                workspace: dict[str, Any] = describe_workspace(task, frozen, mounts.home) | {"base": repository.base}
                request = {"workspace": workspace, "umask": frozen.umask, "carry": carried.orders}
                sandbox.channel.send_message({"op": "spare", "keep_free": _ROOM_BYTES, **request})
                await guest_messages.expect(sandbox.channel, guest_messages.Prepared)
            self._trash.put(history)
            self._ready[task.repository] = _Spare(directory, workspace["base"], begun, _recipe(frozen))
            undo.pop_all()
        for place in list(self._ready)[:-MAX_SPARES]:
            self._trash.put(self._ready.pop(place).directory)

    async def drop(self) -> None:
        """Delete all spares, including those being made."""
        if jobs := list(self._making.values()):
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)
        self._ready.clear()
        self._trash.put(self._directory)
