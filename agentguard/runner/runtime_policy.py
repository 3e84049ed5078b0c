"""A live task's policy, which only the user's approvals can widen."""

import asyncio
import functools
from collections.abc import Callable

import msgspec

from agentguard.daemon.planning.planner import LaunchPlan
from agentguard.daemon.state.approvals import Approvals, DeclinedError
from agentguard.daemon.state.database import Database
from agentguard.policy.load import granted
from agentguard.policy.schema import Policy
from agentguard.policy.values import seconds
from agentguard.policy.verdicts import Question

_MAX_SUGGESTED = 25

# Keeps two "always" answers from editing the config at once.
_remembering = asyncio.Lock()


class RuntimePolicy:
    """Holds a task's current policy, asks the user for approvals, and applies what they grant."""

    def __init__(self, launch: LaunchPlan, database: Database, approvals: Approvals) -> None:
        self.on_change: list[Callable[[Policy], None]] = []
        self._task, self._frozen, self._config = launch.task, launch.frozen, launch.config
        self._database, self._approvals = database, approvals
        self._task.suggested = {}

    @property
    def policy(self) -> Policy:
        return self._frozen.policy

    async def ask(self, question: Question) -> str | None:
        """Ask the user for approval. Return None if it is granted, or else the reason."""
        asking = self.policy.approvals
        effect = functools.partial(self._carry_out, question)
        try:
            await self._approvals.ask(
                self._task.name, question, effect, seconds=seconds(asking.timeout), notify=asking.notify
            )
        except DeclinedError as why:
            return str(why)
        return None

    def withdraw(self) -> None:
        """Cancel the task's pending approvals."""
        self._approvals.withdraw(self._task.name)

    def suggest(self, question: Question | None) -> None:
        """Note on the task's record the config entries that would have allowed a refused action."""
        if not question or not question.grant:
            return
        for key, items in question.grant.items():
            listed = self._task.suggested.setdefault(question.table, {}).setdefault(key, [])
            listed += [item for item in items if item not in listed][: _MAX_SUGGESTED - len(listed)]

    async def _carry_out(self, question: Question, allow: bool, scope: str) -> None:
        """Add an approval's grant to the task's policy, and for "always" to the user's config too."""
        if not allow or scope == "once" or not question.grant:
            return
        if scope == "always":
            from agentguard.policy.persist_approval import remember

            async with _remembering:
                await asyncio.to_thread(remember, self._config, question.grant, question.table)
        self._frozen = msgspec.structs.replace(
            self._frozen, policy=granted(self.policy, question.grant, question.table)
        )
        self._database.refreeze(self._task, self._frozen)  # so that it holds after a resume too
        for adopt in self.on_change:
            adopt(self.policy)
