"""All that the daemon knows of a back end."""

from collections.abc import Awaitable
from typing import NamedTuple, Protocol

from agentguard.protocol.channel import Channel
from agentguard.protocol.loopback import Loopback
from agentguard.sandbox.spec import SandboxSpec

# The largest frame that a guest may send. Its data frames are a sixteenth of this.
GUEST_FRAME_LIMIT = 1024 * 1024


class Usage(NamedTuple):
    cpu_seconds: float = 0
    memory: int = 0  # bytes that the kernel cannot take back, so no cache
    processes: int = 0  # threads count, and the guest's init does not
    open_files: int = 0  # the most that one process has
    killed_for_memory: int = 0  # by the kernel, so far
    forks_refused: int = 0  # as far as the kernel counts them
    own_threads: int = 0  # the back end's, which count against limits.pids


class Meter(Protocol):
    """What a sandbox uses, measured from outside. After its end the last figures stand."""

    hard: frozenset[str]
    """The fields of the plan's limits that a kernel holds. The daemon holds the others by sampling."""

    async def usage(self) -> Usage: ...

    async def unlinked_bytes(self) -> int | None:
        """Of the host's disk, in files that are deleted but still open. None if some cannot be measured."""

    async def end_largest(self) -> str | None:
        """Kill the process that has the most memory, and give its name."""


class ExecEvent(NamedTuple):
    path: str
    argv: list[str]
    whole: bool  # False if the arguments are cut short, or could not be read


class ExecPolicy(Protocol):
    @property
    def decides(self) -> bool:
        """If not, it only keeps a record, and a program does not wait for that. Asked in any thread."""

    def forbidden(self, call: str) -> None:
        """The call has been refused."""

    def may_start(self, program: ExecEvent) -> bool | Awaitable[bool]:
        """Only the command's programs are asked about, not the guest's own."""


class SyscallNotifier(Protocol):
    observer: ExecPolicy | None
    """While there is none, the command can start no program."""


class SandboxHandle(Protocol):
    channel: Channel
    """A byte stream to the guest. Everything that comes from it is hostile."""

    loopback: Loopback | None
    """Its only network, if the plan has one. A back end with a kernel of its own carries it over its channel."""

    enforced: list[str]
    """The layers of isolation that are in force."""

    gaps: list[str]
    """One sentence for each layer that this machine could not give."""

    @property
    def meter(self) -> Meter: ...

    @property
    def calls(self) -> SyscallNotifier | None:
        """None if the plan watches nothing, or this sandbox cannot be watched."""

    async def refresh(self, source: str) -> None:
        """A host directory that the plan shows has changed. Make it so inside too."""

    async def destroy(self) -> None:
        """End every process of the sandbox, and return when none is left."""


class Backend(Protocol):
    async def start(self, plan: SandboxSpec) -> SandboxHandle:
        """Raises AgentGuardError rather than give a weaker sandbox than it reports."""

    async def close(self) -> None: ...
