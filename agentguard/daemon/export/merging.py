"""Merges or applies a task's branch in the user's checkout, and recovers an interrupted merge. All calls block."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import gate_of, worker_for
from agentguard.daemon.state.task import CheckedWork, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError, WrongStateError
from agentguard.gate import checkout_update
from agentguard.gate.branch import short_name
from agentguard.gate.merge import Merger
from agentguard.gate.merge_selection import Selector, Work
from agentguard.gate.merge_tree import TreeMerger
from agentguard.gate.vetted_store import VettedStore
from agentguard.git.command import lines
from agentguard.git.mirror import history_refs
from agentguard.git.repository import Repository, discover, user_git
from agentguard.git.temp_repo import JOURNAL, TempRepo, temp_repo
from agentguard.protocol import review_requests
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


@contextlib.contextmanager
def _merger(
    task: Task, frozen: TaskConfig, caller: Caller, target: Repository, checked: CheckedWork | None = None
) -> Iterator[Merger]:
    """Yield a Merger for the task's branch as it is, or as it was when it was checked."""
    user, gate_state = target.git, task.gate_state
    tip = publish_branch.branch_tip(task, user)
    assert gate_state.vetted is not None
    work = Work(
        tip=checked.tip if checked else tip,
        start=checked.start if checked else gate_state.start,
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
            yield Merger(selector, task.name, task.branch_name, checked.vetted if checked else gate_state.vetted, gate)


def merge(task: Task, frozen: TaskConfig, request: review_requests.Merge) -> dict[str, Any]:
    """Bring the task's branch into the user's checkout, and return the outcome.

    The caller saves the task, and then calls `finish`.
    """
    checked = task.gate_state.checked if request.checked else None
    if request.checked and (not checked or checked.tree != request.checked or request.how == "apply"):
        raise WrongStateError(
            f"that is not a merge of {task.name} that has just passed its check.",
            f"agentguard merge --check {task.name}",
        )
    with _merger(task, frozen, request.caller, _target(task, frozen, request.caller), checked) as merger:
        if request.how == "apply":
            merged = merger.apply()
        else:
            merged = merger.merge(squash=request.how == "squash", message=request.message, checked=request.checked)
    target, work = merger.selector.target, merger.selector.work
    if merged.head and frozen.base_ref and frozen.base_ref not in (target.base_ref, _upstream_name(target)):
        notice = f"The task began on {short_name(frozen.base_ref)}, not on {short_name(target.base_ref)}."
        merged = merged._replace(notices=[*merged.notices, notice])
    place = {"checkout": target.root, "into": target.base_ref}
    _note(task, outcome := {**merged._asdict(), **place, "tip": work.tip, "start": work.start})
    return outcome


def _upstream_name(target: Repository) -> str:
    return (
        target.git.attempt("rev-parse", "--symbolic-full-name", "@{upstream}").stdout.decode(errors="replace").strip()
    )


class Preview(NamedTuple):
    """What merging a task's branch would give."""

    target: Repository
    head: str | None
    tip: str
    conflicts: list[str]
    work: CheckedWork | None  # None if it conflicts
    commit: str | None = None  # of that tree, on top of `head`


def preview(
    task: Task, frozen: TaskConfig, caller: Caller, onto: str | None = None, pack: IO[bytes] | None = None
) -> Preview:
    """Work out a merge into the revision `onto`, or else into HEAD, and change nothing.

    `pack` gets the objects that the result adds. With `onto`, a task that has changed nothing gives that tree.
    """
    target = _target(task, frozen, caller)
    if onto and not target.git.commit(onto):
        raise AgentGuardError(f"the repository has no commit {onto}.", "Name a branch, a tag or a commit.")
    target = discover(target.root, caller.env, caller.umask, onto) if onto else target
    if onto and (head := target.base) and not task.branch:
        with temp_repo(target.git, task.directory) as scratch:
            work = CheckedWork(head, head, tree := scratch.tree(head), tree)
            return Preview(target, head, head, [], work, _packed(scratch, task, tree, head, pack) if pack else None)
    return _preview_branch(task, frozen, caller, target, target.base if onto else None, pack)


def _preview_branch(
    task: Task, frozen: TaskConfig, caller: Caller, target: Repository, onto: str | None, pack: IO[bytes] | None
) -> Preview:
    with _merger(task, frozen, caller, target) as merger:
        head, incoming = merger.preview(onto)
        scratch, work = merger.selector.scratch, merger.selector.work
        if not incoming.tree:
            return Preview(target, head, work.tip, incoming.conflicts, None)
        commit = _packed(scratch, task, incoming.tree, head, pack) if pack else None
        result = CheckedWork(work.tip, merger.vetted, work.start, incoming.tree)
        return Preview(target, head, work.tip, [], result, commit)


def _packed(scratch: TempRepo, task: Task, tree: str, head: str | None, pack: IO[bytes]) -> str:
    """Commit a tree on top of `head`, write the new objects to `pack`, and return the commit."""
    commit = scratch.commit(tree, [head], f"Check branch '{task.branch_name}'\n")
    revisions = lines([commit, *([f"^{head}"] if head else [])])
    scratch.git.run("pack-objects", "--revs", "--stdout", "--quiet", stdin=revisions, stdout=pack)
    return commit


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
