"""Deciding, with the I/O that a pure decision leaves out: finding package indexes, asking a person, and the record."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from agentguard.policy.hosts import Target
from agentguard.policy.network import NetworkRules
from agentguard.policy.verdicts import Question, Verdict
from agentguard.proxy.http.http1 import RequestRejectedError
from agentguard.proxy.streams import Stream, Traffic
from agentguard.util.aio import run_until


class ProxyObserver(Protocol):
    async def ask(self, question: Question) -> str | None:
        """None for a yes; else why not."""

    def record(self, target: Target, verdict: Verdict, request: str) -> None:
        """The verdict allows or denies. `request` is empty for a connection."""

    def carried(self, target: Target, traffic: Traffic) -> None:
        """A connection to a server has closed."""

    def used(self, credential: str, target: Target, request: str) -> None: ...

    def misplaced(self, credential: str, target: Target) -> None:
        """Its placeholder is on its way to a host that is not its own."""


class NullObserver:
    """For a proxy that serves no task."""

    async def ask(self, question: Question) -> str | None:
        return "nobody is asked"

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    record = carried = used = misplaced = _ignore


class ConnectionRefusal(RequestRejectedError):
    def __init__(self, what: str, verdict: Verdict) -> None:
        fix = f" To allow it, the user can {verdict.fix}." if verdict.fix else ""
        super().__init__(403, f"{what} was refused: {verdict.reason}.{fix}")
        self.verdict = verdict


class Authorizer:
    def __init__(
        self, rules: NetworkRules, observer: ProxyObserver, find_indexes: Callable[[str], Awaitable[dict[Target, bool]]]
    ) -> None:
        self.rules = rules
        self._observer = observer
        self._find_indexes = find_indexes

    async def _knowing_indexes(self, host: str, decide: Callable[[], Verdict]) -> Verdict:
        """Tools are slow to ask, so that waits until the answer matters."""
        if decide().unknown:
            found = await self._find_indexes(host)
            self.rules.indexes |= found
        return decide()

    async def name(self, host: str) -> bool:
        """Whether any connection to the host could be allowed."""
        verdict = await self._knowing_indexes(host, lambda: self.rules.name(host))
        if verdict.action == "deny":
            # A look-up names no port.
            question = verdict.question and verdict.question._replace(grant={"allow": [host]})
            self._observer.record(Target(host, 443), verdict._replace(question=question), "")
        return verdict.action != "deny"

    async def connection(self, target: Target, client: Stream) -> bool:
        """Raises Refused. Returns whether it took a person's yes."""
        verdict = await self._knowing_indexes(target.host, lambda: self.rules.connection(target))
        await self.settle(target, verdict, client)
        return verdict.action == "ask"

    async def settle(self, target: Target, verdict: Verdict, client: Stream, request: str = "") -> None:
        """Raises Refused, unless the verdict or a person allows it. Nobody is kept waiting for a client that left."""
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
        self._observer.record(target, verdict._replace(action="deny"), request)
        return ConnectionRefusal(request or str(target), verdict)
