"""Generates the system's data that servers and network libraries expect to find."""

import os
from collections.abc import Iterator

from agentguard.sandbox.mounts.path_resolver import LISTS
from agentguard.sandbox.spec import Mount, MountKind

# A sandbox's only interface, as Linux sets it up. The host's /sys/class would tell of its devices and its traffic.
_LOOPBACK = {
    "address": "00:00:00:00:00:00",
    "carrier": "1",
    "flags": "0x9",
    "ifindex": "1",
    "mtu": "65536",
    "operstate": "unknown",
    "type": "772",
}


def mounts() -> Iterator[Mount]:
    yield from (Mount(MountKind.FILE, f"/sys/class/net/lo/{name}", f"{value}\n") for name, value in _LOOPBACK.items())
    yield Mount(MountKind.SYMLINK, "/var/run", "../run")
    for service in LISTS["service"]:
        if os.path.exists(service["installed"]):
            yield from (Mount(MountKind.TMPFS, path) for path in service["directories"])
