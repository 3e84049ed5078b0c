"""`rm` and `gc`. Neither discards work that exists nowhere else; only `rm --force` does."""

import asyncio
import contextlib
import datetime
import os
import sqlite3
from typing import Any

from agentguard.agents import arguments
from agentguard.daemon.export import merging, publish_branch, unsaved_work, worker_pool
from agentguard.daemon.operations import image_cleanup
from agentguard.daemon.operations.checkpoints import checkpoint_store_of
from agentguard.daemon.state import trash
from agentguard.daemon.state.lifecycle import Event, State
from agentguard.daemon.state.task import Task, now
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, WrongStateError
from agentguard.gate import branch
from agentguard.gate.ref_queries import Refs, RefSnapshot
from agentguard.git import mirror
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.images.store import ImageStore
from agentguard.sandbox.microvm import vmm
from agentguard.util.durations import seconds


def _only_here(task: Task, frozen: TaskConfig, refs: Refs | None = None) -> str | None:
    return unsaved_work.describe(task, frozen, checkpoint_store_of(task) if task.keeps_work else None, refs)


def _snapshot(tasks: list[Task], frozen: TaskConfig) -> Refs | None:
    """Look at the refs of the tasks' repository. If that fails, each task meets the error by itself."""
    states = [task.gate_state for task in tasks]
    commits = [*(str(task.tip) for task in tasks), *(state.squashed[1] for state in states if state.squashed)]
    with contextlib.suppress(AgentGuardError):
        user = publish_branch.user_repo_git(tasks[0], frozen)
        return RefSnapshot(user, commits, {ref for state in states for ref in state.pushed})
    return None


def _reason_to_keep(task: Task, frozen: TaskConfig, refs: Refs | None) -> str | None:
    if work := _only_here(task, frozen, refs):
        return work
    if merging.is_unsettled(task):
        return "a merge of it was cut short"
    if task.tip and not unsaved_work.merged_tip(task, refs or Refs(publish_branch.user_repo_git(task, frozen))):
        return "its branch is not merged"
    return _kept_conversation(task, frozen)


def _kept_conversation(task: Task, frozen: TaskConfig) -> str | None:
    """Say until when an agent's conversation is kept, unless that is over."""
    agent = frozen.policy.agent
    has_one = task.keeps_work and agent.resume and arguments.is_agent(agent, frozen.command)
    if not has_one or not task.ended or not agent.keep_conversation:
        return None
    until = task.ended + datetime.timedelta(seconds=min(seconds(agent.keep_conversation), 1e10))
    shown = f"{until.astimezone():%Y-%m-%d %H:%M}"
    return f"its conversation is kept until {shown} (agent.keep_conversation)" if now() < until else None


def _tidy_repository(task: Task, frozen: TaskConfig, with_branch: bool, refs: Refs | None) -> bool:
    """Remove the task's opened worktree, and its branch if that is merged. Return whether the branch stays."""
    if not (user := publish_branch.find_user_repo_git(task, frozen)):
        return False
    if os.path.isdir(task.opened):
        user.attempt("worktree", "remove", "--force", task.opened)
    if merged := unsaved_work.merged_tip(task, refs or Refs(user)):
        branch.delete(user, task.branch_name, merged)
    elif with_branch and task.tip and not task.gate_state.user_commits:
        branch.delete(user, task.branch_name, task.tip)
    return bool(user.commit(f"refs/heads/{task.branch_name}"))


class Cleanup:
    """Removes tasks and unused mirrors."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._database = manager.database

    async def remove(self, name: str, *, force: bool, with_branch: bool = False) -> Task:
        """Remove a task, and its branch if that is merged. The returned record names the branch only if it stays."""
        with worker_pool.current().removing(self._manager.task(name)) if force else contextlib.nullcontext():
            return await self._check_and_remove(name, force=force, with_branch=force and with_branch)

    async def _check_and_remove(self, name: str, *, force: bool, with_branch: bool) -> Task:
        if force and self._manager.runner(name) and (stopped := await self._manager.stop(name)).scratch:
            return stopped
        async with self._manager.exclusive(name) as task:
            if self._manager.runner(name):
                raise WrongStateError(f"{name} is {State.RUNNING}.", f"Stop it first: agentguard stop {name}")
            frozen = self._database.frozen(task)
            with contextlib.suppress(*[AgentGuardError] if force else []):
                await self._manager.recover_merge(task, roll_back=True)
            if not force and (work := await asyncio.to_thread(_only_here, task, frozen)):
                raise AgentGuardError(
                    f"{name} has work that exists nowhere else: {work}.",
                    f"See `agentguard show {name}`. To discard it: agentguard rm --force {name}",
                )
            if not force:  # with it, an engine that does not answer is asked again later
                await self._remove_volumes(task)
            await self._remove(task, frozen, with_branch=with_branch)
            if CAPABILITIES[task.backend].has_engine:
                await self._manager.backend.volumes_removed()
            return task

    async def _remove_volumes(self, task: Task) -> None:
        if containers := self._manager.backend.containers:
            try:
                await containers.remove(task.storage)
            except AgentGuardError as failure:
                later = f"Or leave its volumes for a later `agentguard gc`: agentguard rm --force {task.name}"
                raise AgentGuardError(failure.message, f"{failure.fix} {later}") from None

    async def _remove(
        self, task: Task, frozen: TaskConfig, refs: Refs | None = None, *, with_branch: bool = False
    ) -> None:
        if task.branch and not await asyncio.to_thread(_tidy_repository, task, frozen, with_branch, refs):
            task.branch = None
        task.gate_state.removing = True
        with contextlib.suppress(sqlite3.OperationalError):
            self._database.save(task)
        self._manager.trash.put(task.opened)
        try:
            self._manager.forget(task, Event.REMOVE)
        except sqlite3.OperationalError:
            # On a full disk, the record can go only once the files have.
            await self._manager.trash.emptied()
            self._manager.forget(task, Event.REMOVE)

    async def collect(self, *, dry_run: bool) -> dict[str, Any]:
        """Remove the tasks that are merged or empty, and the mirrors that nothing has used for long."""
        manager = self._manager
        removed: list[dict[str, Any]] = []
        kept = []
        tasks = manager.tasks()
        # First, since deleting would slow it.
        sizes = await asyncio.to_thread(trash.disk_used_by, [task.directory for task in tasks])
        snapshots = await self._snapshots(tasks)
        for listed, size in zip(tasks, sizes, strict=True):
            try:
                reason = await self._collect_one(listed.name, snapshots, dry_run=dry_run)
            except AgentGuardError as failure:
                if not self._database.find(listed.name):
                    continue  # removed meanwhile
                reason = f"it cannot be checked or removed: {' '.join(failure.message.split()).rstrip('.')}"
            if reason:
                kept.append({"name": listed.name, "bytes": size, "reason": reason})
            else:
                removed.append({"name": listed.name, "bytes": size})
        images = image_cleanup.collect(manager, {one["name"] for one in removed}, dry_run=dry_run)
        if not dry_run:
            await manager.spares.drop()
            manager.trash.put(vmm.snapshot_directory(manager.data_dir))
            await asyncio.to_thread(mirror.drop_unused, manager.mirrors)
            await manager.trash.emptied()
        failures = []
        if not dry_run and (containers := manager.backend.containers):
            failures = await containers.collect(ImageStore(manager.data_dir).digests())
        mirrors, total = await asyncio.to_thread(trash.disk_used_by, [manager.mirrors, manager.data_dir])
        outcome = {"removed": removed, "kept": kept, "images": images, "mirror_bytes": mirrors, "total_bytes": total}
        return {**outcome, "engine_errors": failures} if failures else outcome

    async def _snapshots(self, tasks: list[Task]) -> dict[str, Refs | None]:
        """Look at each repository's refs once, for all its tasks. The keys are the common directories."""
        together: dict[str, tuple[list[Task], TaskConfig]] = {}
        for task in tasks:
            if task.tip and self._database.find(task.name):
                frozen = self._database.frozen(task)
                together.setdefault(frozen.common_dir, ([], frozen))[0].append(task)
                await asyncio.sleep(0)
        return {place: await asyncio.to_thread(_snapshot, *its) for place, its in together.items()}

    async def _collect_one(self, name: str, snapshots: dict[str, Refs | None], *, dry_run: bool) -> str | None:
        """Remove a task if that loses nothing. Otherwise return the reason to keep it."""
        if self._manager.runner(name):
            return "it is running"
        async with self._manager.exclusive(name) as task:
            if self._manager.runner(name):
                return "it is running"
            frozen = self._database.frozen(task)
            refs = snapshots.get(frozen.common_dir)
            if (reason := await asyncio.to_thread(_reason_to_keep, task, frozen, refs)) or dry_run:
                return reason
            # The user may have moved a branch since the snapshot. `_tidy_repository` too asks again.
            refs = refs and refs.current()
            if refs and (reason := await asyncio.to_thread(unsaved_work.unreachable_commits, task, refs)):
                return reason
            await self._remove_volumes(task)
            await self._remove(task, frozen, refs)
            return None
