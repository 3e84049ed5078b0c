"""The `ls`, `show`, `stop`, `publish`, `rm` and `gc` commands."""

import argparse
import os
import shlex
from typing import Any

from agentguard import paths
from agentguard.cli import merge_status, output, summary, task_names
from agentguard.client import connection, cost, formatting
from agentguard.client.connection import ask
from agentguard.errors import FAILED, AgentGuardError
from agentguard.terminal.ansi import visible
from agentguard.util import wording

_COMMAND_WIDTH = 40
_QUESTION_WIDTH = 100


def _age(timestamp: str) -> str:
    seconds = formatting.seconds_since(timestamp)
    size, unit = next(((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= s), (1, "s"))
    return f"{max(0, int(seconds // size))}{unit}"


def _state(task: dict[str, Any], *, waiting: bool = False) -> str:
    since = f" {_age(task['activity_since'])}" if task.get("activity_since") and not waiting else ""
    queued = f", {task['queued']} queued" if task.get("queued") else ""
    return formatting.status(task, waiting=waiting) + since + queued


def _row(task: dict[str, Any], waiting: set[str], *, with_cost: bool) -> tuple[str, ...]:
    work = [output.count(task["files_changed"], "file")] if task["branch"] else []
    work += [f"{task.get('held_count') or len(task['held']):,} held"] if task["held"] else []
    work += ["merged"] if task.get("merged") else []
    command = output.cut(visible(task.get("title") or shlex.join(task["command"])), _COMMAND_WIDTH)
    return (
        task["name"],
        _state(task, waiting=task["name"] in waiting),
        _age(task["created"]),
        ", ".join([*work, *merge_status.marks(task)]) or "-",
        *[cost.cell(task) or "-"] * with_cost,
        output.short(task["repository"]),
        command,
    )


def _is_selected(task: dict[str, Any], args: argparse.Namespace, *, waiting: bool) -> bool:
    shown = formatting.status(task, waiting=waiting)
    words = {task["state"], shown, shown.split()[0]}
    if args.merged is not None and (task.get("merged", False) != args.merged or not (task["branch"] or task["held"])):
        return False
    if args.group is not None and task.get("group") != args.group:
        return False
    if args.here and not paths.is_within(os.getcwd(), task["repository"]):
        return False
    return bool((not args.state or words & {*args.state}) and (not args.needs_me or words & {*formatting.NEEDS_USER}))


def ls(args: argparse.Namespace) -> int:
    if unknown := [word for word in args.state if word not in formatting.STATES]:
        raise AgentGuardError(f"there is no state {unknown[0]}.", f"Use one of: {', '.join(formatting.STATES)}.")
    listed = ask("list")
    asked = ask("approvals") if any(task["state"] == "running" for task in listed) else ()
    waiting = {one["task"] for one in asked if one["waiting"]}
    tasks = [task for task in listed if _is_selected(task, args, waiting=task["name"] in waiting)]
    if args.json:
        output.as_json(tasks)
    elif tasks:
        with_cost = any(map(cost.cell, tasks))
        heading = ("TASK", "STATE", "AGE", "CHANGES", *["COST"] * with_cost, "REPOSITORY", "TITLE")
        output.out(*output.table([heading, *(_row(task, waiting, with_cost=with_cost) for task in tasks)]))
        output.out(*(line for task in tasks for line in merge_status.conflicts(task)))
        if args.group:
            output.out(f"The group {cost.of_group(args.group, listed)}")
        for task in tasks:
            if question := (task.get("question") or "").partition("\n")[0]:
                output.out(f"{task['name']} asks: {output.cut(visible(question), _QUESTION_WIDTH)}")
    else:
        output.note("No such tasks." if listed else "No tasks. Start one in a git repository: agentguard run claude")
    return 0


def _quoted(label: str, text: str | None) -> list[tuple[str, str]]:
    """Return the rows for an agent's text, behind a bar, so that none can pass for ours."""
    return [(label * (not number), f"| {line}") for number, line in enumerate(text.split("\n"))] if text else []


def _published(one: dict[str, int]) -> str:
    return f"{one['port']} is at localhost:{one['host_port']}"


def _amount(name: str, value: float) -> str:
    if name in ("memory", "disk", "output"):
        power = max(power for power in (1, 2, 3, 4) if value >= 1024**power)
        return f"{value / 1024**power:.4g}{'KMGT'[power - 1]}"
    return f"{value:.10g}{'s' * (name == 'timeout')}"


def _limits(task: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for label, hard in (("hard limits", True), ("sampled limits", False)):
        limits = task.get("limits", {}).items()
        if found := [f"{name} {_amount(name, one['value'])}" for name, one in limits if one["hard"] == hard]:
            rows.append((label, ", ".join(found)))
    return [*rows, ("used", summary.used(task))] if rows else []


def show(args: argparse.Namespace) -> int:
    task = ask("show", name=args.task)
    if args.json:
        output.as_json(task)
        return 0
    asked = ask("approvals") if task["state"] == "running" else ()
    rows = [
        ("task", task["name"]),
        *([("title", task["title"])] if task.get("title") else []),
        ("state", _state(task, waiting=any(one["waiting"] and one["task"] == task["name"] for one in asked))),
        *_quoted("question", task.get("question")),
        *_quoted("last message", task.get("last_message")),
        ("command", shlex.join(task["command"])),
        ("started", f"{_age(task['created'])} ago"),
        ("repository", task["repository"]),
        ("base", task["base"] or "no commit yet"),
        ("branch", f"{task['branch']}: {wording.changes(task)}" if task["branch"] else "none"),
        *merge_status.rows(task),
        ("profile", task["profile"]),
        ("sandbox", f"{task['backend']}: {', '.join(task['enforced'])}"),
        *([("image", f"{task['image']} ({task['image_digest'][:19]})")] if task.get("image_digest") else []),
        *([("devcontainer", task["devcontainer"])] if task.get("devcontainer") else []),
        *([("gpu", " ".join(task["gpu"]))] if task.get("gpu") else []),
        *([("docker", "an engine in its VM, where the command is in effect root")] if task.get("docker") else []),
        *_limits(task),
        *([("cost", cost.line(task))] if cost.cell(task) else []),
        *(("model", cost.of_model(one)) for one in task.get("models", ())),
        *([("group", cost.of_group(task["group"], ask("list")))] if task.get("group") else []),
        ("files", task["directory"]),
        *(("port", _published(one)) for one in task.get("published", ())),
        *([("error", task["error"])] if task["error"] else []),
        *summary.details(task, None),
        *(("notice", notice) for notice in task["notices"]),
        *(("left out", wording.left_out(item)) for item in task.get("left_out", ())),
    ]
    output.out(*output.table(rows), *summary.suggestion(task))
    return 0


def stop(args: argparse.Namespace) -> int:
    names, stopped = task_names.expand(args.tasks), []
    links = {name: connection.begin("stop", name=name) for name in names}  # so that all stop at the same time

    def finish(name: str) -> int:
        stopped.append(task := links[name].result())
        if not args.json:
            output.note(*summary.summary(task))
        return FAILED if task["state"] == "failed" else 0

    status = task_names.for_each(names, finish)
    if args.json and (args.tasks[1:] or stopped):
        output.as_json(stopped if args.tasks[1:] else stopped[0])
    return status


def publish(args: argparse.Namespace) -> int:
    ports = ask("publish", name=args.task, ports=args.ports, remove=args.remove)["published"]
    if args.json:
        output.as_json(ports)
    else:
        output.out(*map(_published, ports))
    return 0


def rm(args: argparse.Namespace) -> int:
    def remove(name: str) -> int:
        branch = ask("remove", name=name, force=args.force)["branch"]
        kept = f" Its branch stays; to delete that too: git branch -D {branch}" if branch else ""
        output.note(f"agentguard: removed {name}.{kept}")
        return 0

    return task_names.for_each(args.tasks, remove)


def gc(args: argparse.Namespace) -> int:
    outcome = ask("gc", dry_run=args.dry_run)
    if args.json:
        output.as_json(outcome)
        return 0
    removed = "would remove" if args.dry_run else "removed"
    rows = [(removed, one["name"], output.size(one["bytes"]), "") for one in outcome["removed"]]
    rows += [(removed, f"the image {one['name']}", output.size(one["bytes"]), "") for one in outcome.get("images", ())]
    rows += [("kept", one["name"], output.size(one["bytes"]), one["reason"]) for one in outcome["kept"]]
    output.note(*(f"agentguard: leftovers may remain: {error}" for error in outcome.get("engine_errors", ())))
    total = f"agentguard uses {output.size(outcome['total_bytes'])}, of which mirrors of repositories are"
    output.out(*output.table(rows), f"{total} {output.size(outcome['mirror_bytes'])}.")
    return 0
