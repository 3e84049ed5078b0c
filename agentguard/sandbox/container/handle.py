"""The handle on a running container, in the daemon or in a runner."""

import asyncio
import contextlib
import socket
from typing import Annotated

import msgspec

from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.detached import DetachedContainer, DetachedSandbox
from agentguard.protocol.loopback import Loopback, ready
from agentguard.protocol.mux import KEEPALIVES
from agentguard.sandbox.base import Meter
from agentguard.sandbox.transport import host_end
from agentguard.sandbox.transport.host_end import HostEnd
from agentguard.sandbox.transport.supervisor_client import SupervisorClient


class AttachedContainer:
    """A container's transport, and the socket to its monitor. The transport closes after `timeout` of silence."""

    def __init__(self, relay: HostEnd, monitor: socket.socket, timeout: float) -> None:
        self.relay, self.timeout, self._monitor = relay, timeout, monitor
        monitor.setblocking(False)
        self._keeping = asyncio.create_task(self._keep_alive())
        self._destroyed: asyncio.Task[None] | None = None

    async def _keep_alive(self) -> None:
        await self.relay.greeted()
        while not self.relay.closed:
            self.relay.keep_alive()
            await asyncio.sleep(self.timeout / KEEPALIVES)

    def detach(self, lock: int) -> int:
        """Have the monitor hold `lock`, and give up the socket to it."""
        self._keeping.cancel()
        socket.send_fds(self._monitor, [b"L"], [lock])
        return self._monitor.detach()

    async def destroy(self) -> None:
        """Return when the monitor has removed the container, or has given up on an engine that does not answer."""
        self._destroyed = self._destroyed or asyncio.create_task(self._destroy())
        await asyncio.shield(self._destroyed)

    async def _destroy(self) -> None:
        self._keeping.cancel()
        self.relay.close()
        with self._monitor, contextlib.suppress(OSError):
            self._monitor.shutdown(socket.SHUT_WR)
            await ready(self._monitor)


class _Ended(host_end.Message, tag="killed"):
    name: Annotated[str, msgspec.Meta(max_length=64)] | None


class _Meter:
    """A Meter that reports the figures of the container's process 1, which the command can neither signal nor trace."""

    def __init__(self, supervisor: SupervisorClient, hard: frozenset[str]) -> None:
        self.hard, self.usage, self._supervisor = hard, supervisor.usage, supervisor

    async def unlinked_bytes(self) -> int:
        return 0

    async def end_largest(self) -> str | None:
        with contextlib.suppress(ChannelClosedError):
            return (await self._supervisor.ask(_Ended, op="end_largest")).name
        return None


class ContainerSandbox:
    """A sandbox in a container whose guest has started."""

    calls = None

    def __init__(
        self, container: AttachedContainer, enforced: list[str], hard: frozenset[str], *, network: bool
    ) -> None:
        self.channel = container.relay.channel
        self.loopback: Loopback | None = container.relay if network else None
        self.enforced = enforced
        self.missing_protections: list[str] = []
        self.meter: Meter = _Meter(SupervisorClient(container.relay), hard)
        self._container = container

    @classmethod
    async def attach(cls, detached: DetachedSandbox, fds: dict[str, int]) -> "ContainerSandbox":
        assert detached.container is not None and detached.transport is not None
        relay = await HostEnd.attach(detached.transport, fds)
        container = AttachedContainer(relay, socket.socket(fileno=fds["monitor"]), detached.container.timeout)
        return cls(container, detached.enforced, detached.container.hard, network=True)

    async def detach(self, lock: int) -> tuple[DetachedSandbox, dict[str, int]]:
        state, fds = self._container.relay.detach()
        container = DetachedContainer(self.meter.hard, self._container.timeout)
        detached = DetachedSandbox("container", None, state, self.enforced, container=container)
        return detached, fds | {"monitor": self._container.detach(lock)}

    async def refresh(self, source: str) -> None:
        """Do nothing: only a loader can write the copies, and the daemon runs one by `ContainerBackend.refresh`."""

    async def destroy(self) -> None:
        await self._container.destroy()
