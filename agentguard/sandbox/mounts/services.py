"""Generates the system's data that servers and network libraries expect to find."""

import os
from collections.abc import Collection, Iterator

from agentguard import paths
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


def mounts(named: Collection[str]) -> Iterator[Mount]:
    """Yield the mounts, except where the user has `named` the host's own."""
    return (one for one in _all() if not any(paths.is_within(one.path, path) for path in named))


def _all() -> Iterator[Mount]:
    yield from (Mount(MountKind.FILE, f"/sys/class/net/lo/{name}", f"{value}\n") for name, value in _LOOPBACK.items())
    yield Mount(MountKind.SYMLINK, "/var/run", "../run")
    for service in LISTS["service"]:
        if os.path.exists(service["installed"]):
            yield from (Mount(MountKind.TMPFS, path) for path in service["directories"])
