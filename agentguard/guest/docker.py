"""What the guest's init does differently in a task that has a Docker engine."""

import contextlib
import socket

from agentguard.protocol import docker


def stop_engine() -> None:
    """Have the engine end all its containers and itself, and wait until it has."""
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
        connection.connect(docker.STOP_SOCKET)
        connection.recv(1)
