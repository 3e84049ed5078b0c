"""A live task's policy, which only the user's approvals can widen."""

from collections.abc import Callable

from agentguard.errors import AgentGuardError
from agentguard.policy.load import granted
from agentguard.policy.schema import Policy
from agentguard.policy.verdicts import Question
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.runner.daemon_link import DaemonLink
from agentguard.runner.reporter import Reporter

_MAX_SUGGESTED = 25


class RuntimePolicy:
    """Holds the runner's one copy of the policy, and asks the user through the daemon."""

    def __init__(self, policy: Policy, daemon: DaemonLink, reporter: Reporter) -> None:
        self.policy = policy
        self.on_change: list[Callable[[Policy], None]] = []
        self._daemon, self._reporter = daemon, reporter

    def widen(self, grant: messages.Grant) -> None:
        self.policy = granted(self.policy, grant.entries, grant.table)
        for adopt in self.on_change:
            adopt(self.policy)

    async def ask(self, question: Question) -> str | None:
        """Ask the user for approval. Return None if it is granted, or else the reason."""
        try:
            why_not: str | None = await self._daemon.call(messages.Ask(question), str | None)
        except (ChannelClosedError, AgentGuardError):
            return "nobody could be asked, since agentguard's daemon was not running"
        return why_not

    def suggest(self, question: Question | None) -> None:
        """Note the config entries that would have allowed a refused action."""
        if not question or not question.grant:
            return
        for key, items in question.grant.items():
            listed = self._reporter.state.suggested.setdefault(question.table, {}).setdefault(key, [])
            listed += [item for item in items if item not in listed][: _MAX_SUGGESTED - len(listed)]
        self._reporter.progress(state=True)
