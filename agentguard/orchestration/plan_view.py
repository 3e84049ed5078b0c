"""Describes a plan's steps with their state and cost, for the command line, its JSON and the TUI."""

import graphlib
from collections.abc import Mapping
from typing import Any

import msgspec

from agentguard.orchestration.plan_file import Plan
from agentguard.orchestration.plan_record import PlanRecord, PlanStore, StepRecord
from agentguard.util.money import dollars

MARKS = {"done": "✓", "failed": "✗", "error": "✗", "blocked": "·", "waiting": "○"}  # any other state is under way


def depths(plan: Plan) -> dict[str, int]:
    """Return each step's distance from the first ones, ordered by that and then as in the file."""
    after, found = {step.name: step.after for step in plan.steps}, dict[str, int]()
    for name in graphlib.TopologicalSorter(after).static_order():
        found[name] = max((found[one] + 1 for one in after[name]), default=0)
    return {name: found[name] for name in sorted(after, key=found.__getitem__)}


def describe(store: PlanStore, record: PlanRecord, tasks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return what `plan show --json` prints. `tasks` has the present records of tasks, by name."""
    tasks = {name: task for name, task in tasks.items() if task.get("group") == record.name}
    steps: dict[str, dict[str, Any]] = {}
    for name, depth in depths(record.plan).items():
        step, own = record.plan.step(name), record.steps.get(name, StepRecord())
        is_blocked = any(steps[one]["state"] in ("failed", "error", "blocked") for one in step.after)
        steps[name] = {
            "name": name,
            "after": list(step.after),
            "depth": depth,
            "state": "error" if own.error else "blocked" if is_blocked and own.state == "waiting" else own.state,
            "task": own.tasks[-1] if own.tasks else None,
            "verifier": own.verifiers[-1] if own.verifiers else None,
            "runs": own.runs,
            "setbacks": msgspec.to_builtins(list(own.setbacks)),
            "report": own.report,
            "held": list(own.held),
            "error": own.error,
            "cost": _cost(own, tasks),
        }
    answers, is_done = store.answers(), all(step["state"] == "done" for step in steps.values())
    has_failed = any(step["state"] in ("failed", "error") for step in steps.values())
    costs, result = [_cost(own, tasks) for own in record.steps.values()], tasks.get(record.name, {})
    return {
        "name": record.name,
        "state": "done" if is_done else "running" if store.is_running() else "failed" if has_failed else "paused",
        "file": record.file,
        "branch": result.get("branch"),
        "cost": _total(costs),
        "budget": result.get("group_budget", record.budget),
        "spec": record.plan.spec,
        "steps": list(steps.values()),
        "proposals": [
            {"number": number, "step": one.step, "text": one.text, "accepted": answers.get(number)}
            for number, one in enumerate(record.proposals, 1)
        ],
    }


def _total(costs: list[float | None]) -> float | None:
    return None if None in costs else round(sum(filter(None, costs), 0.0), 10)


def _cost(own: StepRecord, tasks: Mapping[str, Mapping[str, Any]]) -> float | None:
    """Sum the cost of a step's tasks and verifiers. That of a removed one is in the record."""
    live = {name: tasks[name]["cost"] for name in (*own.tasks, *own.verifiers) if name in tasks}
    return _total(list((own.costs | live).values()))


def amount(cost: float | None) -> str:
    return "unpriced" if cost is None else dollars(cost) if cost else ""


def heading(plan: Mapping[str, Any]) -> str:
    done = sum(step["state"] == "done" for step in plan["steps"])
    cost = amount(plan["cost"])
    cost = f"{cost or dollars(0)} of {dollars(plan['budget'])}" if plan["budget"] else cost
    return f"{plan['name']}: {plan['state']}, {done} of {len(plan['steps'])} steps" + f", {cost}" * bool(cost)


def label(step: Mapping[str, Any]) -> str:
    """Return a step's mark and name, indented by its depth."""
    return f"{'  ' * min(step['depth'], 8)}{MARKS.get(step['state'], '●')} {step['name']}"


def remark(step: Mapping[str, Any]) -> str:
    """Return the one thing that is most worth knowing of a step."""
    if step["error"]:
        return str(step["error"])
    if step["state"] != "done":
        return str(step["setbacks"][-1]["summary"]) if step["setbacks"] else ""
    if step["held"]:
        return f"held: {', '.join(step['held'])}"
    return "went back: " + ", ".join(one["kind"] for one in step["setbacks"]) if step["setbacks"] else ""
