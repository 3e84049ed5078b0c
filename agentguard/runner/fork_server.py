"""The process that every runner is forked from. It loads all of a runner's code first, and never sees a secret.

It exits with the daemon. Its runners go on.
"""

import contextlib
import encodings
import gc
import importlib
import logging
import os
import signal
import socket
from typing import NoReturn

import uvloop

from agentguard.errors import AgentGuardError
from agentguard.proxy.http import compression
from agentguard.proxy.tls import ca, ca_bundle
from agentguard.runner import confine, task_runner
from agentguard.util.fds import close_all_but
from agentguard.util.process_title import set_title

# What a runner would otherwise import at its first use.
_LATE_MODULES = ("agentguard.proxy.http.websocket", "concurrent.futures.thread", "pyte")
_ENCODINGS = ("ascii", "idna", "latin-1", "utf-8-sig")


def main() -> int:
    os.setsid()  # conda's Python cannot have posix_spawn do it
    control = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return serve(control)


def serve(fd: int) -> int:
    """Fork a runner for each socket that arrives on the socket `fd`, until that closes."""
    control = socket.socket(fileno=fd)
    set_title("agentguard: fork server")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        program = confine.seccomp_filter()
    except AgentGuardError:
        return 1  # the jail fails for the same reason, and reports it
    for name in _LATE_MODULES:
        importlib.import_module(name)
    for name in compression.LIBRARIES:
        with contextlib.suppress(ImportError):  # then only an answer in that coding fails
            importlib.import_module(name)
    for name in _ENCODINGS:
        encodings.search_function(name)
    ca.CertificateAuthority(ca.CertificateAuthority().pem).server_context("localhost")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # so that forks keep sharing these pages
    with contextlib.suppress(ConnectionError):
        while fds := socket.recv_fds(control, 1, 1)[1]:
            with contextlib.suppress(OSError):  # the daemon sees its socket close
                if os.fork() == 0:
                    control.detach()
                    _be_runner(fds[0], program)
            os.close(fds[0])
            ca_bundle.preload_system_roots()  # not sooner, or the first runner would wait for it
    return 0


def _be_runner(connection: int, program: bytes) -> NoReturn:
    try:
        close_all_but(connection)
        os.setsid()
        set_title("agentguard: runner")
        try:
            confine.restrict_process(program)
        except OSError as error:  # the jail fails for the same reason, and reports it
            logging.warning("a runner cannot confine itself: %s", error)
        else:
            uvloop.new_event_loop().run_until_complete(task_runner.run_task(socket.socket(fileno=connection)))
    except BaseException:
        logging.exception("a runner failed")
    finally:
        os._exit(0)
