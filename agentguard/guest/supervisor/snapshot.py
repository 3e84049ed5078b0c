"""The guest's part in snapshots: what a template does before it is saved, and what every VM does before its task."""

import fcntl
import os
import struct
import time
from typing import Any

VARIABLE = "TEMPLATE"  # on the kernel's command line
READY = b"agentguard: ready for a snapshot"

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_BLKFLSBUF = 0x1261


def is_template() -> bool:
    return VARIABLE in os.environ


def announce() -> None:
    """Tell the host, on the console, that only the transport's connection is missing. A template never gets one."""
    if is_template():
        os.write(1, READY + b"\n")


def reseed_and_set_clock(request: dict[str, Any]) -> None:
    """Take the host's time and random bytes.

    Added entropy alone would not change the kernel's output for up to a minute, so a reseed is forced.
    """
    time.clock_settime(time.CLOCK_REALTIME, request["time"])
    seed = bytes.fromhex(request["seed"])
    with open("/dev/random", "wb") as random:
        fcntl.ioctl(random, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(random, _RNDRESEEDCRNG)


def drop_cache(device: str) -> None:
    """Forget what the kernel has read of a block device: in a template it was another, empty one."""
    with open(device, "rb", buffering=0) as file:
        fcntl.ioctl(file, _BLKFLSBUF)
