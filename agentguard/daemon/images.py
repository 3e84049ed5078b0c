"""The requests of `agentguard image`."""

from collections.abc import Callable
from typing import Any

from agentguard.channel import Channel
from agentguard.daemon.faces import Parts


def operations(parts: Parts) -> dict[str, Callable[[Channel, dict[str, Any]], object]]:
    def answer(client: Channel, fields: dict[str, Any]) -> object:
        from agentguard.daemon.imaging import Images  # few daemons ever need it

        return Images(parts.service, client, fields).answer()

    return {"image": answer}
