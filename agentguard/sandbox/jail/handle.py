"""The handle on a jail, and the steps that make a jail from a fork of the launcher."""

import asyncio
import contextlib
import os
import signal
import socket
from dataclasses import dataclass
from typing import Any

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.protocol import channel, frames
from agentguard.protocol.channel import Channel
from agentguard.protocol.detached import DetachedJail, DetachedSandbox
from agentguard.protocol.loopback import Loopback, ready
from agentguard.sandbox import syscalls
from agentguard.sandbox.base import GUEST_FRAME_LIMIT
from agentguard.sandbox.jail import cgroups
from agentguard.sandbox.jail.monitor_client import JailMeter, MonitorClient
from agentguard.sandbox.jail.network import JailNetwork
from agentguard.sandbox.jail.notifier import SeccompNotifier
from agentguard.sandbox.spec import MountKind, SandboxSpec

_MAX_DESCRIPTORS = 4


class JailStartError(AgentGuardError):
    """The jail or the launcher died before the jail was ready."""

    def __init__(self) -> None:
        super().__init__(
            "the jail ended while it was being built.", "The reason is in daemon.log, in agentguard's data directory."
        )


async def answer(peer: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Receive one short message and its descriptors, from the launcher or a jail that runs no untrusted code yet."""
    await ready(peer.fileno())
    try:
        data, fds, _, _ = socket.recv_fds(peer, frames.CHUNK, _MAX_DESCRIPTORS)
    except ConnectionError:
        raise JailStartError from None
    if not data:
        raise JailStartError
    for fd in fds:
        os.set_inheritable(fd, False)
    fields = channel.parse(data[frames.HEADER.size :])
    if fields["event"] == "error":
        raise AgentGuardError(fields["message"], fields["fix"])
    return fields, fds


@dataclass
class LauncherChild:
    """A fork of the launcher that has its monitor and its namespaces, and waits for its SandboxSpec."""

    pidfd: int
    monitor: MonitorClient
    setup: socket.socket
    stream: socket.socket

    async def destroy(self) -> None:
        await _kill(self.pidfd)
        await self.monitor.close()
        self.setup.close()
        self.stream.close()


async def _kill(pidfd: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
    await ready(pidfd)  # process 1 of a namespace ends only after all the others have
    os.close(pidfd)


class Jail:
    """A running jail."""

    def __init__(self, state: DetachedJail, channel: Channel, fds: dict[str, int]) -> None:
        self.channel = channel
        self.enforced = state.enforced
        self.missing_protections: list[str] = []
        self.cgroup: cgroups.Cgroup | None = None
        self._state, self._pidfd = state, fds["pidfd"]
        self._monitor = MonitorClient(socket.socket(fileno=fds["monitor"]))
        self._network = JailNetwork(self._monitor)
        self.loopback: Loopback | None = self._network if state.network else None
        self.meter = JailMeter(self._monitor, state.hard)
        self.calls = SeccompNotifier(fds["calls"], fds["events"]) if "calls" in fds else None
        self._closed: asyncio.Task[None] | None = None

    @classmethod
    async def attach(cls, state: DetachedJail, fds: dict[str, int]) -> "Jail":
        """Make the handle from a jail's descriptors, which it then owns."""
        return cls(state, await Channel.open(fds["channel"], limit=GUEST_FRAME_LIMIT, unread=state.unread), fds)

    async def refresh(self, source: str) -> None:
        """Do nothing: a bind mount shows the host's changes by itself."""

    async def detach(self, lock: int) -> tuple[DetachedSandbox, dict[str, int]]:
        await self._monitor.ask([lock], op="hold")
        stream, unread = await self.channel.detach()
        own = {"pidfd": self._pidfd, "monitor": self._monitor.socket.fileno()}
        own |= {"calls": self.calls.listener, "events": self.calls.events} if self.calls else {}
        fds = {name: os.dup(fd) for name, fd in own.items()} | {"channel": stream}
        self._closed = asyncio.create_task(self._close(kill=False))
        await asyncio.shield(self._closed)
        return DetachedSandbox("jail", msgspec.structs.replace(self._state, unread=unread)), fds

    async def destroy(self) -> None:
        self._closed = self._closed or asyncio.create_task(self._close(kill=True))
        await asyncio.shield(self._closed)

    async def _close(self, *, kill: bool) -> None:
        self.channel.abort()
        if kill:
            await _kill(self._pidfd)
        else:
            os.close(self._pidfd)
        if self.calls:
            self.calls.close()
        # The monitor goes last, and so it is the one that waits while the kernel tears the namespaces down.
        await self._monitor.close()
        self._network.close()
        if kill and self.cgroup:
            self.cgroup.remove()


def _cgroup_for(fork: LauncherChild, spec: SandboxSpec, undo: contextlib.AsyncExitStack) -> cgroups.Cgroup | None:
    if not (delegated := cgroups.delegated()):
        return None
    cgroup = cgroups.Cgroup(*delegated)
    undo.callback(cgroup.remove)
    try:
        cgroup.confine(fork.pidfd, spec.limits)
    except ProcessLookupError:
        raise JailStartError from None
    except OSError as error:
        raise AgentGuardError(
            f"cannot put the jail into a cgroup: {error.filename or 'a write'}: {error.strerror}.",
            "Check its limits, or start the daemon again: agentguard daemon restart",
        ) from None
    return cgroup


def _hard_limits(spec: SandboxSpec, cgroup: cgroups.Cgroup | None) -> frozenset[str]:
    hard = {"open_files", *(cgroup.holds if cgroup else ())}
    if os.getuid():
        hard.add("pids")
    if spec.limits.cpus and spec.limits.cpus % 1 == 0 and not spec.skip_landlock_and_seccomp:
        hard.add("cpus")  # it is pinned to that many processors
    return frozenset(hard)


async def _start_monitor(fork: LauncherChild, spec: SandboxSpec, fds: dict[str, int]) -> None:
    """Give the monitor the jail's descriptors, and wait until it has confined itself."""
    try:
        await fork.monitor.ask(
            list(fds.values()),
            descriptors=list(fds),
            watch=spec.watch,
            tmpfs=[entry.path for entry in spec.entries if entry.kind == MountKind.TMPFS],
            memory=spec.limits.memory,
            device=os.stat(spec.storage).st_dev if os.path.isdir(spec.storage) else 0,
        )
    except ConnectionError:
        raise JailStartError from None


async def build(fork: LauncherChild, spec: SandboxSpec) -> Jail:
    """Send the spec to a fork of the launcher, and return the jail once it is confined. Destroy the fork on failure."""
    async with contextlib.AsyncExitStack() as undo:
        passed = undo.enter_context(contextlib.ExitStack())  # descriptors of which the monitor gets copies
        try:
            cgroup = _cgroup_for(fork, spec, undo)
            request = {**spec._asdict(), "pin": not (cgroup and "cpus" in cgroup.holds)}
            # A jail that failed early has closed its end, and its reason is waiting to be read.
            with contextlib.suppress(ConnectionError):
                await asyncio.get_running_loop().sock_sendall(fork.setup, frames.message(request))
            report, received = await answer(fork.setup)
            theirs, ours = dict(zip(report["descriptors"], received, strict=True)), {}
            if cgroup:
                theirs["cgroup"] = os.open(cgroup.directory, os.O_RDONLY | os.O_DIRECTORY)
            if "calls" in theirs:
                ours["events"], theirs["events"] = (end.detach() for end in socket.socketpair())
                ours["calls"] = os.dup(theirs["calls"])
            for fd in theirs.values():
                passed.callback(os.close, fd)
            for fd in ours.values():
                undo.callback(os.close, fd)
            await _start_monitor(fork, spec, theirs)
            stream = await Channel.open(os.dup(fork.stream.fileno()), limit=GUEST_FRAME_LIMIT)
        except BaseException:
            await fork.destroy()
            raise
        passed.close()
        undo.pop_all()
    fork.setup.close()
    fork.stream.close()
    state = DetachedJail(report["enforced"] + ["cgroup"] * bool(cgroup), _hard_limits(spec, cgroup), spec.network, b"")
    jail = Jail(state, stream, ours | {"pidfd": fork.pidfd, "monitor": fork.monitor.socket.detach()})
    jail.missing_protections, jail.cgroup = report["gaps"], cgroup
    return jail
