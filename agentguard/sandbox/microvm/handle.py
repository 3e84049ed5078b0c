"""The handle on a sandbox in a booted VM."""

import asyncio
import contextlib
from collections.abc import Callable

from agentguard import paths
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.detached import DetachedSandbox
from agentguard.protocol.loopback import Loopback
from agentguard.sandbox.base import Meter
from agentguard.sandbox.transport import file_sync, host_end
from agentguard.sandbox.transport.host_end import HostEnd
from agentguard.sandbox.transport.jailed_process import JailedProcess
from agentguard.sandbox.transport.supervisor_client import SupervisorClient
from agentguard.util import timeouts

HALT_SECONDS = timeouts.scaled(30)


class _Meter:
    """A Meter that reports the guest's own figures. They may be false, but it cannot use more than its VM was given."""

    def __init__(self, outside: Meter, supervisor: SupervisorClient) -> None:
        self.hard = frozenset({"memory", "pids", "open_files", "disk", *outside.hard})
        self.usage = supervisor.usage

    async def unlinked_bytes(self) -> int:
        return 0

    async def end_largest(self) -> str | None:
        return None


class MicrovmSandbox:
    """A sandbox in a booted VM whose guest has started."""

    calls = None

    def __init__(
        self, program: JailedProcess, relay: HostEnd, enforced: list[str], copied: dict[str, str], *, network: bool
    ) -> None:
        self._supervisor = SupervisorClient(relay)
        self.channel = relay.channel
        self.loopback: Loopback | None = relay if network else None
        self.enforced = enforced
        self.missing_protections: list[str] = []
        self.meter: Meter = _Meter(program.jail.meter, self._supervisor)
        self.on_end: Callable[[], None] = lambda: None
        self._program, self._relay, self._copied = program, relay, copied
        self._destroyed: asyncio.Task[None] | None = None

    async def refresh(self, source: str) -> None:
        changed = {name: path for name, path in self._copied.items() if paths.is_within(path, source)}
        await self._supervisor.talk(lambda channel: file_sync.send(channel, changed, only_these=False))

    async def detach(self, lock: int) -> tuple[DetachedSandbox, dict[str, int]]:
        state, wire = self._relay.detach()
        jail, fds = await self._program.detach(lock)
        self.on_end()  # from here on, `lock` tells whether its disk is in use
        return DetachedSandbox("microvm", jail, state, self.enforced, copied=self._copied), fds | wire

    async def destroy(self) -> None:
        self._destroyed = self._destroyed or asyncio.create_task(self._destroy())
        await asyncio.shield(self._destroyed)

    async def _destroy(self) -> None:
        """Destroy the VM, after giving the guest time to sync its disk."""
        with contextlib.suppress(ChannelClosedError, TimeoutError):
            await asyncio.wait_for(self._supervisor.ask(host_end.SupervisorDone, op="halt"), HALT_SECONDS)
        self._relay.close()
        await self._program.destroy()
        self.on_end()
