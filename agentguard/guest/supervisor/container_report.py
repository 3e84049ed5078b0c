"""Finds out what a container's process 1 has been given. `sandbox.container.verify` judges it."""

import contextlib
import ctypes
import fcntl
import functools
import operator
import os
import re
import socket
import stat
import struct
from typing import Any

_PR_GET_NO_NEW_PRIVS = 39
_SIOCGIFFLAGS, _IFF_UP = 0x8913, 0x1
_GVISOR_VERSION = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # what its uname has always said


def gather(nonce_file: str) -> dict[str, Any]:
    """Return the fields of a ProcessReport."""
    with open("/proc/self/status", "rb") as file:
        sets = [int(line.split()[1], 16) for line in file if line.startswith(b"Cap")]
    nonce = None
    with contextlib.suppress(OSError), open(nonce_file, "rb") as file:
        nonce = file.read(64).decode(errors="replace")
    return {
        "pid": os.getpid(),
        "ids": (os.geteuid(), os.getegid()),
        "groups": os.getgroups(),
        "capabilities": functools.reduce(operator.or_, sets),
        "no_new_privs": ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0))) == 1,
        "interfaces": _interfaces(),
        "devices": _devices("/dev"),
        "mounts": _mounts(),
        "gvisor": os.uname().version == _GVISOR_VERSION,
        "nonce": nonce,
    }


def _interfaces() -> list[str]:
    """List those that are up. A tunnel's module gives every network namespace one that is down."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:

        def flags(name: str) -> int:
            answer = fcntl.ioctl(handle, _SIOCGIFFLAGS, struct.pack("16s24x", os.fsencode(name)))
            return int(struct.unpack_from("16xH", answer)[0])

        return [name for _, name in socket.if_nameindex() if flags(name) & _IFF_UP]


def _devices(folder: str) -> list[str]:
    found = []
    for name in os.listdir(folder):
        mode = os.lstat(path := f"{folder}/{name}").st_mode
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            found.append(path)
        elif stat.S_ISDIR(mode) and path != "/dev/pts":
            found += _devices(path)
    return found


def _mounts() -> list[tuple[str, bool]]:
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return [
        (os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), row[4])), row[5][:2] == b"rw")
        for row in rows
    ]
