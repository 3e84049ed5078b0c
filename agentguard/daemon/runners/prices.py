"""Looks up the prices of models for runners, and keeps the day's answers in a file."""

import asyncio
import contextlib
import json
import logging
import os
import subprocess

import msgspec

from agentguard import paths
from agentguard.daemon.state.task import now
from agentguard.errors import AgentGuardError
from agentguard.protocol.usage import ModelPrice
from agentguard.util import atomic, timeouts

FORMAT = 1

_MAX_KEPT = 1000
_LOOKUP_SECONDS = timeouts.scaled(60)

_log = logging.getLogger(__name__)


class _Cache(msgspec.Struct):
    version: int
    day: str  # prices may change with the date, and with an upgrade of their table
    prices: dict[str, ModelPrice | None] = {}


class PriceCache:
    """Answers from `prices.json`, or else from a process that loads the table."""

    def __init__(self, data_dir: str) -> None:
        self._path = os.path.join(data_dir, "prices.json")
        self._one_at_a_time = asyncio.Lock()

    def _read(self) -> _Cache:
        day = now().date().isoformat()
        with contextlib.suppress(OSError, msgspec.DecodeError), open(self._path, "rb") as file:
            cache = msgspec.json.decode(file.read(), type=_Cache)
            if (cache.version, cache.day) == (FORMAT, day) and len(cache.prices) < _MAX_KEPT:
                return cache
        return _Cache(FORMAT, day)

    async def look_up(self, origin: str, model: str) -> ModelPrice | None:
        """Return a model's price at a provider, or None if it has none. Raises AgentGuardError."""
        key = f"{origin} {model}"
        if key not in (cache := self._read()).prices:
            async with self._one_at_a_time:
                if key not in (cache := self._read()).prices:
                    cache.prices[key] = await asyncio.to_thread(_from_table, origin, model, cache.day)
                    with contextlib.suppress(OSError):
                        atomic.replace(self._path, msgspec.json.encode(cache))
        return cache.prices[key]


def _from_table(origin: str, model: str, day: str) -> ModelPrice | None:
    command, query = paths.python_command("agentguard.daemon.runners.price_table"), json.dumps([origin, model, day])
    try:
        done = subprocess.run(
            command, input=query.encode(), env={}, cwd="/", capture_output=True, timeout=_LOOKUP_SECONDS, check=True
        )
        price: ModelPrice | None = msgspec.json.decode(done.stdout, type=ModelPrice | None)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        _log.warning("cannot look a price up: %r", getattr(error, "stderr", None) or error)
        raise AgentGuardError("genai-prices has failed, and daemon.log has the reason.") from None
    return price
