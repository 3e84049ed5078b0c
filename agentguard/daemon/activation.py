"""Who has started the daemon, and what they have handed it. This comes as an argument: it has no environment."""

import contextlib
import socket
from typing import NamedTuple


class Activation(NamedTuple):
    starter: int | None = None  # a descriptor on which a client waits for an answer
    listener: int | None = None  # the control socket, if systemd has made it
    notify: str | None = None  # the address at which systemd waits
    journal: bool = False  # whether stderr goes there
    bus: str | None = None

    def report(self, state: str) -> None:
        """sd_notify(3)."""
        if self.notify:
            address = "\0" + self.notify[1:] if self.notify.startswith("@") else self.notify
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.sendto(state.encode(), address)
