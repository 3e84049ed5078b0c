"""What a task has used of models: tokens, prices and cost."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

MAX_COUNT = 10**15
MAX_MODEL_NAME = 200
MAX_MODELS = 64  # that a task's record lists one by one, and that are looked up for one run

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
ModelName = Annotated[str, msgspec.Meta(max_length=MAX_MODEL_NAME)]


class Tokens(msgspec.Struct, frozen=True):
    """Counts of tokens. `input` is without the cached ones, and `output` includes reasoning."""

    input: Count = 0
    output: Count = 0
    cache_read: Count = 0
    cache_write: Count = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write

    def __add__(self, other: "Tokens") -> "Tokens":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Tokens(*(min(ours + theirs, MAX_COUNT) for ours, theirs in pairs))


class Usage(msgspec.Struct, frozen=True):
    """What one request has used."""

    tokens: Tokens = Tokens()
    cache_write_1h: int = 0  # the part of `cache_write` that is kept for an hour
    web_searches: int = 0
    variants: tuple[str, ...] = ()  # each KEY=VALUE, such as service_tier=priority


class Rates(msgspec.Struct, frozen=True):
    """Dollars for a million tokens or a thousand searches, in a request with a prompt of more than `above` tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    web_searches: float = 0
    above: int = -1
    variant: str = ""


class ModelPrice(msgspec.Struct, frozen=True):
    """All rates of a model. The first is its standard one."""

    rates: Annotated[list[Rates], msgspec.Meta(min_length=1)]
    context_window: int | None = None

    def cost(self, usage: Usage) -> float:
        """Return what a request costs, in dollars."""
        tokens = usage.tokens
        fitting = (one for one in self.rates if tokens.prompt > one.above and one.variant in ("", *usage.variants))
        rates = max(fitting, key=lambda one: (bool(one.variant), one.above))
        hourly = min(usage.cache_write_1h, tokens.cache_write)
        return (
            tokens.input * rates.input
            + tokens.output * rates.output
            + tokens.cache_read * rates.cache_read
            + (tokens.cache_write - hourly) * rates.cache_write
            + hourly * rates.cache_write_1h
            + usage.web_searches * rates.web_searches * 1000
        ) / 1e6

    def greatest_cost(self, prompt: int, output: int, *, any_variant: bool) -> float:
        """Return the most that a request costs whose prompt and output have at most so many tokens."""
        return max(
            (prompt * max(one.input, one.cache_write, one.cache_write_1h) + output * one.output) / 1e6
            for one in self.rates
            if prompt > one.above and (any_variant or not one.variant)
        )


class ModelUsage(msgspec.Struct):
    """What a task has used of one model, in all its runs."""

    model: ModelName
    requests: Count = 0
    estimated: Count = 0  # the requests for which the server gave no final count
    tokens: Tokens = Tokens()
    cost: Dollars | None = 0.0  # None if it has no price
    subscription: bool = False  # paid for by a login, so that `cost` is what a key would have been charged


class Spending(msgspec.Struct):
    """A task's use of models, as its runner reports it."""

    models: Annotated[list[ModelUsage], msgspec.Meta(max_length=4 * MAX_MODELS)] = []
    reserved: Dollars = 0.0  # the most that its requests in flight can cost
    admitted: int = 0  # the number of the last `Reserve` call that `reserved` and `models` account for


def spent(models: Iterable[ModelUsage]) -> float:
    """Return the dollars that count against a budget."""
    return round(sum((one.cost or 0.0 for one in models), 0.0), 10)
