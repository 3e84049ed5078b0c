"""Runs the fork server, and keeps one runner forked in advance."""

import contextlib
import os
import select
import signal
import socket
from typing import NoReturn

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.runner import fork_server
from agentguard.sandbox.jail import cgroups
from agentguard.util.fds import close_all_but


class RunnerPool:
    """Gives out connections to new runners."""

    def __init__(self) -> None:
        """Fork the server from this process, and so share its modules. It must have one thread, and no secret yet."""
        self._spare: socket.socket | None = None
        self._is_closed = False
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            if (pid := os.fork()) == 0:
                _be_server(theirs.fileno())
        self._server = pid
        cgroups.scope.add(pid)
        self.refill()

    def _replace_server(self) -> None:
        """Start a new server as a program, since by now this process has seen secrets."""
        self._end_server()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = paths.python_command(fork_server.__name__, "0")
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
            self._server = os.posix_spawn(command[0], command, {}, file_actions=actions)
        cgroups.scope.add(self._server)

    def _end_server(self) -> None:
        if self._server:
            os.kill(self._server, signal.SIGKILL)
            os.waitpid(self._server, 0)
            self._server = 0

    def _fork(self) -> socket.socket:
        if _has_hung_up(self._control):
            self._replace_server()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # whoever takes it finds it closed
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        return ours

    def take(self) -> socket.socket:
        spare, self._spare = self._spare, None
        if spare and _has_hung_up(spare):
            spare.close()
            return self._fork()
        return spare or self._fork()

    def refill(self) -> None:
        if self._is_closed:
            return
        with contextlib.suppress(AgentGuardError, OSError):  # `take` meets that again
            self._spare = self._spare or self._fork()

    def close(self) -> None:
        """End the fork server and the spare. The runners of tasks go on."""
        self._is_closed = True
        if self._spare:
            self._spare.close()
        self._control.close()
        self._end_server()


def _be_server(control: int) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(0, 1)
        close_all_but(control)  # the data directory's lock among them
        fork_server.serve(control)
    finally:
        os._exit(0)


def _has_hung_up(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, 0)
    return bool(poller.poll(0))
