"""Finds the entries of PATH whose programs cannot run in a sandbox: those of Windows under WSL, and snaps."""

import os
import re
from collections.abc import Iterable

from agentguard import paths
from agentguard.protocol.left_out import LeftOut

# A row of proc_mounts(5) for a Windows drive: DrvFs itself, or DrvFs over 9P or virtiofs.
_DRVFS = re.compile(r"^(?:[A-Za-z]:|drvfs)\S* (\S+) |^\S+ (\S+) (?:drvfs |9p \S*aname=drvfs)", re.MULTILINE)
_SNAP_DIRECTORIES = ("/snap/bin", "/var/lib/snapd/snap/bin")
_MAX_NAMED = 5


def windows_drives(mounts: str) -> list[str]:
    """Return the mount points of Windows drives in the text of /proc/self/mounts."""
    escaped = (one or other for one, other in _DRVFS.findall(mounts))
    return [re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path) for path in escaped]


def without_foreign(entries: Iterable[str]) -> tuple[list[str], list[LeftOut]]:
    """Return the entries of PATH that a sandbox can use, and what is left out. No Windows path is looked at."""
    with open("/proc/self/mounts", errors="surrogateescape") as file:
        drives = windows_drives(file.read())
    usable, left_out = [], {}
    for entry in entries:
        if any(paths.is_within(entry, drive) for drive in drives):
            why = "they are slow to search, and Windows programs cannot run inside"
            left_out["windows"] = LeftOut("the Windows directories of your PATH", why, "install the tool in Linux")
        elif entry.rstrip("/") not in _SNAP_DIRECTORIES:
            usable.append(entry)
        elif snaps := sorted({name.partition(".")[0] for name in os.listdir(entry)} if os.path.isdir(entry) else ()):
            named = ", ".join(snaps[:_MAX_NAMED]) + (" and others" if snaps[_MAX_NAMED:] else "")
            fix = "for a classic snap, put /snap/NAME/current/bin on PATH; otherwise install the tool another way"
            left_out["snaps"] = LeftOut(f"your snaps ({named})", "snapd starts them with privileges", fix)
    return usable, list(left_out.values())
