"""The order of tasks, and of toasts."""

from agentguard_tui.state import TaskStates
from agentguard_tui.toasts import Toast, ToastLog


def task(name, minute, activity=None, state="running", **more):
    time = f"2026-01-01T00:{minute:02}:00Z"
    ending = {"ended_by": "exit", "exit_code": 0, "held": [], "branch": None}
    about = {"repository": "/r", "command": ["sh"], "backend": "jail", "created": time, "activity_since": time}
    return {"name": name, "state": state, "activity": activity, **ending, **about, **more}


def test_those_who_need_the_user_come_first_with_the_longest_wait_on_top():
    tasks = [
        task("approval", 9, "working"),
        task("asked early", 2, "asking"),
        task("asked late", 8, "asking"),
        task("idle", 5, "idle", title="Add paging"),
        task("idle and merged", 1, "idle", merged=True),
        task("new", 7),
        task("working", 6, "working"),
        task("to land", 3, state="finished", branch="b"),
        task("landed", 4, state="finished", branch="b", merged=True),
    ]
    approval = {"id": "1", "task": "approval", "waiting": True, "created": tasks[0]["created"]}
    (states := TaskStates()).apply({"event": "snapshot", "tasks": tasks[::-1], "approvals": [approval]})
    assert (states.listed(), states.needing_user()) == (tasks, tasks[:5])
    assert [states.listed(words) for words in ("waiting", "PAGING running", "finished merged")] == [
        [tasks[index]] for index in (0, 3, 8)
    ]


def test_no_flood_of_toasts_takes_the_place_of_a_failure():
    (log := ToastLog()).add(failure := Toast("That did not work", "why", "error", None))
    for seconds in (*[60] * 100, -1):
        log.add(Toast("t", "finished", "information", seconds))
    assert failure in log.current()
    log.clear_failure()
    assert len(log.current()) == 49
