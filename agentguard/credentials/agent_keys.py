"""The source `agent:`, for the keys that an agent's own settings name.

A stored policy says only `agent:NAME`, since even a helper's command line may hold a key. Each run reads the settings
anew, and adds what they say to the caller's environment, which is the one thing that later daemons can recover.
"""

from collections.abc import Mapping

import msgspec

from agentguard.credentials import sources
from agentguard.credentials.sources import Kinds, SecretNotFoundError, Source

VARIABLE = "AGENTGUARD_AGENT_KEYS"


class AgentKeys(msgspec.Struct):
    """The sources of an agent's keys, and the variables that its settings add for them."""

    sources: dict[str, str] = {}  # by credential
    env: dict[str, str] = {}

    def added_to(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**env, VARIABLE: msgspec.json.encode(self).decode()}


def find(kinds: Kinds, place: str, env: Mapping[str, str]) -> Source:
    """Return the source for a credential's name, or for `KIND:PLACE` as it is read with the agent's variables."""
    keys = msgspec.json.decode(env.get(VARIABLE) or "{}", type=AgentKeys)
    if not (text := place if ":" in place else keys.sources.get(place)):
        raise SecretNotFoundError(f"the agent's settings no longer give {place}", "Set it as it was")
    return sources.find(text, {name: value for name, value in env.items() if name != VARIABLE} | keys.env, kinds)
