"""Keeps a run's accounts of tokens and dollars, and admits its requests to models by its budget.

A request is admitted while what is spent, with the most that the requests in flight can cost, is under the budget. So
only the last one to be admitted can go over it.
"""

import asyncio
import contextlib
import fnmatch
import time
from collections.abc import Coroutine
from typing import Any

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.policy.values import seconds
from agentguard.policy.verdicts import Question
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.usage import MAX_MODELS, ModelPrice, ModelUsage, Rates, Spending, spent
from agentguard.proxy.metering.ledger import BudgetRefusedError, Entry
from agentguard.runner.daemon_link import DaemonLink
from agentguard.runner.reporter import Reporter
from agentguard.runner.runtime_policy import RuntimePolicy
from agentguard.util import timeouts
from agentguard.util.aio import run_until

UNKNOWN_MODEL, OTHER_MODELS = "(unknown)", "(others)"

_UNBOUNDED = 1e12  # dollars: more than any budget, so that such a request runs alone
_RETRY_SECONDS = 0.25  # while there is no daemon
_CLOSE_SECONDS = timeouts.scaled(20)


class RunLedger:
    """The accounts of one run, which go on from those of the task's earlier runs."""

    def __init__(
        self, config: messages.Configure, daemon: DaemonLink, reporter: Reporter, policy: RuntimePolicy
    ) -> None:
        self._daemon, self._reporter, self._policy = daemon, reporter, policy
        self._budget, self._shares_budget = config.budget, config.shares_budget
        self._spending = reporter.state.spending = config.state.spending or Spending()
        self._prices: dict[tuple[str, str], asyncio.Task[ModelPrice | None]] = {}
        self._in_flight: set[Entry] = set()
        self._allowed_uncounted: set[str] = set()
        self._answered_unpriced: dict[str, str] = {}  # by origin, for requests that name no model
        self._admitting = asyncio.Lock()
        self._settled = asyncio.Event()
        self._charging: set[asyncio.Task[None]] = set()
        self._is_closing = False
        self._closed = asyncio.Event()

    @property
    def has_budget(self) -> bool:
        return self._budget is not None or self._shares_budget

    async def _call(self, message: messages.RunnerCall, result: Any, patience: float) -> Any:
        """Call the daemon. While there is none, wait up to `patience` seconds for the next, as after a restart."""
        deadline = None
        while True:
            self._reporter.flush()  # the daemon decides by the accounts
            try:
                return await self._daemon.call(message, result)
            except ChannelClosedError:
                deadline = deadline or time.monotonic() + patience
                if self._is_closing or time.monotonic() >= deadline:
                    raise AgentGuardError("agentguard's daemon is not running") from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _price(self, origin: str, model: str) -> ModelPrice | None:
        """Return a model's price: the user's own, or else the table's. Raises AgentGuardError."""
        for own in self._policy.policy.prices:
            if fnmatch.fnmatchcase(model.lower(), own.model.lower()):
                read = own.input if own.cache_read is None else own.cache_read
                write = own.input if own.cache_write is None else own.cache_write
                return ModelPrice([Rates(own.input, own.output, read, write, write)])
        key = origin, model
        if not model or (key not in self._prices and len(self._prices) >= MAX_MODELS):
            return None
        if key not in self._prices:
            call = self._call(messages.LookUpPrice(origin, model), ModelPrice | None, float("inf"))
            late = AgentGuardError("the run has ended")
            self._prices[key] = asyncio.create_task(run_until(call, self._closed.wait(), late))
        try:
            return await asyncio.shield(self._prices[key])
        except AgentGuardError:
            self._prices.pop(key, None)
            raise

    @property
    def _patience(self) -> float:
        return seconds(self._policy.policy.approvals.timeout)

    async def admit(self, entry: Entry) -> None:
        request = entry.request
        try:
            async with asyncio.timeout(max(self._patience, _CLOSE_SECONDS)):
                price = await self._price(request.origin, request.model)
        except (AgentGuardError, TimeoutError) as error:
            why = error.message.rstrip(".") if isinstance(error, AgentGuardError) else "the daemon does not answer"
            raise self._refusal(f"the price of {request.model} cannot be looked up: {why}.") from None
        most = _UNBOUNDED
        if price and request.is_readable:
            prompt = request.max_prompt(price.context_window)
            most = min(price.greatest_cost(prompt, request.max_output, any_variant=request.has_variant), most)
        elif not price and (model := request.model or self._answered_unpriced.get(request.origin)):
            await self.admit_uncounted(f"the model {model}", " To give it a price, the user can add it to `prices`.")
        async with self._admitting:
            await self._wait_for_room()
            try:
                if self._shares_budget:
                    await self._decide(messages.Reserve(self._spending.admitted + 1, most), None)
                entry.reserved, entry.began = most, time.monotonic()
                self._in_flight.add(entry)
            finally:
                self._spending.admitted += 1
                self._report()

    async def _wait_for_room(self) -> None:
        while self._budget is not None and spent(self._spending.models) + self._spending.reserved >= self._budget:
            if spent(self._spending.models) >= self._budget:
                self._budget = await self._decide(messages.RaiseBudget(), float)
            else:
                self._settled.clear()
                await self._settled.wait()

    async def _decide(self, call: messages.RunnerCall, result: Any) -> Any:
        try:
            return await self._call(call, result, self._patience)
        except AgentGuardError as error:
            why = error.message
            if not error.fix:
                why = f"the budget allows no request to a model now: {why.rstrip('.')}."
            raise self._refusal(f"{why} {error.fix}".strip()) from None

    async def admit_uncounted(self, what: str, advice: str = "") -> None:
        if what not in self._allowed_uncounted:
            why = "The budget cannot count its cost. A yes lets the task use it without limit until this run ends."
            if why_not := await self._policy.ask(Question("budget", f"{what}, which has no price", "", why)):
                raise self._refusal(f"{what} has no price that the budget could count, and {why_not}.{advice}")
            self._allowed_uncounted.add(what)

    def _refusal(self, text: str) -> BudgetRefusedError:
        self._reporter.alerts.add("limit", f"budget: {text}", text.rstrip("."))
        return BudgetRefusedError(text)

    def settle(self, entry: Entry) -> None:
        if entry.is_billable:
            self._start(self._charge(entry, time.monotonic() - entry.began))
        else:
            self._release(entry)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._charging.add(job := asyncio.create_task(work))
        job.add_done_callback(self._charging.discard)

    async def _charge(self, entry: Entry, elapsed: float) -> None:
        """Charge a request at the price of the model that answered, or else of the one that was asked for."""
        request, report, price = entry.request, entry.report, None
        model = report.model or request.model or UNKNOWN_MODEL
        for name in filter(None, (report.model, request.model)):
            with contextlib.suppress(AgentGuardError):  # its tokens count in any case
                if price := await self._price(request.origin, name):
                    model = name
                    break
        if not price and not request.model:
            self._answered_unpriced[request.origin] = model
        usage = entry.usage(price.context_window if price else None, seconds=elapsed, has_budget=self.has_budget)
        cost = round(price.cost(usage), 10) if price else None
        total = self._total_of(model, is_priced=price is not None, subscription=entry.subscription)
        total.requests += 1
        total.estimated += not report.is_final
        total.tokens += usage.tokens
        total.cost = None if cost is None else min(round((total.cost or 0) + cost, 10), _UNBOUNDED)
        counts = msgspec.structs.asdict(usage.tokens)
        self._reporter.record("usage", model=model, **counts, cost=cost, estimated=not report.is_final)
        self._release(entry)

    def _total_of(self, model: str, *, is_priced: bool, subscription: bool) -> ModelUsage:
        models = self._spending.models
        known = {(one.model, one.cost is not None, one.subscription): one for one in models}
        if (model, is_priced, subscription) not in known and len(models) >= MAX_MODELS:
            model = OTHER_MODELS
        if not (total := known.get((model, is_priced, subscription))):
            models.append(total := ModelUsage(model, subscription=subscription))
        return total

    def _release(self, entry: Entry) -> None:
        self._in_flight.discard(entry)
        self._report()
        self._settled.set()

    def _report(self) -> None:
        self._spending.reserved = min(sum((one.reserved for one in self._in_flight), 0.0), _UNBOUNDED)
        self._reporter.progress(state=True)

    async def close(self) -> None:
        """Wait until each request that has ended is charged, without a price if none comes in time."""
        self._is_closing = True
        if self._charging:
            await asyncio.wait(self._charging, timeout=_CLOSE_SECONDS)
        self._closed.set()
        await asyncio.gather(*self._charging)
