"""The launcher: the process that every jail is forked from.

A fork inherits all of its parent's memory, so this parent never sees a secret, nor even a SandboxSpec: each jail reads
its own after the fork. It has one thread, and imports only what a jail needs.

The launcher exits with the daemon. Its jails go on, each for as long as its own monitor.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import confine, monitor, namespaces, seccomp
from agentguard.util.fds import close_all_but


def main() -> int:
    try:
        return _launch(socket.socket(fileno=int(sys.argv[1])), importlib.import_module(sys.argv[2]).serve)
    except ConnectionError:
        return 0  # the daemon has gone


def _launch(control: socket.socket, init: Callable[[int], None]) -> int:
    try:
        filters = seccomp.SeccompFilters()
        _enter_namespaces()
    except AgentGuardError as failure:
        control.send(frames.message(failure.to_message()))
        return 1
    control.send(frames.message({"event": "ready"}))
    _serve(control, filters, init)
    return 0


def _enter_namespaces() -> None:
    proc = os.open("/proc", os.O_PATH)
    try:
        namespaces.enter_user_namespace(proc)
        # Under AppArmor's restriction the first step can succeed, and only one that needs a capability fail.
        syscalls.unshare(syscalls.CLONE_NEWUTS)
    except OSError as error:
        raise namespaces.explain_refusal(error) from None
    finally:
        os.close(proc)


def _serve(control: socket.socket, filters: seccomp.SeccompFilters, init: Callable[[int], None]) -> None:
    """Fork a monitor and a jail for each request, which is three sockets: for the monitor, the set-up and the guest."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    gc.freeze()  # so that forks keep sharing these pages
    while fds := socket.recv_fds(control, 1, 3)[1]:
        with _reporting_errors(fds[0]):
            if os.fork() == 0:
                control.close()
                _be_monitor(fds[0], fds[1], fds[2], filters, init)
        for fd in fds:
            os.close(fd)


@contextlib.contextmanager
def _reporting_errors(peer: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failure = AgentGuardError(f"cannot start a jail: {error.strerror}.", "Stop some tasks and try again.")
        with contextlib.suppress(ConnectionError):
            os.write(peer, frames.message(failure.to_message()))


def _be_monitor(
    control: int, setup: int, channel: int, filters: seccomp.SeccompFilters, init: Callable[[int], None]
) -> NoReturn:
    """Fork the monitor into a new PID namespace, and from it the jail into one within that."""
    try:
        with _reporting_errors(control):
            syscalls.unshare(syscalls.CLONE_NEWPID)
            if os.fork():
                os._exit(0)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            own_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
            syscalls.unshare(syscalls.CLONE_NEWPID)
            if (jail := os.fork()) == 0:
                os.close(control)
                _be_jail(setup, channel, filters, init)
            syscalls.setns(own_namespace, syscalls.CLONE_NEWPID)  # or it could start no thread
            close_all_but(control)
            monitor.serve(socket.socket(fileno=control), jail, filters)
    finally:
        os._exit(0)


def _be_jail(setup: int, channel: int, filters: seccomp.SeccompFilters, init: Callable[[int], None]) -> NoReturn:
    try:
        os.set_inheritable(channel, False)
        os.dup2(0, 2)  # the daemon's log stays outside
        confine.become_jail(socket.socket(fileno=setup), channel, filters, init)
    except BaseException as error:
        reason = "".join(traceback.format_exception_only(error))
        frames.BlockingChannel(channel).send_message(event="failed", reason=reason)
    finally:
        os._exit(0)
