"""Finds the work that would be lost with a task's directory. All of it blocks."""

import os
import tempfile
from collections.abc import Sequence

from agentguard.daemon.export import publish_branch
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate import branch
from agentguard.gate.checkpoint_store import CheckpointStore
from agentguard.gate.quarantine import changed_lines
from agentguard.git.command import Git, lines, make_bare
from agentguard.git.repository import read_optional
from agentguard.protocol.frames import EMPTY_TREE

_MAX_NAMED = 5
_MAX_COMPARED = 200  # files of one checkpoint whose lines are looked for; the rest count as lost


def merged_tip(task: Task, user: Git, own_tips: Sequence[str] | None = None) -> str | None:
    """Return the tip of the task's branch, if the user has taken all of it into a branch of their own."""
    if not task.tip:
        return None
    tip = user.commit(f"refs/heads/{task.branch}") or task.tip
    if tip != task.tip and not user.is_ancestor(task.tip, tip):
        tip = task.tip  # the user has set the branch back, or rewritten it
    squashed, into = task.gate_state.squashed or (None, tip)
    return tip if branch.is_merged(user, into if squashed == tip else tip, own_tips) else None


def describe(task: Task, frozen: TaskConfig, timeline: CheckpointStore | None) -> str | None:
    """Say what exists nowhere but in the task's directory, if anything does."""
    if task.state == State.FAILED or task.gate_state.needs_export:
        return "its export failed"
    if found := [*(f"held {path}" for path in task.held), *task.left]:
        more = f" and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
        return ", ".join(found[:_MAX_NAMED]) + more
    if timeline and (checkpoint := _in_checkpoints(task, frozen, timeline)):
        return checkpoint
    if task.tip:
        user = publish_branch.user_repo_git(task, frozen)
        if os.path.isdir(task.opened) and branch.has_own_work(user, task.opened):
            return f"your edits in {task.opened}"
        is_on_branch = user.commit(f"refs/heads/{task.branch_name}") == task.tip
        if not (is_on_branch or branch.refs_containing(user, task.tip) or merged_tip(task, user)):
            return f"its commits, which no ref of {task.repository} reaches any more"
    return None


def _in_checkpoints(task: Task, frozen: TaskConfig, timeline: CheckpointStore) -> str | None:
    """Name a kept checkpoint that has commits or lines which the task's final work lacks."""
    if not (kept := [one for one in timeline.all if one.kept and one.tip and one.tip != task.base]):
        return None
    quarantine = publish_branch.quarantine_of(task, frozen)
    with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as directory:
        alternates = "".join(f"{path}/objects\n" for path in (quarantine.directory, timeline.directory))
        shallow = read_optional(os.path.join(task.history, "shallow"))
        make_bare(directory, {"objects/info/alternates": alternates, "shallow": shallow})
        git, final = quarantine.git.own(directory), task.gate_state.exported or task.base
        # A branch that was squashed goes with the task, and so does all that only its earlier commits have.
        squashed = bool(task.gate_state.squashed and task.gate_state.squashed[0] == task.tip)
        lasting = f"{final}^{{tree}}" if squashed else final
        span = lines([*filter(None, [lasting]), *([f"^{task.base}"] if task.base else [])])
        objects = set(git.run("rev-list", "--objects", "--no-object-names", "--stdin", stdin=span).split())
        for one in kept:
            if one.head and one.head != task.base and not (final and git.is_ancestor(one.head, final)):
                return f"checkpoint {one.number}"
            since = (task.gate_state.start if squashed else one.head) or EMPTY_TREE
            if path := _lost_file(git, since, str(one.tip), final or EMPTY_TREE, objects):
                return f"checkpoint {one.number}, with its version of {path}"
    return None


def _lost_file(git: Git, since: str, tip: str, final: str, objects: set[str]) -> str | None:
    """Find a file that `tip` has changed, whose content is not among `objects`, and whose new lines `final` lacks."""

    def changed(start: str) -> dict[str, str]:
        fields = git.run("diff-tree", "-r", "-z", "--no-renames", "--diff-filter=d", start, tip).split("\0")[:-1]
        return {path: meta.split()[3] for meta, path in zip(fields[::2], fields[1::2], strict=True)}

    differing = changed(final)
    suspects = [path for path, blob in changed(since).items() if path in differing and blob not in objects]
    for number, path in enumerate(suspects):
        lacking = changed_lines(git, "+", final, tip, path) - changed_lines(git, "-", final, tip, path)
        if number >= _MAX_COMPARED or lacking & changed_lines(git, "+", since, tip, path):
            return path
    return None
