"""Points tasks at their repository's new place, when a command comes from there."""

import asyncio
import contextlib
import os

import msgspec

from agentguard.daemon.export import publish_branch
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.git.command import Git
from agentguard.git.repository import Repository, discover
from agentguard.protocol.control import Caller


def _is_home_of(task: Task, git: Git) -> bool:
    """Tell whether this repository has the task's last delivered commit, or, without one, its base."""
    commit = task.tip or (task.gate_state.trusted[0] if task.from_edits and task.gate_state.trusted else task.base)
    return bool(commit and git.commit(commit))


def _new_place(task: Task, frozen: TaskConfig, caller: Caller) -> Repository | None:
    old = publish_branch.find_user_repo_git(task, frozen)
    if task.scratch or (old and (not task.tip or _is_home_of(task, old))):
        return None
    try:
        here = discover(caller.cwd, caller.env, caller.umask, None)
    except AgentGuardError:
        return None
    is_new = here.common_dir != frozen.common_dir
    return here if is_new and (_is_home_of(task, here.git) or not (task.tip or task.base)) else None


async def follow(manager: TaskManager, name: str, caller: Caller) -> None:
    """If the task's repository is gone from its place and the caller stands in it, update all of its tasks."""
    database = manager.database
    task = manager.task(name)
    frozen = database.frozen(task)
    if not (here := await asyncio.to_thread(_new_place, task, frozen, caller)):
        return
    others = [one for one in manager.tasks() if one.repository == task.repository and one.name != name]
    for one in (task, *others):
        with contextlib.suppress(AgentGuardError):  # it was removed meanwhile
            async with manager.exclusive(one.name) as current:
                old = database.frozen(current)
                if current.name != name and not await asyncio.to_thread(_new_place, current, old, caller):
                    continue
                if os.path.isdir(current.opened):
                    await asyncio.to_thread(here.git.attempt, "worktree", "repair", current.opened)
                current.gate_state.worktree, current.repository = current.worktree, here.root
                database.save(current)
                hidden = [*old.hidden, here.common_dir]
                database.refreeze(current, msgspec.structs.replace(old, common_dir=here.common_dir, hidden=hidden))
