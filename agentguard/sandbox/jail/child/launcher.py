"""The launcher: the process that every jail is forked from.

A fork inherits all of its parent's memory, so this parent never sees a secret, nor even a SandboxSpec: each jail reads
its own after the fork. It has one thread, and imports only what a jail needs.

The launcher is process 1 of a PID namespace in which all jails nest. It exits when the daemon's end of its socket
closes, and the kernel then ends every jail, whatever the code inside has done.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import confine, namespaces, seccomp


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
    if child := os.fork():
        control.close()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    control.send(frames.message({"event": "ready"}))
    _serve(control, filters, init)
    return 0


def _enter_namespaces() -> None:
    proc = os.open("/proc", os.O_PATH)
    try:
        namespaces.enter_user_namespace(proc)
        # Under AppArmor's restriction the first step can succeed, and only this one fail.
        syscalls.unshare(syscalls.CLONE_NEWPID)
    except OSError as error:
        raise namespaces.explain_refusal(error) from None
    finally:
        os.close(proc)


def _serve(control: socket.socket, filters: seccomp.SeccompFilters, init: Callable[[int], None]) -> None:
    """Answer the daemon's requests, each of which is one byte and two descriptors.

    `+` with two sockets asks for a new jail, and is answered with its pidfd. An address family, with a jail's network
    namespace and a socket on which to answer, asks for sockets made in that namespace.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    own_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    gc.freeze()  # so that forks keep sharing these pages
    while True:
        request, fds, _, _ = socket.recv_fds(control, 1, 2)
        if not fds:
            return
        if request != b"+":
            _send_sockets(request[0], *fds)
            continue
        try:
            syscalls.unshare(syscalls.CLONE_NEWPID)
            if (pid := os.fork()) == 0:
                control.close()
                _be_jail(fds[0], fds[1], filters, init)
            fds.append(syscalls.pidfd_open(pid))
            socket.send_fds(control, [frames.message({"event": "forked"})], fds[2:])
        except OSError as error:
            failure = AgentGuardError(f"cannot start a jail: {error.strerror}.", "Stop some tasks and try again.")
            control.send(frames.message(failure.to_message()))
        syscalls.setns(own_namespace, syscalls.CLONE_NEWPID)
        for fd in fds:
            os.close(fd)


def _send_sockets(family: int, namespace: int, answer: int) -> None:
    """Make sockets in a jail's network namespace, and send them on `answer`, which is just closed on failure.

    This forks, since there is no way back from that namespace.
    """
    with contextlib.suppress(OSError):
        if os.fork() == 0:
            try:
                syscalls.setns(namespace, syscalls.CLONE_NEWNET)
                socket.send_fds(socket.socket(fileno=answer), [b"+"], namespaces.make_sockets(family))
            finally:
                os._exit(0)
    os.close(namespace)
    os.close(answer)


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
