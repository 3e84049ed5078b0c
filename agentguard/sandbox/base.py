"""The interfaces through which the daemon and the runners use every back end."""

from collections.abc import Awaitable
from typing import NamedTuple, Protocol

from agentguard.protocol.channel import Channel
from agentguard.protocol.detached import DetachedSandbox
from agentguard.protocol.loopback import Loopback
from agentguard.sandbox.spec import SandboxSpec, Usage

# The largest frame that a guest may send. Its data frames are a sixteenth of this.
GUEST_FRAME_LIMIT = 1024 * 1024


class Meter(Protocol):
    """Measures a sandbox's resource usage from outside. After the sandbox ends, it reports the last figures."""

    hard: frozenset[str]
    """The fields of ResourceLimits that a kernel enforces. The runner enforces the others by sampling."""

    async def usage(self) -> Usage: ...

    async def unlinked_bytes(self) -> int | None:
        """Return the host disk space in files that are deleted but still open, or None if some cannot be measured."""

    async def end_largest(self) -> str | None:
        """Kill the process that uses the most memory, and return its name."""


class ExecEvent(NamedTuple):
    """A program that is about to be executed."""

    path: str
    argv: list[str]
    whole: bool  # False if the arguments are cut short, or could not be read


class ExecPolicy(Protocol):
    """Decides which programs may start, and is told of forbidden system calls."""

    def forbidden(self, call: str) -> None:
        """Record that a system call was refused."""

    def may_start(self, program: ExecEvent) -> bool | Awaitable[bool]:
        """Decide whether a program may start. It is called for the command's programs, not for the guest's own."""


class SyscallNotifier(Protocol):
    """Passes a sandbox's watched system calls to an ExecPolicy."""

    def start(self, policy: ExecPolicy) -> None:
        """Begin to pass them on. Until then, a program that needs a verdict waits."""

    def flush(self) -> None:
        """Pass on the calls that have been reported and not yet read."""


class SandboxHandle(Protocol):
    """A running sandbox."""

    channel: Channel
    """A byte stream to the guest. Everything that comes from it is hostile."""

    loopback: Loopback | None
    """Its only network, if the spec asks for one. With a kernel of its own, this goes over the transport."""

    enforced: list[str]
    """The layers of isolation that are in force."""

    missing_protections: list[str]
    """One sentence for each layer that this machine could not give."""

    @property
    def meter(self) -> Meter: ...

    @property
    def calls(self) -> SyscallNotifier | None:
        """Return the notifier, or None if the spec watches nothing or this sandbox cannot be watched."""

    async def refresh(self, source: str) -> None:
        """Make the changes in a mounted host directory visible in the sandbox."""

    async def detach(self, lock: int) -> tuple[DetachedSandbox, dict[str, int]]:
        """Give up a sandbox whose guest is idle. Return its state and descriptors, for `attach` in a runner.

        It ends when the last of those descriptors closes, and holds a copy of the descriptor `lock` until it has.
        """

    async def destroy(self) -> None:
        """End every process of the sandbox, and return when none is left."""


class Backend(Protocol):
    """Starts sandboxes of one kind."""

    async def start(self, spec: SandboxSpec) -> SandboxHandle:
        """Start a sandbox. Raise AgentGuardError rather than return a weaker one than it reports."""

    async def close(self) -> None: ...
