"""The requests of `agentguard image`."""

from collections.abc import Callable
from typing import Any

from agentguard.channel import Channel
from agentguard.daemon.faces import Parts


def operations(parts: Parts) -> dict[str, Callable[[Channel, dict[str, Any]], object]]:
    return {}
