"""A program that runs the client which carries a container's stdio, and removes that container afterwards.

It needs no daemon. Its arguments are a socket's descriptor, a timeout, and as JSON the two commands. When the socket
ends, because its runner is done or dead, it removes the container and kills the client. The socket closes when it
exits, and so do the descriptors that were sent on it.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

_ENDING_SECONDS = 2


def main() -> int:
    control, timeout = socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2])
    attach, remove = json.loads(sys.argv[3])
    if not control.recv(1) or os.fork():  # the daemon has put us where its own end does not reach
        return 0
    os.setsid()
    try:
        client = subprocess.Popen(attach)
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        with contextlib.suppress(ConnectionError):
            while socket.recv_fds(control, 1, 1)[0]:
                pass
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.Popen(remove).wait(timeout)
            client.wait(_ENDING_SECONDS)
    finally:
        os.killpg(0, signal.SIGKILL)  # with the client's ssh
    return 0
