"""The task state machine: its states, events and transitions."""

from enum import StrEnum


class State(StrEnum):
    """The state of a task."""

    STARTING = "starting"  # no command has run, so there is no work to lose
    RUNNING = "running"
    EXPORTING = "exporting"
    FINISHED = "finished"  # the work is on its branch, or there was none
    FAILED = "failed"  # the export failed; the work is in the worktree


class Event(StrEnum):
    """What moves a task from one state to another."""

    START = "start"
    NOT_RUNNABLE = "not runnable"
    END = "end"
    EXPORTED = "exported"
    EXPORT_FAILED = "export failed"
    RETRY = "retry"
    EXPORT_AGAIN = "export again"  # a rewind of an ended task was cut short
    RESUME = "resume"
    RECOVER = "recover"  # a new daemon finds the task as a dead one left it
    REMOVE = "remove"


# None means that the task is deleted.
TRANSITIONS: dict[tuple[State, Event], State | None] = {
    (State.STARTING, Event.START): State.RUNNING,
    (State.STARTING, Event.RECOVER): None,
    (State.STARTING, Event.REMOVE): None,
    (State.RUNNING, Event.NOT_RUNNABLE): None,
    (State.RUNNING, Event.END): State.EXPORTING,
    (State.EXPORTING, Event.EXPORTED): State.FINISHED,
    (State.EXPORTING, Event.EXPORT_FAILED): State.FAILED,
    (State.EXPORTING, Event.RECOVER): State.EXPORTING,
    (State.FAILED, Event.RETRY): State.EXPORTING,
    (State.FAILED, Event.RESUME): State.RUNNING,
    (State.FINISHED, Event.EXPORT_AGAIN): State.EXPORTING,
    (State.FINISHED, Event.RESUME): State.RUNNING,
    (State.FAILED, Event.REMOVE): None,
    (State.FINISHED, Event.REMOVE): None,
}


def allows(state: State, event: Event) -> bool:
    return (state, event) in TRANSITIONS
