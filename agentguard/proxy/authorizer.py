"""Authorizes connections and requests: applies the rules, finds package indexes, asks the user, records verdicts."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from agentguard.policy.hosts import Target
from agentguard.policy.network import NetworkRules
from agentguard.policy.verdicts import Question, Verdict
from agentguard.proxy.http.messages import RequestRejectedError
from agentguard.proxy.streams import Traffic
from agentguard.util.aio import run_until


class ProxyObserver(Protocol):
    """Receives the proxy's events, and puts its questions to the user."""

    async def ask(self, question: Question) -> str | None:
        """Ask the user for approval. Return None for a yes, or else the reason for the refusal."""

    def record(self, target: Target, verdict: Verdict, request: str) -> None:
        """Record a final verdict, allow or deny. `request` is empty for a connection."""

    def carried(self, target: Target, traffic: Traffic) -> None:
        """Record the traffic of a connection to a server that has closed."""

    def used(self, credential: str, target: Target, request: str) -> None: ...

    def alert_wrong_host(self, credential: str, target: Target) -> None:
        """Report that a credential's placeholder is being sent to a host that is not its own."""


class NullObserver:
    """An observer that ignores events and approves nothing, for a proxy that serves no task."""

    async def ask(self, question: Question) -> str | None:
        return "nobody is asked"

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    record = carried = used = alert_wrong_host = _ignore


class Waiting(Protocol):
    """A client that waits for a verdict."""

    async def gone(self) -> None:
        """Wait until the client has left."""


class ConnectionRefusal(RequestRejectedError):
    """A 403 response for a connection or request that was denied."""

    def __init__(self, what: str, verdict: Verdict) -> None:
        fix = f" To allow it, the user can {verdict.fix}." if verdict.fix else ""
        super().__init__(403, f"{what} was refused: {verdict.reason}.{fix}")
        self.verdict = verdict


class Authorizer:
    """Applies one task's network rules, asking the user where they say so."""

    def __init__(
        self, rules: NetworkRules, observer: ProxyObserver, find_indexes: Callable[[str], Awaitable[dict[Target, bool]]]
    ) -> None:
        self.rules = rules
        self._observer = observer
        self._find_indexes = find_indexes

    async def _knowing_indexes(self, host: str, decide: Callable[[], Verdict]) -> Verdict:
        """Call `decide`, looking up package indexes only if the host is unknown, since the tools are slow to query."""
        if decide().unknown:
            found = await self._find_indexes(host)
            self.rules.indexes |= found
        return decide()

    async def name(self, host: str) -> bool:
        """Tell whether a host may be resolved: whether any connection to it could be allowed."""
        verdict = await self._knowing_indexes(host, lambda: self.rules.name(host))
        if verdict.action == "deny":
            # A look-up names no port.
            question = verdict.question and verdict.question._replace(grant={"allow": [host]})
            self._observer.record(Target(host, 443), verdict._replace(question=question), "")
        return verdict.action != "deny"

    async def connection(self, target: Target, client: Waiting) -> bool:
        """Authorize a connection, or raise ConnectionRefusal. Return whether it needed the user's approval."""
        verdict = await self._knowing_indexes(target.host, lambda: self.rules.connection(target))
        await self.settle(target, verdict, client)
        return verdict.action == "ask"

    async def settle(self, target: Target, verdict: Verdict, client: Waiting, request: str = "") -> None:
        """Record a verdict, asking the user first if it says so, and raise ConnectionRefusal on a denial.

        The question is withdrawn if the client disconnects.
        """
        if verdict.action == "ask":
            assert verdict.question is not None
            left = ConnectionResetError()
            try:
                why_not = await run_until(self._observer.ask(verdict.question), client.gone(), left)
            except (ConnectionResetError, asyncio.CancelledError):
                self.refuse(target, verdict._replace(reason=f"{verdict.reason}, and nobody had answered"), request)
                raise
            verdict = verdict._replace(reason=f"{verdict.reason}, and {why_not or 'the user said yes'}")
            verdict = verdict._replace(action="deny" if why_not else "allow")
        if verdict.action == "deny":
            raise self.refuse(target, verdict, request)
        self._observer.record(target, verdict, request)

    def refuse(self, target: Target, verdict: Verdict, request: str = "") -> ConnectionRefusal:
        """Record a denial, and return the exception to raise for it."""
        self._observer.record(target, verdict._replace(action="deny"), request)
        return ConnectionRefusal(request or str(target), verdict)
