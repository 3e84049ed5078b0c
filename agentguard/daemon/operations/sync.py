"""Implements `sync`, which brings the user's newer commits into a task. A resume does part of that too."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Any

from agentguard.daemon.export import publish_branch, receive, user_commits
from agentguard.daemon.operations import guest_client, relocation
from agentguard.daemon.operations.checkpoints import FOLDER_PREFIX
from agentguard.daemon.operations.guest_client import guest_of
from agentguard.daemon.runners.startup import Startup
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.gate.branch import USER_REMOTE
from agentguard.git import lfs, mirror
from agentguard.git.command import lines
from agentguard.git.repository import Repository, discover
from agentguard.protocol import guest_messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.control import Caller, StartRequest

_ANY = "*"  # as a ref's old value: move it wherever it is


async def sync(manager: TaskManager, name: str, caller: Caller, others: Sequence[str] = ()) -> dict[str, Any]:
    """Update a task's refs from the user's repository. Return those that were updated, and those that were kept."""
    await relocation.follow(manager, name, caller)
    async with manager.exclusive(name) as task:
        if task.scratch:
            raise AgentGuardError(f"{name} has no repository.", "Give its Sandbox one.")
        frozen = manager.database.frozen(task)
        repository = await _copy_objects(manager, task, frozen, caller)
        gate_state, known = task.gate_state, mirror.history_refs(task.history)
        old = known | gate_state.unsynced
        moved = {ref: (old.get(ref), oid) for ref, oid in repository.refs.items() if old.get(ref) != oid}
        kept = await _move_refs(manager, task, frozen, moved) if moved else []
        mirror.write_refs(task.history, known | dict(repository.refs))
        gate_state.unsynced = {ref: moved[ref][0] for ref in kept if ref in moved}
        manager.database.save(task)
        updated = sorted(moved.keys() - set(kept))
        if tip := await asyncio.to_thread(_moved_branch, task, frozen):
            updated.append(await _give_branch(manager, task, frozen, repository, tip))
        given: dict[str, tuple[str | None, str]] = {}
        for other in map(manager.task, others):
            tip = await asyncio.to_thread(_copy_branch, task, repository, other, manager.database.frozen(other))
            given[f"refs/remotes/{USER_REMOTE}/{other.branch_name}"] = _ANY, tip
        kept += await _move_refs(manager, task, frozen, given) if given else []
        return {"updated": [*updated, *(ref for ref in given if ref not in kept)], "kept": kept}


def _copy_branch(task: Task, repository: Repository, other: Task, other_frozen: TaskConfig) -> str:
    """Copy another task's branch into a task's history, and return its tip.

    Its commits do not become trusted: if the task builds on them, the gate checks them as its own.
    """
    if other_frozen.common_dir != repository.common_dir:
        raise AgentGuardError(f"{other.name} is of another repository than {task.name}.", "Name a task of the same.")
    tip, user = publish_branch.branch_tip(other, repository.git), repository.git
    beneath = user.types(filter(None, (task.base, *task.gate_state.trusted)))
    revisions = lines([tip, *(f"^{oid}" for oid in beneath)])
    mirror.write_pack(os.path.join(task.history, "objects/pack"), user, ("--revs",), revisions)
    lfs.link_large_files(repository, user.own(task.history), tip)
    return tip


async def resume(manager: TaskManager, name: str, request: StartRequest) -> Startup:
    """Reopen a task, which goes on from whatever the user has committed on its branch."""
    await relocation.follow(manager, name, request)
    notices = []
    async with manager.exclusive(name) as task:
        frozen = manager.database.frozen(task)
        if not manager.runner(name) and (tip := await asyncio.to_thread(_moved_branch, task, frozen)):
            repository = await _copy_objects(manager, task, frozen, request)
            ref = await _give_branch(manager, task, frozen, repository, tip)
            notices.append(
                f"It goes on from {task.branch_name} as you have left it."
                if ref.startswith("refs/heads/")
                else f"Your commits on its branch are not in its worktree. It can merge {ref.split('/', 2)[2]}."
            )
    startup = await manager.reopen(name, request)
    startup.task.add_run_notices(*notices)
    return startup


async def give_user_commits(manager: TaskManager, task: Task, frozen: TaskConfig, *, check_out: bool) -> bool:
    """Give a running task what the user has committed on its branch. Return whether there was any such commit.

    With `check_out`, its worktree is fast-forwarded too, where git can do that. The caller holds the task's lock.
    """
    if not (tip := await asyncio.to_thread(_moved_branch, task, frozen)):
        return False
    directory = publish_branch.user_repo_git(task, frozen).directory
    repository = await asyncio.to_thread(discover, directory, frozen.env, frozen.umask, None, frozen.base_ref)
    if task.state != State.RUNNING:
        return False
    await _give_branch(manager, task, frozen, repository, tip)
    if check_out and task.state == State.RUNNING:
        with contextlib.suppress(ChannelClosedError, TimeoutError):
            async with (
                guest_of(manager, task, frozen) as ask,
                ask(op="fast-forward", tip=tip, umask=frozen.umask) as frames,
            ):
                await guest_messages.expect(frames, guest_messages.Prepared)
    return True


def _moved_branch(task: Task, frozen: TaskConfig) -> str | None:
    """Return the branch's tip, if that is not the task's own."""
    user = publish_branch.find_user_repo_git(task, frozen) if task.gate_state.vetted else None
    tip = user.commit(f"refs/heads/{task.branch_name}") if user else None
    if not user or not tip or tip == task.gate_state.vetted:
        return None
    # A merge commit of agentguard's own, with nothing of the user's in it.
    is_same = tip == task.tip and not user.attempt("diff-tree", "--quiet", tip, str(task.gate_state.vetted)).returncode
    return None if is_same else tip


async def _copy_objects(manager: TaskManager, task: Task, frozen: TaskConfig, caller: Caller) -> Repository:
    def copy() -> Repository:
        directory = publish_branch.user_repo_git(task, frozen).directory
        repository = discover(directory, caller.env, caller.umask, None, frozen.base_ref)
        mirror.link_objects(manager.mirrors, repository, task.history)
        for tip in set(repository.trusted).difference(task.gate_state.trusted, [task.base]):
            lfs.link_large_files(repository, repository.git.own(task.history), tip)
            task.gate_state.trusted.append(tip)
        return repository

    repository = await asyncio.to_thread(copy)
    task.gate_state.synced = True
    # Recorded before the guest can build on them, or the gate would take them for its work.
    manager.database.save(task)
    return repository


async def _give_branch(manager: TaskManager, task: Task, frozen: TaskConfig, repository: Repository, tip: str) -> str:
    """Move the task's own branch and files to `tip`, or, while it is busy, a remote ref. Return the ref."""
    os.mkdir(folder := os.path.join(task.history, FOLDER_PREFIX + os.urandom(4).hex()))
    try:
        async with receive.branch_lock(task):
            wanted = await asyncio.to_thread(user_commits.accept, task, frozen, repository, tip, f"{folder}/pack")
        manager.database.save(task)
        is_idle = (
            task.state == State.FINISHED and task.unfinished in (None, "sync") and not task.gate_state.needs_export
        )
        is_moved = wanted and is_idle and await _check_out(manager, task, frozen, tip, wanted, os.path.basename(folder))
    finally:
        manager.trash.put(folder)
    if not (wanted and is_moved):
        ref = f"refs/remotes/{USER_REMOTE}/{task.branch_name}"
        await _move_refs(manager, task, frozen, {ref: (_ANY, tip)})
        return ref
    task.left += [f"branch before-rewind-{str(task.gate_state.exported)[:8]}"] if wanted.discarded else []
    task.tip = task.gate_state.vetted = tip
    await asyncio.to_thread(publish_branch.publish, task, frozen, wanted.tip)
    manager.database.save(task)
    return f"refs/heads/{task.branch_name}"


async def _check_out(
    manager: TaskManager, task: Task, frozen: TaskConfig, head: str, wanted: user_commits.Checkout, folder: str
) -> bool:
    """Return False if the guest refuses, as it does where a file that no commit has is in the way.

    If this is cut short, the record still has the old branch, and so the next sync or resume does it again.
    """
    exported = [task.gate_state.exported]
    restore = {"operation": "sync", "tip": wanted.tip, "head": head, "replaces": exported, "folder": folder}
    restore |= {"keep": exported} if wanted.discarded else {}
    with contextlib.suppress(ChannelClosedError, TimeoutError):
        async with (
            guest_of(manager, task, frozen) as ask,
            ask(op="restore", changed=task.history, restore=restore, time=0, umask=frozen.umask) as frames,
        ):
            await guest_messages.expect(frames, guest_messages.Prepared)
            return True
    return False


async def _move_refs(
    manager: TaskManager, task: Task, frozen: TaskConfig, moved: dict[str, tuple[str | None, str]]
) -> list[str]:
    """Have the guest move refs. Return those that the task has moved itself, which stay as they are."""
    try:
        async with guest_of(manager, task, frozen) as ask, ask(op="sync", refs=moved, changed=task.history) as frames:
            return (await guest_messages.expect(frames, guest_messages.Synced)).kept
    except (ChannelClosedError, TimeoutError) as error:
        raise guest_client.failure(f"update the refs of {task.name}", error) from None
