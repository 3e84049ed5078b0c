"""A program that looks one model up in genai-prices, and prints its rates as JSON.

The table takes half a second and tens of megabytes to load, so neither the daemon nor a runner imports it. Its data is
that of the installed wheel: the library's updater is never started.
"""

import contextlib
import datetime
import json
import sys
from typing import Any

from genai_prices import data_snapshot, types

_VARIANT_KEYS = ("service_tier", "speed")  # which an answer reports


def _find(origin: str, model: str) -> types.ModelInfo | None:
    """Find a model among those of the provider at `origin`, or else by its name alone, as for a gateway."""
    snapshot = data_snapshot.get_snapshot()
    for name, provider, url in ((model, None, origin), (model, "litellm", None), (model.split("/")[-1], None, None)):
        with contextlib.suppress(LookupError):
            return snapshot.find_provider_model(name, None, provider, url)[1]
    return None


def _rates(price: types.ModelPrice, variant: str) -> list[dict[str, Any]]:
    """Return a price's rates for each size of prompt. Without rates of their own, cached tokens cost as input."""
    tiered = [one for one in vars(price).values() if isinstance(one, types.TieredPrices)]

    def rate(key: str, above: int, otherwise: float) -> float:
        value = getattr(price, key)
        if isinstance(value, types.TieredPrices):
            value = next((tier.price for tier in reversed(value.tiers) if above >= tier.start), value.base)
        return otherwise if value is None else float(value)

    found = []
    for above in sorted({-1, *(tier.start for one in tiered for tier in one.tiers)}):
        plain = rate("input_mtok", above, 0)
        write = rate("cache_write_mtok", above, plain)
        found.append(
            {
                "input": plain,
                "output": rate("output_mtok", above, 0),
                "cache_read": rate("cache_read_mtok", above, plain),
                "cache_write": write,
                "cache_write_1h": rate("cache_write_1h_mtok", above, write),
                "web_searches": rate("web_searches_kcount", above, 0),
                "above": above,
                "variant": variant,
            }
        )
    return found


def look_up(origin: str, model: str, day: datetime.date) -> dict[str, Any] | None:
    """Return a `ModelPrice` as plain values, or None. Where prices go by the hour, those of the dearest one count."""
    if not (info := _find(origin, model)):
        return None
    hours = (datetime.datetime.combine(day, datetime.time(hour), datetime.UTC) for hour in range(24))
    time = max(hours, key=lambda hour: _rates(info.get_prices(hour), "")[0]["output"])
    standard = info.get_prices(time)
    if standard.input_mtok is None and any(value is not None for value in vars(standard).values()):
        return None  # it is priced by something other than tokens
    rates = _rates(standard, "")
    variants = {pair for one in info.price_variants or () for pair in one.when.items() if pair[0] in _VARIANT_KEYS}
    for key, value in sorted(variants):
        rates += _rates(info.get_prices(time, {key: value}), f"{key}={value}")
    return {"rates": rates, "context_window": info.context_window}


def main() -> int:
    origin, model, day = json.load(sys.stdin)
    json.dump(look_up(origin, model, datetime.date.fromisoformat(day)), sys.stdout)
    return 0
