"""Takes an export through the gate to the task's branch, and updates the task's record. All calls block."""

import os

from agentguard.daemon.export.gate_rules import gate_rules_of
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.gate.quarantine import Quarantine
from agentguard.git import lfs
from agentguard.git.command import Git
from agentguard.git.repository import user_git


def find_user_repo_git(task: Task, frozen: TaskConfig) -> Git | None:
    """Return git in the task's checkout. If that was a linked worktree and is gone, in the repository behind it."""
    main, name = os.path.split(frozen.common_dir)
    places = (task.repository, *([main] if name == ".git" else []))
    found = next((place for place in places if os.path.lexists(os.path.join(place, ".git"))), frozen.common_dir)
    return user_git(frozen.env, found, frozen.umask) if os.path.isdir(frozen.common_dir) else None


def user_repo_git(task: Task, frozen: TaskConfig) -> Git:
    """Return git in the task's repository, or raise AgentGuardError if that is gone."""
    if user := find_user_repo_git(task, frozen):
        return user
    raise AgentGuardError(
        f"the repository of {task.name} is no longer at {task.repository}.",
        f"If you have moved it, run this in its new place, and all its tasks follow: agentguard sync {task.name}",
    )


def quarantine_of(task: Task, frozen: TaskConfig, directory: str | None = None) -> Quarantine:
    """Open the task's quarantine, or one in `directory` on the same history. The user's repository need not exist."""
    git = user_git(frozen.env, task.repository, frozen.umask)
    return Quarantine(git, directory or os.path.join(task.directory, "store"), task.history)


def branch_tip(task: Task, user: Git) -> str:
    """Return the tip of the task's branch, or raise an error that says why there is none."""
    if not task.branch:
        if task.state == State.FINISHED:
            raise AgentGuardError(
                f"{task.name} has no branch: it changed nothing.", f"To go on: agentguard resume {task.name}"
            )
        raise AgentGuardError(f"{task.name} has no branch: it is {task.state}.", f"See `agentguard diff {task.name}`.")
    if not (tip := user.commit(f"refs/heads/{task.branch}")):
        raise AgentGuardError(
            f"the branch {task.branch} has been deleted.", f"To get it back: agentguard resume {task.name} -- true"
        )
    return tip


def receive(task: Task, frozen: TaskConfig, pack: str, tip: str) -> None:
    """Take an exported pack into the quarantine, and publish its tip."""
    quarantine, earlier = quarantine_of(task, frozen), task.gate_state.exported
    quarantine.receive(pack, tip)
    # A resumed task that changed nothing saves the same uncommitted work again. And an unfinished operation
    # may have stashed or staged what was uncommitted before it began.
    if earlier and (
        quarantine.is_same_leftover(earlier, tip)
        or (task.unfinished and quarantine.head_of(earlier) == quarantine.head_of(tip))
    ):
        tip = earlier
    task.gate_state.received = tip
    publish(task, frozen, quarantine, tip)
    task.gate_state.received = None


def publish(task: Task, frozen: TaskConfig, quarantine: Quarantine, exported: str) -> None:
    """Run the gate on the commit `exported`, put the result on the task's branch, and update the task's fields."""
    from agentguard.gate import check, update_branch

    user, gate_state = user_repo_git(task, frozen), task.gate_state
    gate_rules = gate_rules_of(task, frozen, user)
    verdict = check.check_commits(quarantine.git, exported, gate_rules)
    change = quarantine.describe(verdict.start, verdict.tip)
    lfs.deliver(quarantine.git, task.large_files, user, task.base, verdict.tip)
    last = None
    if gate_state.vetted and task.tip:
        last = update_branch.Delivered(gate_state.vetted, task.tip, same_work=exported == gate_state.exported)
    if kept := update_branch.keep_dropped(quarantine, user, task.branch_name, gate_state.user_commits, verdict.tip):
        task.your_commits, gate_state.user_commits = kept, []
    task.tip = update_branch.deliver(quarantine, user, task.branch_name, verdict.tip, last, gate_rules)
    task.branch = task.branch_name
    if gate_state.vetted != verdict.tip:
        gate_state.squashed = None
    gate_state.exported, gate_state.vetted, gate_state.start = exported, verdict.tip, verdict.start
    task.held, task.held_reasons, task.flagged = list(verdict.held), verdict.held, verdict.flagged
    task.commits = verdict.commits
    task.files_changed, task.insertions, task.deletions = change
