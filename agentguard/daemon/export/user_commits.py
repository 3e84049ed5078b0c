"""Prepares to give a task the commits that the user has made on its branch. All of it blocks."""

import os
from typing import NamedTuple

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import gate_rules_of
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate import check
from agentguard.gate.cherry_pick import MADE_BY_AGENTGUARD, list_commits, without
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
    store, standing, user = publish_branch.quarantine_of(task, frozen), task.standing, repository.git
    assert standing.exported and standing.vetted
    with temp_repo(user, task.directory, store.directory, store.history) as bench:
        tree, _ = merge_trees(bench, standing.exported, branch_tip, since=standing.vetted)
        tip = (
            branch_tip
            if tree in (None, bench.tree(branch_tip))
            else bench.commit(str(tree), [branch_tip], _HELD_MESSAGE)
        )
        beneath = [oid for oid in (task.base, *standing.trusted) if oid]
        revisions = lines([tip, standing.exported, *(f"^{oid}" for oid in beneath)])
        mirror.write_pack(os.path.join(task.history, "objects/pack"), bench.git, ("--revs",), revisions)
        lfs.link_large_files(repository, user.own(task.history), branch_tip)
        added = list_commits(bench.git, [branch_tip], [standing.vetted, *beneath])
        _release(task, frozen, repository, branch_tip, [one.oid for one in added])
        own = without(added, list_commits(bench.git, [standing.vetted], beneath))
        kept = [oid for oid in standing.user_commits if bench.git.is_ancestor(oid, branch_tip)]
        standing.user_commits = list(dict.fromkeys([*kept, *(one.oid for one in own if not one.is_automatic)]))
        return Checkout(tip, _lacks_work(bench, task, branch_tip)) if tree else None


def _release(task: Task, frozen: TaskConfig, repository: Repository, tip: str, commits: list[str]) -> None:
    """What these commits have at a protected path is the user's own, so it counts as released."""
    store = publish_branch.quarantine_of(task, frozen)
    trees = Trees(store.directory)
    for path in check.check_commits(store.git, tip, gate_rules_of(task, frozen, repository.git)).held:
        contents = [content_id(trees.file_at(trees.of_commit(oid), path)) for oid in (*commits, tip)]
        earlier = [one for one in task.standing.released.get(path, []) if one not in contents]
        task.standing.released[path] = [*earlier, *reversed(dict.fromkeys(reversed(contents)))]


def _lacks_work(bench: TempRepo, task: Task, branch_tip: str) -> bool:
    vetted = str(task.standing.vetted)
    if bench.git.is_ancestor(vetted, branch_tip):
        return False
    return merge_trees(bench, branch_tip, vetted, since=task.standing.start).tree != bench.tree(branch_tip)
