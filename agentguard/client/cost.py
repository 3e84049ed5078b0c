"""Describes what a task has used of models."""

from __future__ import annotations

from agentguard.util.money import dollars

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KINDS = {"input": "input", "cache_read": "cache read", "cache_write": "cache write", "output": "output"}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def spent(task: dict[str, Any]) -> float:
    return float(sum(one["cost"] or 0 for one in task.get("models", ())))


def amount(task: dict[str, Any]) -> str:
    """Return a task's cost: with `~` if a part is estimated, and with `+` if a part has no price."""
    if not (models := task.get("models")):
        return ""
    if all(one["cost"] is None for one in models):
        return "unpriced"
    return "~" * any(one["estimated"] for one in models) + dollars(spent(task)) + "+" * (task["cost"] is None)


def cell(task: dict[str, Any]) -> str:
    """Return a task's cost and budget for a table."""
    return f"{amount(task) or dollars(0)} of {dollars(task['budget'])}" if task.get("budget") else amount(task)


def tokens(counts: dict[str, Any]) -> str:
    return (", ".join(f"{counts[key]:,} {kind}" for key, kind in _KINDS.items() if counts[key]) or "no") + " tokens"


def line(task: dict[str, Any]) -> str:
    """Describe the cost and the tokens of a task that has used a model or has a budget."""
    models = task.get("models", ())
    paid = " at API prices, on your subscription" * bool(models and all(one["subscription"] for one in models))
    return cell(task) + paid + (f"; {tokens(task['tokens'])}" if models else "")


def of_model(one: dict[str, Any]) -> str:
    price = "no price" if one["cost"] is None else dollars(one["cost"]) + " at API prices" * one["subscription"]
    estimated = f" ({one['estimated']} estimated)" if one["estimated"] else ""
    return f"{one['model']}: {price}; {_count(one['requests'], 'request')}{estimated}; {tokens(one['tokens'])}"


def of_group(group: str, tasks: list[dict[str, Any]]) -> str:
    """Describe what a group has spent, given all tasks."""
    members = [task for task in tasks if task.get("group") == group]
    used = dollars(sum(spent(task) + task["cost_of_removed"] for task in members))
    used += "+" * any(task["cost"] is None for task in members)
    budget = next((f" of {dollars(task['group_budget'])}" for task in members if task["group_budget"]), "")
    return f"{group}: {_count(len(members), 'task')}, {used}{budget}"
