"""Implements `compare`."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from agentguard.daemon.export import publish_branch, receive
from agentguard.daemon.export.gate_rules import worker_for
from agentguard.daemon.operations import live_branch
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager

MAX_FILES = 1000  # of each task


async def compare(manager: TaskManager, names: list[str], refresh: Callable[[], Awaitable[None]]) -> list[Any]:
    """Return each task's record, with `files`: the lines added and deleted in each file of its branch."""
    files = {}
    for name in dict.fromkeys(manager.task(name).name for name in names):
        async with manager.exclusive(name) as task:
            await live_branch.update(manager, task, frozen := manager.database.frozen(task))
            async with receive.branch_lock(task):
                files[name] = await asyncio.to_thread(_files, task, frozen)
    await refresh()
    return [{**manager.task(name).public(), "files": changed} for name, changed in files.items()]


def _files(task: Task, frozen: TaskConfig) -> dict[str, dict[str, Any]]:
    """Count the changed lines of each file, and tell whether it is `new`. A binary or large one has None."""
    if not (vetted := task.gate_state.vetted):
        return {}
    with worker_for(task, frozen) as worker:
        store = publish_branch.vetted_store_of(task, publish_branch.user_repo_git(task, frozen), worker)
    command = ("-c", "core.bigFileThreshold=2m", "diff-tree", "-r", "-z", "--no-renames", "--numstat")
    rows = itertools.islice(store.git.fields(*command, task.gate_state.start, vetted), MAX_FILES)
    listing = ("diff-tree", "-r", "-z", "--no-renames", "--name-only", "--diff-filter=A")
    new = set(itertools.islice(store.git.fields(*listing, task.gate_state.start, vetted), MAX_FILES))
    return {
        path: {
            "insertions": None if added == "-" else int(added),
            "deletions": None if added == "-" else int(deleted),
            "new": path in new,
        }
        for added, deleted, path in (row.split("\t", 2) for row in rows)
    }
