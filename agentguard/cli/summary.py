"""Formats a short summary of a task's outcome."""

from __future__ import annotations

from agentguard.cli.output import count, size
from agentguard.util import wording

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ENDINGS = wording.ENDINGS | {"crash": "was cut short: its sandbox or the daemon died"}


def _refusal(one: dict[str, Any]) -> str:
    what = f"{wording.refused(one)} ({count(one['count'], 'time')})"
    why = "" if one["reason"] == "it is not an allowed host" else f": {one['reason']}"
    return what + why + (f"; to allow it, {one['fix']}" if one["fix"] else "")


def alert(one: dict[str, Any]) -> str:
    """Describe an alert in one line."""
    what = one["detail"] if one["kind"] in ("limit", "audit") else f"{one['subject']}: {one['detail']}"
    return what + (f" ({one['count']} times)" if one.get("count", 1) > 1 else "")


def used(task: dict[str, Any]) -> str:
    """Describe the CPU time, memory, disk and traffic that a task used."""
    amounts = task["used"]
    sizes = {
        "of memory": amounts["memory"],
        "of disk": amounts["disk"],
        "sent": task["sent"],
        "received": task["received"],
    }
    return ", ".join([f"{amounts['cpu_seconds']:g} s of CPU", *(f"{size(n)} {what}" for what, n in sizes.items() if n)])


def _toml(value: object) -> str:
    import json

    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)


def suggestion(task: dict[str, Any]) -> list[str]:
    """Return the config lines that would allow what was refused for lack of a rule."""
    lines = []
    for table, lists in task.get("suggested", {}).items():
        lines += [f"[{table}]", *(f"{key} = {_toml(items)}" for key, items in lists.items())]
    return ["  To allow what was refused, add to your config:", *(f"    {line}" for line in lines)] if lines else []


def _is_old_news(one: dict[str, Any], task: dict[str, Any]) -> bool:
    return bool(task["ended"]) and (one["subject"].endswith(" near") or one["subject"] == "timeout")


def _paths(reasons: dict[str, str]) -> list[str]:
    if not reasons:
        return []
    from agentguard.client.formatting import folded  # it loads datetime, which most runs do not need

    return folded(reasons)


def details(task: dict[str, Any], most: int | None) -> list[tuple[str, str]]:
    """Return labelled rows for what was held, flagged, not exported or refused,
    and for alerts: up to `most` of each.
    """
    alerts, kept = task.get("alerts", ()), task.get("your_commits")
    groups = {
        "held": _paths(task["held_reasons"]),
        "flagged": _paths(task["flagged"]),
        "not exported": task["left"],
        "yours": [f"the task has dropped commits of yours; they are on {kept}"] if kept else [],
        "refused": list(map(_refusal, task["refused"])),
        "limit": [alert(one) for one in alerts if one["kind"] == "limit" and not _is_old_news(one, task)],
        "alert": [alert(one) for one in alerts if one["kind"] not in ("limit", "refused", "protected")],
    }
    rows = []
    for label, items in groups.items():
        rows += [(label, item) for item in items[:most]]
        if most is not None and len(items) > most:
            rows.append((label, f"and {len(items) - most} more: agentguard show {task['name']}"))
    return rows


def summary(task: dict[str, Any]) -> list[str]:
    """Return the lines that tell how a task ended and what to do next."""
    name, branch = task["name"], task["branch"]
    ending = _ENDINGS.get(task["ended_by"]) or (
        f"exited with status {task['exit_code']}" if task["exit_code"] else "finished"
    )
    rows = details(task, 3)
    if cause := task.get("likely_cause"):
        rows.insert(0, ("likely cause", f"it lacked {wording.left_out(cause)}"))
    if task.get("models"):
        from agentguard.client import cost  # most commands use no model

        rows.append(("cost", cost.line(task)))
    if task["state"] == "failed":
        outcome = f"Its work could not be exported: {task['error']}"
        rows.append(("next", f"The worktree is kept. To try again: agentguard stop {name}"))
    elif branch:
        outcome = f"{wording.changes(task)}, on {branch}."
        # `--rm` has left only the branch.
        review, merge = (f"git diff HEAD...{branch}", f"git merge {branch}")
        if not task.get("removed"):
            review, merge = f"agentguard diff {name}", f"agentguard {'apply' if task['from_edits'] else 'merge'} {name}"
        rows.append(("review", review))
        rows += [("release", f"agentguard release {name} PATH...")] if task["held"] else []
        rows += [] if task.get("unfinished") or task.get("merged") else [("merge", merge)]
    else:
        kept = task.get("keeps_work", True)
        nothing = "Nothing came out" if task["left"] else "Nothing changed" + " in the repository" * bool(task["held"])
        outcome = f"{nothing}, so there is no branch." if kept else "As its policy asks, nothing of it is kept."
        if task["held"]:
            rows.append(("release", f"agentguard release {name} PATH..."))
        elif not task.get("removed") and not task["left"]:
            rows.append(("next", f"agentguard rm {name}, or for all such tasks: agentguard gc"))
    if task.get("checkpoint") and (task["left"] or task["state"] == "failed"):
        rows.append(("earlier", f"agentguard checkpoints {name}"))
    # An agent's own closing message names a command that finds no conversation outside the task.
    has_conversation = task.get("agent_mode") == "interactive" and task.get("keeps_work") and not task.get("removed")
    if task["ended_by"] == "crash" or task.get("unfinished") or has_conversation:
        rows.append(("go on", f"agentguard resume {name}"))
    return [f"agentguard: {name} {ending}. {outcome}", *labelled(rows), *suggestion(task)]


def labelled(rows: list[tuple[str, str]]) -> list[str]:
    """Format (label, text) rows as indented, aligned lines."""
    width = max((len(label) for label, _ in rows), default=0) + 1
    return [f"  {label + ':':{width}} {text}" for label, text in rows]
