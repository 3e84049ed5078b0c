"""What came of a task, in a few lines."""

from __future__ import annotations

from agentguard.cli.say import count

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ENDINGS = {
    "stop": "was stopped",
    "timeout": "reached its time limit",
    "crash": "was cut short: its sandbox or the daemon died",
}


def changes(task: dict[str, Any]) -> str:
    size = f"{count(task['files_changed'], 'file')} changed (+{task['insertions']} -{task['deletions']})"
    return f"{count(task['commits'], 'commit')}, {size}"


def details(task: dict[str, Any], most: int | None) -> list[tuple[str, str]]:
    """What was held, left and refused, as labelled rows; at most so many of each."""
    refused = [
        f"{one['host']}:{one['port']} ({count(one['count'], 'time')}); to allow it, {one['fix']}"
        for one in task["refused"]
    ]
    groups = {
        "held": [f"{path}: {reason}" for path, reason in task["held_reasons"].items()],
        "not exported": task["left"],
        "refused": refused,
    }
    rows = []
    for label, items in groups.items():
        rows += [(label, item) for item in items[:most]]
        if most is not None and len(items) > most:
            rows.append((label, f"and {len(items) - most} more: agentguard show {task['name']}"))
    return rows


def summary(task: dict[str, Any]) -> list[str]:
    name, branch = task["name"], task["branch"]
    ending = _ENDINGS.get(task["ended_by"]) or (
        f"exited with status {task['exit_code']}" if task["exit_code"] else "finished"
    )
    rows = details(task, 3)
    if task["state"] == "failed":
        outcome = f"Its work could not be exported: {task['error']}"
        rows.append(("next", f"The worktree is kept. To try again: agentguard stop {name}"))
    elif branch:
        outcome = f"{changes(task)}, on {branch}."
        review = f"git diff {task['base'][:10]} {branch}" if task["base"] else f"git log -p {branch}"
        rows += [("review", review), ("merge", f"git merge {branch}")]
    else:
        outcome = "Nothing changed, so there is no branch."
        if not task.get("removed") and not task["left"]:
            rows.append(("next", f"agentguard rm {name}"))
    width = max((len(label) for label, _ in rows), default=0) + 1
    return [
        f"agentguard: {name} {ending}. {outcome}",
        *(f"  {label + ':':{width}} {text}" for label, text in rows),
    ]
