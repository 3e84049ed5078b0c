"""The table of a task's state transitions."""

from agentguard.daemon.state.lifecycle import TRANSITIONS, Event, State


def test_the_lifecycle_removes_no_task_whose_work_is_on_its_way():
    removed_from = {state for (state, event), to in TRANSITIONS.items() if to is None and event != Event.NOT_RUNNABLE}
    assert removed_from == {State.STARTING, State.FINISHED, State.FAILED}
    for state in State:
        assert ((state, Event.RECOVER) in TRANSITIONS) == (state in (State.STARTING, State.EXPORTING))
