"""Describes how the daemon was started: by a client, by systemd or by D-Bus."""

import contextlib
import socket
from typing import NamedTuple


class Activation(NamedTuple):
    """What the daemon's starter hands over. It comes as an argument, since the daemon has no environment."""

    starter: int | None = None  # a descriptor on which a client waits for an answer
    listener: int | None = None  # the control socket, if systemd has made it
    notify: str | None = None  # the address at which systemd waits
    journal: bool = False  # whether stderr goes there
    bus: str | None = None
    scope_process: int | None = None  # keeps the tasks' systemd scope open
    scope_pipe: int | None = None  # that process reads it, and ends when it closes

    def report(self, state: str) -> None:
        """Send a state to systemd, as sd_notify(3) does, if systemd waits for one."""
        if self.notify:
            address = "\0" + self.notify[1:] if self.notify.startswith("@") else self.notify
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.sendto(state.encode(), address)
