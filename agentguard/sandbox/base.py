"""The interfaces through which the daemon uses every back end."""

from collections.abc import Awaitable
from typing import NamedTuple, Protocol

from agentguard.protocol.channel import Channel
from agentguard.protocol.loopback import Loopback
from agentguard.sandbox.spec import SandboxSpec

# The largest frame that a guest may send. Its data frames are a sixteenth of this.
GUEST_FRAME_LIMIT = 1024 * 1024


class Usage(NamedTuple):
    """One sample of a sandbox's resource usage."""

    cpu_seconds: float = 0
    memory: int = 0  # bytes that the kernel cannot reclaim, so no page cache
    processes: int = 0  # threads count, and the guest's init does not
    open_files: int = 0  # the most that one process has
    killed_for_memory: int = 0  # by the kernel, so far
    forks_refused: int = 0  # as far as the kernel counts them
    own_threads: int = 0  # the back end's, which count against limits.pids


class Meter(Protocol):
    """Measures a sandbox's resource usage from outside. After the sandbox ends, it reports the last figures."""

    hard: frozenset[str]
    """The fields of ResourceLimits that a kernel enforces. The daemon enforces the others by sampling."""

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

    @property
    def decides(self) -> bool:
        """Tell whether a program must wait for `may_start`, which otherwise only records. Any thread may call this."""

    def forbidden(self, call: str) -> None:
        """Record that a system call was refused."""

    def may_start(self, program: ExecEvent) -> bool | Awaitable[bool]:
        """Decide whether a program may start. It is called for the command's programs, not for the guest's own."""


class SyscallNotifier(Protocol):
    """Passes a sandbox's watched system calls to an ExecPolicy."""

    observer: ExecPolicy | None
    """While this is None, the command can start no program."""


class SandboxHandle(Protocol):
    """A running sandbox."""

    channel: Channel
    """A byte stream to the guest. Everything that comes from it is hostile."""

    loopback: Loopback | None
    """Its only network, if the spec asks for one. With a kernel of its own, this goes over the transport."""

    enforced: list[str]
    """The layers of isolation that are in force."""

    gaps: list[str]
    """One sentence for each layer that this machine could not give."""

    @property
    def meter(self) -> Meter: ...

    @property
    def calls(self) -> SyscallNotifier | None:
        """Return the notifier, or None if the spec watches nothing or this sandbox cannot be watched."""

    async def refresh(self, source: str) -> None:
        """Make the changes in a mounted host directory visible in the sandbox."""

    async def destroy(self) -> None:
        """End every process of the sandbox, and return when none is left."""


class Backend(Protocol):
    """Starts sandboxes of one kind."""

    async def start(self, plan: SandboxSpec) -> SandboxHandle:
        """Start a sandbox. Raise AgentGuardError rather than return a weaker one than it reports."""

    async def close(self) -> None: ...
