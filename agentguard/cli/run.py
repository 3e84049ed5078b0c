"""The `run`, `resume`, `fork` and `attach` commands."""

from __future__ import annotations

import os
import select

from agentguard.cli import output, policy_flags
from agentguard.cli.terminal import DetachKey, UserTerminal
from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.util import wording

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from typing import Any

_PATIENCE_SECONDS = 1.5


def _request(args: Namespace) -> dict[str, Any]:
    caller = connection.caller()
    if args.detach:
        caller["env"].setdefault("TERM", "xterm-256color")
    return {**caller, "argv": args.command, "record": args.record, "replay": args.replay}


def run(args: Namespace) -> int:
    return _start(args, "run", request=request_of_run(args))


def request_of_run(args: Namespace, command: str = "run") -> dict[str, Any]:
    args.command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not args.command or not args.command[0]:
        raise AgentGuardError("there is no command to run.", f"Name one, as in: agentguard {command} claude")
    policy = policy_flags.of_run(args)
    if args.backend is not None:
        policy["backend"] = args.backend
    if args.image is not None:
        policy["image"] = args.image
    limits = {name: getattr(args, name) for name in ("timeout", "memory", "pids", "cpus", "disk", "budget")}
    policy["limits"] = {name: value for name, value in limits.items() if value is not None}
    options = {"name": args.name, "profile": args.profile, "start": args.start, "dirty": args.dirty, "policy": policy}
    group = {"group": args.group, "group_budget": args.group_budget}
    return _request(args) | options | {"title": args.title} | group


def resume(args: Namespace) -> int:
    from agentguard.cli import task_names

    names = task_names.expand(args.tasks)
    if names[1:] and (not args.detach or args.record):
        raise AgentGuardError(
            "several tasks can share neither this terminal nor a recording.",
            "Pass --detach and no --record. A command goes after --",
        )
    request = _request(args) | {"policy": policy_flags.of_resume(args)}
    return task_names.for_each(names, lambda name: _start(args, "resume", name=name, request=request))


def fork(args: Namespace) -> int:
    return _start(args, "fork", name=args.task, number=args.number, request=_request(args) | {"name": args.name})


def _input_is_waiting() -> bool:
    import fcntl
    import termios

    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _start(args: Namespace, operation: str, **fields: object) -> int:
    key = DetachKey(args.detach_key)
    link = connection.begin(operation, **fields)
    from agentguard.cli.stdio import view  # imported while the daemon prepares the task

    if os.isatty(2) and not select.select([link.fd], [], [], _PATIENCE_SECONDS)[0]:
        output.note("agentguard: making the worktree...")
    ready = connection.answer(link)
    task = ready["task"]
    new = ready.get("new", task)
    output.note(
        *(f"agentguard: {line}" for line in (*new["notices"], *map(wording.left_out_notice, new.get("left_out", ()))))
    )
    terminal = UserTerminal()
    go = {"op": "go", "detach": args.detach, "remove": args.rm, "joined": os.path.sameopenfile(1, 2)}
    if args.detach:
        # Always give it a terminal, so that someone can attach later.
        link.send_message(**go, terminal={**terminal.size(), "streams": [0, 1, 2], "raw": True})
        connection.answer(link)
        output.out(task["name"])
        if _input_is_waiting():
            output.note(
                "agentguard: a detached task does not read our standard input. Give it its text as an argument."
            )
        output.note(f"agentguard: {task['name']} is running. To watch it: agentguard attach {task['name']}")
        return 0
    return view(link, task, terminal, key, go)


def attach(args: Namespace) -> int:
    from agentguard.cli.stdio import view

    key = DetachKey(args.detach_key)
    link = connection.begin("attach", name=args.task)
    task = connection.answer(link)["task"]
    terminal = UserTerminal()
    if not terminal.raw:
        raise AgentGuardError(
            "attach needs a terminal.", f"To read the output here: agentguard logs --follow {args.task}"
        )
    output.note(f"agentguard: attached to {task['name']}.{key.hint}")
    return view(link, task, terminal, key, {"op": "go"})
