"""What the meter needs of a task's accounts, and one request's entry in them."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from agentguard.protocol.usage import Usage
from agentguard.proxy.metering.requests import ModelRequest
from agentguard.proxy.metering.responses import UsageReport, estimated_tokens

_TOKENS_A_SECOND = 250  # what a model is taken to write unseen, as reasoning, in an answer that gives no count


class BudgetRefusedError(Exception):
    """A request may not be sent. The message says why, for the agent to show."""

    def body(self) -> dict[str, Any]:
        """Return an error that the SDKs of Anthropic, OpenAI, Google and AWS all read, and none retries."""
        message = f"agentguard: {self}"
        error = {"type": "invalid_request_error", "code": "budget_exceeded", "message": message}
        return {"type": "error", "status": 400, "error": error, "message": message}


@dataclass(eq=False)
class Entry:
    """One request, from its admission to its charge."""

    request: ModelRequest
    subscription: bool
    report: UsageReport = field(default_factory=UsageReport)
    reserved: float = 0.0  # dollars
    began: float = field(default_factory=time.monotonic)
    is_billable: bool = False  # the server has it, and has not refused it
    is_complete: bool = False  # its answer has come to its end

    def usage(self, context_window: int | None, *, seconds: float, has_budget: bool) -> Usage:
        """Return what the server has reported, and estimate what it has not.

        Under a budget the estimate is a high one, since a task can ask for an answer that has no counts.
        """
        request, report, usage = self.request, self.report, self.report.usage
        if report.is_final:
            return usage
        prompt, output = estimated_tokens(request.size), max(usage.tokens.output, report.seen_output)
        if has_budget and not report.has_failed:
            unseen = request.max_output if request.is_background else int(seconds * _TOKENS_A_SECOND)
            output = max(output, min(unseen, request.max_output))
            if self.is_complete or request.is_background:
                prompt = request.max_prompt(context_window)
        counted = usage.tokens.input if usage.tokens.prompt else prompt
        return msgspec.structs.replace(
            usage, tokens=msgspec.structs.replace(usage.tokens, input=counted, output=output)
        )


class Ledger(Protocol):
    """A task's accounts."""

    @property
    def has_budget(self) -> bool: ...

    async def admit(self, entry: Entry) -> None:
        """Wait until the budget has room for a request, and reserve that. Raises BudgetRefusedError."""

    async def admit_uncounted(self, what: str) -> None:
        """Ask the user about an API that the budget cannot count. Raises BudgetRefusedError."""

    def settle(self, entry: Entry) -> None:
        """Charge a request that has ended, and release its reservation."""
