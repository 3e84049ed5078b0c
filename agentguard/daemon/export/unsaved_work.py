"""Finds the work that would be lost with a task's directory. All of it blocks."""

import os

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import worker_for
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate import branch
from agentguard.gate import worker_messages as messages
from agentguard.gate.checkpoint_store import CheckpointStore
from agentguard.gate.ref_queries import Refs

_MAX_NAMED = 5


def merged_tip(task: Task, refs: Refs) -> str | None:
    """Return the tip of the task's branch, if the user has taken all of it into a branch of their own."""
    if not task.tip:
        return None
    tip = refs.tip(task.branch_name) or task.tip
    if tip != task.tip and not refs.user.is_ancestor(task.tip, tip):
        tip = task.tip  # the user has set the branch back, or rewritten it
    squashed, into = task.gate_state.squashed or (None, tip)
    return tip if refs.is_merged(into if squashed == tip else tip, task.gate_state.pushed) else None


def describe(task: Task, frozen: TaskConfig, timeline: CheckpointStore | None, refs: Refs | None = None) -> str | None:
    """Say what exists nowhere but in the task's directory, if anything does."""
    if task.state == State.FAILED or task.gate_state.needs_export:
        return "its export failed"
    if found := [*(f"held {path}" for path in (*task.held, *task.gate_state.memory)), *task.left]:
        more = f" and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
        return ", ".join(found[:_MAX_NAMED]) + more
    if timeline and (checkpoint := _in_checkpoints(task, frozen, timeline)):
        return checkpoint
    if task.tip:
        refs = refs or Refs(publish_branch.user_repo_git(task, frozen))
        if os.path.isdir(task.opened) and branch.has_own_work(refs.user, task.opened):
            return f"your edits in {task.opened}"
        return unreachable_commits(task, refs)
    return None


def unreachable_commits(task: Task, refs: Refs) -> str | None:
    """Say so if no ref of the user's has the task's commits."""
    if not task.tip or refs.tip(task.branch_name) == task.tip or merged_tip(task, refs) or refs.reach(task.tip):
        return None
    return f"its commits, which no ref of {task.repository} reaches any more"


def _in_checkpoints(task: Task, frozen: TaskConfig, timeline: CheckpointStore) -> str | None:
    """Name a kept checkpoint that has commits or lines which the task's final work lacks."""
    if not (kept := [one for one in timeline.all if one.kept and one.tip and one.tip != task.base]):
        return None
    gate_state = task.gate_state
    is_squashed = gate_state.squashed and gate_state.squashed[0] == task.tip
    request = messages.FindLostWork(
        [messages.KeptCheckpoint(one.number, str(one.tip), one.head) for one in kept],
        task.base,
        gate_state.exported or task.base,
        gate_state.start if is_squashed else None,
    )
    with worker_for(task, frozen) as worker:
        worker.show(timeline.directory)
        if not (lost := worker.call(request, tuple[int, messages.Text | None] | None)):
            return None
    number, path = lost
    return f"checkpoint {number}, with its version of {path}" if path else f"checkpoint {number}"
