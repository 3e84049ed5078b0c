"""Raises budgets when the user approves, and admits the requests of tasks that share one.

A task's own budget is enforced by its runner. A group's is enforced here, by the same rule: a request is admitted while
what the group has spent, with the most that its requests in flight can cost, is under the budget.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from agentguard.daemon.state.approvals import Approvals, DeclinedError, Effect
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.task import Task
from agentguard.errors import AgentGuardError, InvalidArgumentError
from agentguard.policy.values import seconds
from agentguard.policy.verdicts import Question
from agentguard.protocol.events import DaemonEvent, TaskChanged, TaskRemoved
from agentguard.protocol.usage import spent
from agentguard.util.money import dollars

if TYPE_CHECKING:
    from agentguard.daemon.runners.handle import Runner

_OF_GROUP = "raise the budget of the group "


def _raised(used: float, step: float) -> float:
    """Return the budget that leaves about `step` to spend, in whole cents unless the step is smaller."""
    return round(step + (math.ceil(round(used * 100, 6)) / 100 if step >= 0.01 else used), 10)


class Budgets:
    """The budgets of all tasks and groups. Each task of a group has the group's budget in its record."""

    def __init__(
        self,
        database: Database,
        approvals: Approvals,
        task: Callable[[str], Task],
        runner: Callable[[str], "Runner | None"],
    ) -> None:
        self._database, self._approvals, self._task, self._runner = database, approvals, task, runner
        self._groups: dict[str, str | None] | None = None  # each task's, the oldest task first; read at the first use
        self._changed = asyncio.Event()
        self._grouped: set[str] = set()  # the tasks whose changes a waiting request has to hear of
        database.events.listen(self._on_event)

    def _on_event(self, event: DaemonEvent) -> None:
        if self._groups is not None and isinstance(event, TaskChanged):
            self._groups[event.name] = event.task["group"]
        elif self._groups is not None and isinstance(event, TaskRemoved):
            self._groups.pop(event.name, None)
        if isinstance(event, TaskRemoved) or (isinstance(event, TaskChanged) and event.name in self._grouped):
            self.notify_changed()

    def notify_changed(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _members(self, group: str | None) -> Iterator[Task]:
        """Yield a group's tasks, the oldest first, without reading the record of any other."""
        if not group:
            return iter(())
        if self._groups is None:
            self._groups = {task.name: task.group for task in self._database.all()}
        names = [name for name, its in self._groups.items() if its == group]
        return (self._task(name) for name in names if self._database.find(name))

    def join(self, task: Task) -> None:
        """Give a new task the budget of its group, which the group's first task has set."""
        if not (first := next(self._members(task.group), None)):
            return
        if task.group_budget not in (None, first.group_budget, first.group_budget_step):
            has = f"a budget of {dollars(first.group_budget)}" if first.group_budget else "no budget"
            raise InvalidArgumentError(
                f"the group {task.group} has {has}, and only its first task can set one.",
                "Leave the group's budget out, or name another group.",
            )
        task.group_budget, task.group_budget_step = first.group_budget, first.group_budget_step

    def leave(self, task: Task) -> None:
        """Keep what a task that is being removed has spent in its group's accounts."""
        amount = spent(task.models) + task.cost_of_removed
        if amount and (heir := next((one for one in self._members(task.group) if one.name != task.name), None)):
            heir.cost_of_removed = round(heir.cost_of_removed + amount, 10)
            self._database.save(heir)

    async def raise_own(self, runner: "Runner") -> float:
        """Return a task's budget once it is more than what is spent. Raise AgentGuardError if the user declines."""
        task = runner.task
        while (budget := task.budget or math.inf) <= (used := spent(task.models)):
            new = _raised(used, task.budget_step or budget)

            async def carry_out(allow: bool, _: str, new: float = new) -> None:
                if allow:
                    task.budget = max(task.budget or 0, new)
                    self._database.save(task)

            why = f"It has spent {dollars(used)}. Its next request to a model waits, and fails after a no."
            question = Question("budget", f"raise the budget from {dollars(budget)} to {dollars(new)}", "", why)
            if (why_not := await self._ask(runner, question, carry_out)) and task.budget == budget:
                raise AgentGuardError(
                    f"this task has spent {dollars(used)} of its budget of {dollars(budget)}, and {why_not}.",
                    f"The user can approve more, or run: agentguard resume --budget USD {task.name}",
                )
        return min(budget, 1e15)

    async def reserve(self, runner: "Runner", number: int, amount: float) -> None:
        """Wait until the group's budget has room for a request. Raise AgentGuardError if the user declines more."""
        task = runner.task
        while budget := task.group_budget:
            members, changed = list(self._members(task.group)), self._changed
            self._grouped.update(one.name for one in members)
            used = round(sum(spent(one.models) + one.cost_of_removed for one in members), 10)
            reserved = sum(other.reserved for one in members if (other := self._runner(one.name)))
            if used + reserved < budget:
                runner.granted = number, amount
                return
            if used < budget:
                await changed.wait()
            elif (why_not := await self._ask_for_group(runner, budget, used)) and task.group_budget == budget:
                raise AgentGuardError(
                    f"the group {task.group} has spent {dollars(used)} of its budget of {dollars(budget)}, and"
                    f" {why_not}.",
                    "The user can approve more at the next request.",
                )

    async def _ask_for_group(self, runner: "Runner", budget: float, used: float) -> str | None:
        group, new = runner.task.group, _raised(used, runner.task.group_budget_step or budget)
        start = f"{_OF_GROUP}{group} from "

        async def carry_out(allow: bool, _: str) -> None:
            for task in self._members(group) if allow else ():
                task.group_budget = max(task.group_budget or 0, new)
                self._database.save(task)
            # One answer stands for all its tasks.
            self._approvals.withdraw_matching(lambda one: one.kind == "budget" and one.subject.startswith(start))

        why = f"Its tasks have spent {dollars(used)}. Their next requests to models wait, and fail after a no."
        question = Question("budget", f"{start}{dollars(budget)} to {dollars(new)}", "", why)
        return await self._ask(runner, question, carry_out)

    async def _ask(self, runner: "Runner", question: Question, effect: Effect) -> str | None:
        asking = runner.frozen.policy.approvals
        try:
            await self._approvals.ask(
                runner.task.name, question, effect, seconds=seconds(asking.timeout), notify=asking.notify
            )
        except DeclinedError as why:
            return str(why)
        return None
