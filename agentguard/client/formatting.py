"""Formats the daemon's records, for both the command line and the TUI."""

import datetime
import os
from typing import Any

_MAX_UNFOLDED = 50
_ENDINGS = {"stop": "stopped", "timeout": "timed out", "limit": "over limit", "crash": "cut short"}
STATES = (
    *("starting", "running", "working", "idle", "asking", "waiting", "exporting", "finished", "exited", "failed"),
    *_ENDINGS.values(),
)
NEEDS_USER = ("waiting", "asking", "idle")  # the most urgent first


def seconds_since(timestamp: str) -> float:
    return (datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(timestamp)).total_seconds()


def state(task: dict[str, Any]) -> str:
    """Return a task's state for display. For a finished task, say how it ended."""
    if task["state"] != "finished":
        return str(task["state"])
    return _ENDINGS.get(task["ended_by"]) or (f"exited {task['exit_code']}" if task["exit_code"] else "finished")


def status(task: dict[str, Any], *, waiting: bool = False) -> str:
    """Return the one word for what a task is doing. `waiting` says that it waits for an approval."""
    return "waiting for you" if waiting else task.get("activity") or state(task)


def verdict(task: dict[str, Any]) -> str:
    """Return the result of a task's last check, if any. It is in brackets if the branch has moved since."""
    if not (check := task.get("check")):
        return ""
    word = "passed" if check["passed"] else "failed"
    return word if check["commit"] == task["tip"] else f"({word})"


def proposal(shown: dict[str, Any]) -> list[tuple[str, str]]:
    """Return labelled rows for what a pull request would push and open."""
    commits = shown["commits"]
    rows = [
        ("push", f"{shown['commit'][:12]} to {shown['branch']} of {shown['push_url']}"),
        ("into", f"{shown['base']} of {shown['repository']}{', as a draft' * shown['draft']}"),
        *([("commit", f"{more} earlier ones")] if (more := shown["commit_count"] - len(commits)) else []),
        *(("commit", subject) for subject in commits),
    ]
    if not shown["existing"]:
        rows += [("title", shown["title"]), *(("body", line) for line in shown["body"].splitlines())]
    return rows


def folded(reasons: dict[str, str]) -> list[str]:
    """Return a line for each path and its reason. A long list is folded by reason and directory."""
    if len(reasons) <= _MAX_UNFOLDED:
        # A directory that the daemon has folded has the number of its files before the reason.
        return [
            "{} ({}): {}".format(path, *reason.partition(": ")[::2]) if path.endswith("/") else f"{path}: {reason}"
            for path, reason in reasons.items()
        ]
    groups: dict[tuple[str, str], list[str]] = {}
    for path, reason in reasons.items():
        groups.setdefault((path.partition("/")[0], reason), []).append(path)
    return [
        f"{os.path.commonpath(paths)}/ ({len(paths):,} files): {reason}" if paths[1:] else f"{paths[0]}: {reason}"
        for (_, reason), paths in groups.items()
    ]


def detail(approval: dict[str, Any]) -> list[str]:
    """Return the lines of an approval's detail. Show them behind a bar, so that none can pass for our own output."""
    return str(approval["detail"]).removesuffix("\n").split("\n") if approval["detail"] else []


def allowed(approval: dict[str, Any], scope: str) -> str:
    """Describe what approving with `scope` has allowed."""
    if scope == "once":
        return f"{approval['subject']} {'once' if approval['waiting'] else 'for its next try'}"
    return f"{approval['covers']}{', and added that to your config' if scope == 'always' else ''}"
