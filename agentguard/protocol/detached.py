"""The state of a sandbox on its way from the daemon, which builds it, to the runner, which keeps it."""

import msgspec

from agentguard.protocol.mux import MuxState


class DetachedJail(msgspec.Struct):
    """A jail: the sandbox itself, or the one around runsc or a VMM."""

    enforced: list[str]
    hard: frozenset[str]
    network: bool
    unread: bytes  # of its channel


class DetachedContainer(msgspec.Struct):
    """A container, which has no jail around it."""

    hard: frozenset[str]
    timeout: float  # seconds of silence after which its transport is closed


class DetachedSandbox(msgspec.Struct):
    """A sandbox of any back end. All but `backend` and `jail` is for those with a transport."""

    backend: str
    jail: DetachedJail | None
    transport: MuxState | None = None
    enforced: list[str] = []
    memory: int | None = None  # its limit
    copied: dict[str, str] = {}  # the host paths of which it has copies, by each copy's name
    container: DetachedContainer | None = None
