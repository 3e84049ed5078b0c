"""All that the daemon knows of a back end."""

from typing import Protocol

from agentguard.backends.plan import Plan
from agentguard.channel import Channel
from agentguard.loopback import Loopback

# The largest frame that a guest may send. Its data frames are a sixteenth of this.
GUEST_FRAME_LIMIT = 1024 * 1024


class Sandbox(Protocol):
    channel: Channel
    """A byte stream to the guest. Everything that comes from it is hostile."""

    loopback: Loopback | None
    """Its only network, if the plan has one. A back end with a kernel of its own carries it over its channel."""

    enforced: list[str]
    """The layers of isolation that are in force."""

    gaps: list[str]
    """One sentence for each layer that this machine could not give."""

    async def refresh(self, source: str) -> None:
        """A host directory that the plan shows has changed. Make it so inside too."""

    async def destroy(self) -> None:
        """End every process of the sandbox, and return when none is left."""


class Backend(Protocol):
    async def start(self, plan: Plan) -> Sandbox:
        """Raises Failure rather than give a weaker sandbox than it reports."""

    async def close(self) -> None: ...
