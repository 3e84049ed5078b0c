"""The guest's part in snapshots: what a template does before it is saved, and what every VM does before its task."""

import fcntl
import os
import stat
import struct
import time
from typing import Any

from agentguard.sandbox.mounts import image_root

VARIABLE = "TEMPLATE"  # on the kernel's command line
READY = b"agentguard: ready for a snapshot"

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_BLKFLSBUF = 0x1261
_FOLDERS = ("/usr/bin", "/bin", "/usr/lib/x86_64-linux-gnu", "/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib")
_FIRST_USED = ("git", "sh", "ld-linux-x86-64.so.2", "libc.so.6", "libz.so.1", "libpcre2-8.so.0")
_MAX_CACHED_BYTES = 8 << 20


def is_template() -> bool:
    return VARIABLE in os.environ


def fill_page_cache(image: str) -> None:
    """Read the programs that every task starts with. Nothing of the image is run."""
    for path, mode in {image_root.resolve(image, f"{folder}/{name}") for folder in _FOLDERS for name in _FIRST_USED}:
        if stat.S_ISREG(mode):
            with open(image + path, "rb") as file:
                file.read(_MAX_CACHED_BYTES)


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
