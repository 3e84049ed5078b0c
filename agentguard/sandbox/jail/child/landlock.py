"""Repeats the spec's file rules with Landlock, so that they do not rest on the mounts alone."""

import ctypes
import os

from landlock import FSAccess, Ruleset

from agentguard.sandbox.jail.child.rootfs import DEVICES
from agentguard.sandbox.spec import MountKind, SandboxSpec

# ABI 1 forbids every rename across directories, which no real build survives.
MINIMUM_ABI = 2
# From this ABI on, Landlock can refuse connections to Unix sockets that were made outside.
SOCKET_ABI = 9

_RESOLVE_UNIX = FSAccess(1 << 16)
_READ = FSAccess.READ_FILE | FSAccess.EXECUTE


def restrict(spec: SandboxSpec, abi: int) -> None:
    """Restrict this process to the file access that the spec grants."""
    # The library takes any errno that is set for the failure of its own call.
    ctypes.set_errno(0)
    everything = FSAccess.all()
    # RESOLVE_UNIX is handled but granted nowhere: sockets made inside the jail need no grant.
    ruleset = Ruleset(everything | _RESOLVE_UNIX if abi >= SOCKET_ABI else everything)
    ruleset.allow("/", rules=FSAccess.READ_DIR)
    files = FSAccess.all_file() & ~FSAccess.EXECUTE
    ruleset.allow("/proc", "/dev/pts", *(f"/dev/{name}" for name in DEVICES), rules=files)
    if spec.writable_root:
        ruleset.allow("/", rules=everything & ~(FSAccess.MAKE_CHAR | FSAccess.MAKE_BLOCK))
    for entry in spec.entries:
        if entry.kind in (MountKind.VOLUME, MountKind.TMPFS, MountKind.OVERLAY):
            ruleset.allow(entry.path, rules=everything & ~(FSAccess.MAKE_CHAR | FSAccess.MAKE_BLOCK))
        elif entry.kind == MountKind.DEVICE:
            ruleset.allow(entry.path, rules=files)
        elif entry.kind in (MountKind.RO_BIND, MountKind.FILE) and os.path.lexists(entry.path):
            ruleset.allow(entry.path, rules=_READ)
    ruleset.apply()
