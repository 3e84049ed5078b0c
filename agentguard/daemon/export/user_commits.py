"""Prepares to give a task the commits that the user has made on its branch. All of it blocks."""

import os
from typing import NamedTuple

from agentguard.daemon.export import publish_branch, releasing
from agentguard.daemon.export.gate_rules import gate_of, worker_for
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate import worker_messages as messages
from agentguard.gate.cherry_pick import list_commits
from agentguard.gate.merge_tree import TreeMerger
from agentguard.gate.quarantine import Quarantine
from agentguard.git import lfs, mirror
from agentguard.git.command import lines
from agentguard.git.repository import Repository
from agentguard.git.temp_repo import temp_repo


class Checkout(NamedTuple):
    """The state that the task's worktree is to go on from."""

    tip: str  # the branch's tip, or a commit on top of it with the task's held changes
    discarded: bool  # the user's version of the branch lacks some of the task's work


def accept(task: Task, frozen: TaskConfig, repository: Repository, branch_tip: str, pack: str) -> Checkout | None:
    """Copy the branch into the task's history, and have the gate pass what the user has put there.

    The guest's other objects go to `pack`: they have not passed the gate, so the history must not have them.
    Return None if the user's commits conflict with the task's held changes.
    """
    gate_state, user = task.gate_state, repository.git
    assert gate_state.exported and gate_state.vetted
    beneath = [oid for oid in (task.base, *gate_state.trusted) if oid]
    with worker_for(task, frozen) as worker:
        store = publish_branch.vetted_store_of(task, user, worker)
        with temp_repo(user, task.directory, store.directory, store.history) as scratch:
            revisions = lines([branch_tip, *(f"^{oid}" for oid in beneath)])
            mirror.write_pack(os.path.join(task.history, "objects/pack"), scratch.git, ("--revs",), revisions)
            lfs.link_large_files(repository, user.own(task.history), branch_tip)
            worker.show(task.history)
            gate = gate_of(task, frozen, user, worker)
            added = list_commits(scratch.git, [branch_tip], [gate_state.vetted, *beneath])
            releasing.of_own_commits(gate, task, scratch.git, branch_tip, [one.oid for one in added]).add_to(task)
            # A commit of the task's that the user has amended is theirs too. A merge that agentguard made is not.
            own = [one for one in added if not (one.is_automatic and scratch.git.is_ancestor(one.oid, str(task.tip)))]
            kept = [oid for oid in gate_state.user_commits if scratch.git.is_ancestor(oid, branch_tip)]
            gate_state.user_commits = list(dict.fromkeys([*kept, *(one.oid for one in own)]))
            request = messages.ReapplyHeld(gate_state.exported, gate_state.vetted, branch_tip, scratch.identity())
            if not (tip := worker.call(request, messages.Oid | None)):
                return None
            with open(pack, "wb") as file:
                worker.call(messages.PackObjects([tip, gate_state.exported], [branch_tip, *beneath]), None, out=file)
            Quarantine(task.quarantine).receive(worker, pack, tip)
            if not os.path.getsize(pack):
                os.unlink(pack)
            return Checkout(tip, _lacks_work(TreeMerger(scratch, gate.merge_with_libgit2), task, branch_tip))


def _lacks_work(merger: TreeMerger, task: Task, branch_tip: str) -> bool:
    vetted, scratch = str(task.gate_state.vetted), merger.scratch
    if scratch.git.is_ancestor(vetted, branch_tip):
        return False
    return merger.merge(branch_tip, vetted, since=task.gate_state.start).tree != scratch.tree(branch_tip)
