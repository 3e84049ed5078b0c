"""The `send` and `wait` commands."""

import argparse
import os
import sys
import time
from typing import Any

from agentguard import errors
from agentguard.cli import output, task_names
from agentguard.client import connection, daemon_control, formatting
from agentguard.errors import AgentGuardError
from agentguard.terminal.ansi import visible

_MAX_READ = 64 * 1024 + 1  # the daemon refuses this much

_DELIVERIES = {
    "sent": "{name} has the prompt.",
    "queued": "the prompt is queued until {name} is idle.",
    "resumed": "{name} goes on with its conversation.",
}


def send(args: argparse.Namespace) -> int:
    if args.clear == (args.text is not None):
        raise AgentGuardError("send takes either a prompt or --clear.", 'As in: agentguard send TASK "Add a test"')
    name = args.task
    if args.clear:
        task, note = connection.ask("clear-prompts", name=name), f"{name} has no prompt queued."
    else:
        text = os.fsdecode(sys.stdin.buffer.read(_MAX_READ)) if args.text == "-" else args.text
        task = connection.ask("send", name=name, text=text, caller=connection.caller())
        note = _DELIVERIES[task["delivery"]].format(name=name)
        if task["delivery"] == "resumed":
            output.note(*(f"agentguard: {notice}" for notice in task.get("new_notices", task["notices"])))
        if task["activity"] == "asking":
            note += f" It is asking a question: agentguard attach {name}"
    if args.json:
        output.as_json(task)
    else:
        output.note(f"agentguard: {note}")
    return 0


def _deadline(timeout: str | None) -> float | None:
    if timeout is None:
        return None
    from agentguard.util.durations import seconds

    try:
        return time.monotonic() + seconds(timeout)
    except ValueError as error:
        raise AgentGuardError(f"--timeout {timeout} is no duration.", f"{str(error).capitalize()}.") from None


def _row(task: dict[str, Any]) -> tuple[str, str, str]:
    said = task["question"] or (task["last_message"] if task["reason"] in ("idle", "ended") else None) or ""
    state = formatting.status(task, waiting=task["reason"] == "approval")
    return task["name"], state, output.cut(visible(said.partition("\n")[0]), 100)


def wait(args: argparse.Namespace) -> int:
    deadline, names = _deadline(args.timeout), task_names.expand(args.tasks)

    def fields() -> dict[str, object]:
        left = deadline and max(0.0, deadline - time.monotonic())
        return {"names": names, "any": args.any, "end": args.end, "timeout": left}

    outcome = connection.checked(next(daemon_control.follow("wait", fields))[1])["value"]
    tasks = [task for task in outcome["tasks"] if task["reason"] or outcome["timed_out"]]
    if args.json:
        output.as_json(tasks)
    else:
        output.out(*output.table([_row(task) for task in tasks]))
    return errors.TIME_LIMIT if outcome["timed_out"] else 0
