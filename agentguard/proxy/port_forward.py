"""Publishes a sandbox's ports on the host's loopback interface."""

import asyncio
import contextlib
import errno
import socket

from agentguard.errors import AgentGuardError
from agentguard.protocol.loopback import Loopback
from agentguard.proxy.http import forward
from agentguard.proxy.streams import FairScheduler, Plain
from agentguard.proxy.task_group import BoundedTaskGroup


def _listen(port: int) -> socket.socket:
    listener = socket.create_server(("127.0.0.1", port), backlog=128)
    listener.setblocking(False)
    return listener


class PortForwarder:
    """Listens on host ports, and forwards each connection to a port in the sandbox."""

    def __init__(
        self, inside: Loopback, jobs: BoundedTaskGroup, turns: FairScheduler, own_ports: tuple[int, ...]
    ) -> None:
        self._own_ports = own_ports
        self._inside = inside
        self._jobs = jobs
        self._turns = turns
        self._accepting: dict[int, asyncio.Task[None]] = {}
        self.ports: dict[int, int] = {}  # the sandbox's, by the host's

    def add(self, host_port: int | None, port: int) -> int:
        """Publish a port, and return the host port taken: by default the same number if that is free, or else any."""
        if port in self._own_ports:
            raise AgentGuardError(
                f"port {port} is agentguard's own inside a task.", "Have the server listen on another."
            )
        if known := next((at for at, to in self.ports.items() if to == port and host_port in (None, at)), None):
            return known
        try:
            listener = _listen(port if host_port is None else host_port)
        except OSError as error:
            if host_port is not None or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                why = errno.errorcode.get(error.errno or 0)
                reason = {"EADDRINUSE": "it is in use", "EACCES": "it takes root"}.get(why or "", error.strerror)
                raise AgentGuardError(
                    f"cannot listen on port {host_port or port} of this machine: {reason}.",
                    f"Name another, or 0:{port} for any free one.",
                ) from None
            listener = _listen(0)
        taken: int = listener.getsockname()[1]
        self.ports[taken] = port
        self._accepting[taken] = self._jobs.serve(listener, lambda connection: self._carry(connection, port))
        return taken

    async def remove(self, host_port: int | None, port: int) -> None:
        """Stop publishing a port. Connections that are open go on."""
        if not (found := [at for at, to in self.ports.items() if to == port and host_port in (None, at)]):
            raise AgentGuardError(f"port {port} is not published so.", "See `agentguard show`.")
        jobs = [self._accepting.pop(at) for at in found]
        for at, job in zip(found, jobs, strict=True):
            del self.ports[at]
            job.cancel()
        await asyncio.wait(jobs)

    async def _carry(self, connection: socket.socket, port: int) -> None:
        with contextlib.closing(await self._inside.connect(port)) as server:
            await forward.splice(Plain(connection, self._turns), Plain(server, self._turns))
