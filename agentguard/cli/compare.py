"""The `compare` command."""

import argparse
from typing import Any

from agentguard.cli import output, task_names
from agentguard.client import cost, formatting
from agentguard.client.connection import ask

_MAX_FILES = 60
_WIDTH = 40


def compare(args: argparse.Namespace) -> int:
    tasks = ask("compare", names=task_names.expand(args.tasks))
    if args.json:
        output.as_json(tasks)
        return 0
    output.out(*_columns(tasks))
    if len(branches := [task["branch"] for task in tasks if task["branch"]]) == 2:
        output.note(f"agentguard: to read how they differ: git diff {' '.join(branches)}")
    return 0


def columns(names: list[str]) -> list[str]:
    """Return the lines that show tasks side by side."""
    return _columns(ask("compare", names=names))


def _columns(tasks: list[dict[str, Any]]) -> list[str]:
    waiting = {one["task"] for one in ask("approvals") if one["waiting"]}
    facts = [_facts(task, waiting) for task in tasks]
    rows = [[label, *(one[label] for one in facts)] for label in facts[0] if any(one[label] for one in facts)]
    paths = sorted({path for task in tasks for path in task["files"]})
    paths.sort(key=lambda path: -sum(path in task["files"] for task in tasks))
    rows += [[""] * len(rows[0])] if paths else []
    rows += [[path, *(_lines(task["files"].get(path)) for task in tasks)] for path in paths[:_MAX_FILES]]
    lines = output.table([[row[0], *(output.cut(cell, _WIDTH) for cell in row[1:])] for row in rows])
    more = len(paths) - _MAX_FILES
    return [*lines, f"and {more} more files: `compare --json` lists them"] if more > 0 else lines


def _facts(task: dict[str, Any], waiting: set[str]) -> dict[str, str]:
    return {
        "": task["name"],
        "title": task.get("title") or "",
        "state": formatting.status(task, waiting=task["name"] in waiting),
        "check": formatting.verdict(task) or "not run",
        "commits": str(task["commits"]),
        "changes": f"{output.count(task['files_changed'], 'file')}, {_lines(task)}" + ", merged" * task["merged"],
        "held": output.count(task["held_count"], "file") if task["held"] else "",
        "conflicts": ", ".join(task["conflicts"]),
        "cost": cost.amount(task),
    }


def _lines(counts: dict[str, Any] | None) -> str:
    if counts is None:
        return ""
    return "binary" if counts["insertions"] is None else f"+{counts['insertions']} -{counts['deletions']}"
