"""Checks that a task is in a state in which its work can be read or taken."""

from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.errors import AgentGuardError, WrongStateError


def require_exported(task: Task) -> None:
    """Raise AgentGuardError if the task's export has failed."""
    if task.state == State.FAILED:
        raise AgentGuardError(
            f"the work of {task.name} could not be exported: {task.error}",
            f"Try again with `agentguard stop {task.name}`, or look inside: agentguard resume {task.name} -- bash",
        )


def require_at_rest(task: Task) -> None:
    """Raise AgentGuardError unless the task is finished."""
    require_exported(task)
    if task.state != State.FINISHED:
        raise WrongStateError(f"{task.name} is {task.state}.", f"Wait for it, or: agentguard stop {task.name}")


def require_finished_operation(task: Task) -> None:
    """Raise AgentGuardError if the task's worktree is in the middle of a git operation, a rewind or a sync."""
    if not (operation := task.unfinished):
        return
    resume = f"agentguard resume {task.name}"
    fixes = {
        "rewind": f"Finish it (agentguard rewind {task.name} N), or: agentguard rewind {task.name} --undo",
        "sync": f"Finish it: agentguard sync {task.name}",
        "bisect": f"End it: {resume} -- git bisect reset",
        "conflict": f"Have the agent resolve it ({resume}), or: {resume} -- git reset --merge",
    }
    fix = (
        f"Have the agent finish it ({resume}), or: {resume} -- git {operation} --abort. "
        "After a rewind or a fork git knows of none, and the task's next commit ends it."
    )
    raise AgentGuardError(f"{task.name} has {task.left[0]}, so its work is not whole.", fixes.get(operation, fix))
