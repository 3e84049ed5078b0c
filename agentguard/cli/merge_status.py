"""Describes how near a task's work is to landing: its check, its conflicts and its pull request."""

from typing import Any

from agentguard.cli import output
from agentguard.util.wording import first_few

_MAX_NAMED = 3


def marks(task: dict[str, Any]) -> list[str]:
    """Return the words for a row of `ls`. A check of an earlier commit is left out."""
    if task.get("merged"):
        return []
    check = task.get("check")
    found = [f"check {'passed' if check['passed'] else 'failed'}"] if check and check["commit"] == task["tip"] else []
    return found + ["pr"] * bool(task.get("pull_request"))


def conflicts(task: dict[str, Any]) -> list[str]:
    """Return the line under `ls` that says what a task would conflict with, if anything."""
    if not (found := task.get("conflicts")):
        return []
    paths = list(dict.fromkeys(path for listed in found.values() for path in listed))
    return [
        output.cut(f"{task['name']} conflicts with {first_few(list(found), _MAX_NAMED)} in {first_few(paths, 2)}", 160)
    ]


def rows(task: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the labelled rows for `show`."""
    found = [("merged", "a branch of yours has all of its work")] if task.get("merged") else []
    if check := task.get("check"):
        earlier = f", at the earlier commit {check['commit'][:12]}" * (check["commit"] != task["tip"])
        found.append(("check", f"{'passed' if check['passed'] else 'failed'} `{check['command']}`{earlier}"))
    found += [
        ("conflicts", f"with {other} in {', '.join(paths)}") for other, paths in task.get("conflicts", {}).items()
    ]
    return found + ([("pull request", task["pull_request"])] if task.get("pull_request") else [])
