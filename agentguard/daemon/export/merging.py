"""Merges or applies a task's branch in the user's checkout, and recovers an interrupted merge. All calls block."""

import os
import shutil
from typing import Any

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import gate_of, worker_for
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.gate import checkout_update
from agentguard.gate.merge import Merger
from agentguard.gate.merge_selection import Selector, Work
from agentguard.gate.merge_tree import TreeMerger
from agentguard.gate.vetted_store import VettedStore
from agentguard.git.mirror import history_refs
from agentguard.git.repository import Repository, discover, user_git
from agentguard.git.temp_repo import JOURNAL
from agentguard.protocol.control import Caller


def _directory(task: Task) -> str:
    return os.path.join(task.directory, "merge")


def is_unsettled(task: Task) -> bool:
    """Tell whether a merge of the task has left its journal."""
    return os.path.exists(os.path.join(_directory(task), JOURNAL))


def _target(task: Task, frozen: TaskConfig, caller: Caller) -> Repository:
    """Find the checkout that the user stands in, if it is one of the task's repository; else the task's own."""
    try:
        here = discover(caller.cwd, caller.env, caller.umask, None)
        # Not the worktree in which the user is only reading the branch.
        reading = here.root == task.opened or here.base_ref == f"refs/heads/{task.branch_name}"
        if here.common_dir == frozen.common_dir and not reading:
            return here
    except AgentGuardError:
        pass
    return discover(publish_branch.user_repo_git(task, frozen).directory, caller.env, caller.umask, None)


def merge(task: Task, frozen: TaskConfig, caller: Caller, how: str) -> dict[str, Any]:
    """Bring the task's branch into the user's checkout, and return the outcome.

    `how` is merge, squash or apply. The caller saves the task, and then calls `finish`.
    """
    target, gate_state = _target(task, frozen, caller), task.gate_state
    user = target.git
    tip = publish_branch.branch_tip(task, user)
    assert gate_state.vetted is not None
    work = Work(
        tip=tip,
        start=gate_state.start,
        base=task.base,
        base_ref=frozen.base_ref,
        trusted=gate_state.trusted,
        from_edits=task.from_edits,
        taken=gate_state.taken,
        taken_start=gate_state.taken_start,
        began=int(task.created.timestamp()),
        refs_at_start={} if gate_state.synced else history_refs(task.history),
    )
    started = target
    if frozen.base_ref and frozen.base_ref != target.base_ref:
        started = discover(target.root, caller.env, caller.umask, None, frozen.base_ref)
    with worker_for(task, frozen) as worker:
        gate, store = gate_of(task, frozen, user, worker), publish_branch.vetted_store_of(task, user, worker)
        with checkout_update.workspace(user, _directory(task), store.directory, store.history) as scratch:
            selector = Selector(TreeMerger(scratch, gate.merge_with_libgit2), work, target, started)
            merger = Merger(selector, task.name, task.branch_name, gate_state.vetted, gate)
            merged = merger.apply() if how == "apply" else merger.merge(squash=how == "squash")
    outcome = {**merged._asdict(), "checkout": target.root, "into": target.base_ref, "tip": tip, "start": work.start}
    _note(task, outcome)
    return outcome


def _note(task: Task, outcome: dict[str, Any]) -> None:
    task.gate_state.taken, task.gate_state.taken_start = outcome["tip"], outcome["start"]
    if outcome["head"] and outcome["copied"]:
        task.gate_state.squashed = (outcome["tip"], outcome["head"])


def settle(task: Task, frozen: TaskConfig, *, roll_back: bool) -> dict[str, Any] | None:
    """Return the outcome of an interrupted merge that git did complete. With `roll_back`, undo an incomplete one."""
    if not (journal := checkout_update.interrupted(directory := _directory(task))):
        return None
    if not os.path.isdir(journal.checkout):
        finish(task)
        return None
    user = user_git(frozen.env, journal.checkout, frozen.umask)
    store = VettedStore(user, task.vetted_store, task.history)
    with checkout_update.workspace(user, directory, store.directory, store.history) as scratch:
        if checkout_update.is_complete(scratch, journal):
            _note(task, journal.record)
            return journal.record
        if roll_back:
            checkout_update.roll_back(scratch, journal)
    return None


def finish(task: Task) -> None:
    """Delete a merge's journal and temporary repository."""
    checkout_update.finish(_directory(task))
    shutil.rmtree(_directory(task), ignore_errors=True)
