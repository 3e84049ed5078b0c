"""Prepares to give a task the commits that the user has made on its branch. All of it blocks."""

import os
from typing import NamedTuple

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import gate_rules_of
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate import check
from agentguard.gate.cherry_pick import MADE_BY_AGENTGUARD, list_commits
from agentguard.gate.merge_tree import merge_trees
from agentguard.gate.trees import Trees, content_id
from agentguard.git import lfs, mirror
from agentguard.git.command import lines
from agentguard.git.repository import Repository
from agentguard.git.temp_repo import TempRepo, temp_repo
from agentguard.protocol import frames

_HELD_MESSAGE = f"{frames.LEFTOVER_SUBJECT}\n\n{MADE_BY_AGENTGUARD} of the task's held changes.\n"


class Checkout(NamedTuple):
    """The state that the task's worktree is to go on from."""

    tip: str  # the branch's tip, or a commit on top of it with the task's held changes
    discarded: bool  # the user's version of the branch lacks some of the task's work


def accept(task: Task, frozen: TaskConfig, repository: Repository, branch_tip: str) -> Checkout | None:
    """Copy the branch into the task's history, and have the gate pass what the user has put there.

    Return None if the user's commits conflict with the task's held changes.
    """
    quarantine, gate_state, user = publish_branch.quarantine_of(task, frozen), task.gate_state, repository.git
    assert gate_state.exported and gate_state.vetted
    with temp_repo(user, task.directory, quarantine.directory, quarantine.history) as scratch:
        tree, _ = merge_trees(scratch, gate_state.exported, branch_tip, since=gate_state.vetted)
        tip = (
            branch_tip
            if tree in (None, scratch.tree(branch_tip))
            else scratch.commit(str(tree), [branch_tip], _HELD_MESSAGE)
        )
        beneath = [oid for oid in (task.base, *gate_state.trusted) if oid]
        revisions = lines([tip, gate_state.exported, *(f"^{oid}" for oid in beneath)])
        mirror.write_pack(os.path.join(task.history, "objects/pack"), scratch.git, ("--revs",), revisions)
        lfs.link_large_files(repository, user.own(task.history), branch_tip)
        added = list_commits(scratch.git, [branch_tip], [gate_state.vetted, *beneath])
        _release(task, frozen, repository, branch_tip, [one.oid for one in added])
        # A commit of the task's that the user has amended is theirs too. A merge that agentguard made is not.
        own = [one.oid for one in added if not (one.is_automatic and scratch.git.is_ancestor(one.oid, str(task.tip)))]
        kept = [oid for oid in gate_state.user_commits if scratch.git.is_ancestor(oid, branch_tip)]
        gate_state.user_commits = list(dict.fromkeys([*kept, *own]))
        return Checkout(tip, _lacks_work(scratch, task, branch_tip)) if tree else None


def _release(task: Task, frozen: TaskConfig, repository: Repository, tip: str, commits: list[str]) -> None:
    """Mark what these commits have at protected paths as released, since it is the user's own."""
    quarantine = publish_branch.quarantine_of(task, frozen)
    trees = Trees(quarantine.directory)
    for path in check.check_commits(quarantine.git, tip, gate_rules_of(task, frozen, repository.git)).held:
        contents = [content_id(trees.file_at(trees.of_commit(oid), path)) for oid in (*commits, tip)]
        tasks_own = content_id(trees.file_at(trees.of_commit(task.gate_state.vetted), path))
        if not (contents := [one for one in contents if one != tasks_own]):
            continue  # it has become protected since it was delivered
        earlier = [one for one in task.gate_state.released.get(path, []) if one not in contents]
        task.gate_state.released[path] = [*earlier, *reversed(dict.fromkeys(reversed(contents)))]


def _lacks_work(scratch: TempRepo, task: Task, branch_tip: str) -> bool:
    vetted = str(task.gate_state.vetted)
    if scratch.git.is_ancestor(vetted, branch_tip):
        return False
    return merge_trees(scratch, branch_tip, vetted, since=task.gate_state.start).tree != scratch.tree(branch_tip)
