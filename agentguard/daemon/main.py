"""The daemon's entry point. One daemon runs for each data directory."""

import contextlib
import fcntl
import gc
import json
import os
import resource
import signal
import socket
import sys
import time

from agentguard import __version__, paths
from agentguard.daemon.activation import Activation
from agentguard.errors import FAILED, AgentGuardError
from agentguard.protocol import frames
from agentguard.sandbox.jail import cgroups
from agentguard.sandbox.registry import BackendRegistry
from agentguard.util import coredumps, timeouts

_OPEN_FILES = 65536
_LOCK_SECONDS = timeouts.scaled(60)  # for a daemon that is still exporting on its way out
_GLANCE_SECONDS = 0.5  # for a client that is looking whether there is a daemon


def main() -> int:
    """Run the daemon. Its arguments are the data directory, and the fields of an `Activation` as JSON."""
    data_dir = os.path.realpath(sys.argv[1])
    activation = Activation(**json.loads(sys.argv[2]))
    starter = activation.starter
    for fd in (activation.listener, activation.scope_pipe):
        if fd is not None:
            os.set_inheritable(fd, False)
    if activation.scope_process:
        cgroups.scope.open(activation.scope_process)
    os.umask(0o077)
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _shed_limits()
    coredumps.disable()
    coredumps.exit_on_fatal_signals()
    try:
        timeouts.check(os.environ)
        directory = os.open(data_dir, os.O_RDONLY | os.O_DIRECTORY)
        os.fchmod(directory, 0o700)
        if not _lock(directory, is_for_client=starter is not None):
            return 0  # the client connects to the other
        # The launcher loads while we do.
        backend = BackendRegistry(data_dir)
        gc.disable()  # modules are never garbage, so the collector skips them, now and later
        from agentguard.daemon import server

        gc.freeze()
        gc.enable()
        server.serve_forever(data_dir, directory, backend, activation)
    except AgentGuardError as failure:
        if starter is None:
            print(f"agentguard: {failure.message}\n  Fix: {failure.fix}", file=sys.stderr)
        else:
            frames.BlockingChannel(starter).send_message(**failure.to_message())
        return FAILED
    return 0


def _shed_limits() -> None:
    """Reset the rlimits and CPU affinity inherited from the starter, as far as allowed, since tasks inherit ours."""
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE):
        resource.setrlimit(kind, (resource.getrlimit(kind)[1],) * 2)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES), hard))
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))


def _another_listens(directory: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return not probe.connect_ex(paths.socket_address(directory))


def _lock(directory: int, *, is_for_client: bool) -> bool:
    """Lock the data directory until the process ends, and write our version in the lock file for clients to check.

    Return False if another daemon can serve our client: one that was still starting when its own client was killed.
    """
    lock = os.open("daemon.lock", os.O_CREAT | os.O_RDWR, 0o600, dir_fd=directory)
    deadline = time.monotonic() + (_LOCK_SECONDS if is_for_client else _GLANCE_SECONDS)
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if is_for_client and _another_listens(directory):
            return False
        if time.monotonic() >= deadline:
            raise AgentGuardError(
                "another daemon is using the data directory.",
                "Stop it with `agentguard daemon stop`. "
                "On a HOME that machines share, give each its own XDG_DATA_HOME.",
            )
        time.sleep(0.02)
    with contextlib.suppress(OSError):  # on a full disk, a daemon is needed to make room
        os.ftruncate(lock, 0)
        os.write(lock, __version__.encode())
    return True
