"""The daemon's handle on a jail, and the steps that make a jail from a fork of the launcher."""

import asyncio
import contextlib
import os
import signal
import socket
from dataclasses import dataclass, field
from typing import Any

from agentguard.errors import AgentGuardError
from agentguard.protocol import channel, frames
from agentguard.protocol.channel import Channel
from agentguard.protocol.loopback import Loopback, ready
from agentguard.sandbox import syscalls
from agentguard.sandbox.base import GUEST_FRAME_LIMIT
from agentguard.sandbox.jail import cgroups
from agentguard.sandbox.jail.child.namespaces import SOCKETS_AT_ONCE
from agentguard.sandbox.jail.network import JailNetwork
from agentguard.sandbox.jail.seccomp_notify import SeccompNotifier
from agentguard.sandbox.jail.usage import JailMeter
from agentguard.sandbox.spec import SandboxSpec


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
        data, fds, _, _ = socket.recv_fds(peer, frames.CHUNK, 6 + SOCKETS_AT_ONCE)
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
    """A fork of the launcher that has its namespaces and waits for its SandboxSpec."""

    pidfd: int
    setup: socket.socket
    stream: socket.socket
    launcher: socket.socket
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed once it has ended

    async def destroy(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self.pidfd, signal.SIGKILL)
        # Process 1 of a namespace ends only after all the others have.
        await ready(self.pidfd)
        os.close(self.pidfd)
        self.setup.close()
        self.stream.close()
        self.held.close()


@dataclass
class Jail:
    """A running jail."""

    channel: Channel
    loopback: Loopback | None
    enforced: list[str]
    gaps: list[str]
    meter: JailMeter
    calls: SeccompNotifier | None
    _fork: LauncherChild
    _destroyed: asyncio.Task[None] | None = None

    async def refresh(self, source: str) -> None:
        """Do nothing: a bind mount shows the host's changes by itself."""

    async def destroy(self) -> None:
        if self._destroyed is None:
            self.channel.abort()
            self._destroyed = asyncio.create_task(self._fork.destroy())
        await asyncio.shield(self._destroyed)


def _cgroup_for(fork: LauncherChild, plan: SandboxSpec) -> cgroups.Cgroup | None:
    if not (delegated := cgroups.delegated()):
        return None
    cgroup = cgroups.Cgroup(*delegated)
    fork.held.callback(cgroup.remove)
    try:
        cgroup.confine(fork.pidfd, plan.limits)
    except ProcessLookupError:
        raise JailStartError from None
    except OSError as error:
        raise AgentGuardError(
            f"cannot put the jail into a cgroup: {error.filename or 'a write'}: {error.strerror}.",
            "Check its limits, or start the daemon again: agentguard daemon stop",
        ) from None
    return cgroup


async def build(fork: LauncherChild, plan: SandboxSpec) -> Jail:
    """Send the spec to a fork of the launcher, and return the jail once it is confined. Destroy the fork on failure."""
    keep = fork.held.enter_context
    try:
        cgroup = _cgroup_for(fork, plan)
        request = {**plan._asdict(), "pin": not (cgroup and "cpus" in cgroup.holds)}
        # A jail that failed early has closed its end, and its reason is waiting to be read.
        with contextlib.suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(fork.setup, frames.message(request))
        report, fds = await answer(fork.setup)
        given = {kind: [fds.pop(0) for _ in range(count)] for kind, count in report["descriptors"].items()}
        fork.held.callback(os.close, root := given["root"][0])
        for namespace in given["namespaces"]:
            # Closing a namespace's last descriptor blocks while the kernel tears it down. So hold one, and close it in
            # a thread, to keep that wait out of the task's exit.
            fork.held.callback(asyncio.get_running_loop().run_in_executor, None, os.close, namespace)
        meter = keep(contextlib.closing(JailMeter(root, plan, cgroup)))
        network = keep(contextlib.closing(JailNetwork(given["network"], fork.launcher))) if plan.network else None
        names = {int(number): name for number, name in report["calls"].items()}
        calls = keep(contextlib.closing(SeccompNotifier(given["calls"][0], root, names))) if "calls" in given else None
        streams = await asyncio.open_unix_connection(sock=fork.stream.dup(), limit=4 * frames.CHUNK)
    except BaseException:
        await fork.destroy()
        raise
    enforced = report["enforced"] + ["cgroup"] * bool(cgroup)
    return Jail(Channel(*streams, limit=GUEST_FRAME_LIMIT), network, enforced, report["gaps"], meter, calls, fork)
