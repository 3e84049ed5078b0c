"""The limits that a jail can put on itself, with or without a cgroup. Never RLIMIT_AS: Node, Go and the JVM
reserve far more than they use."""

import math
import os

from agentguard.guest.rlimits import lower
from agentguard.sandbox.spec import ResourceLimits

# So that the guest can still export when the command has taken all of its own.
SPARE_PROCESSES = 32
_OPEN_FILES_OF_AN_EXPORT = 256


def apply(limits: ResourceLimits) -> None:
    """The kernel counts processes for each user namespace, so this comes after the jail has its own."""
    lower(
        pids=limits.pids and limits.pids + SPARE_PROCESSES,
        open_files=limits.open_files and max(limits.open_files, _OPEN_FILES_OF_AN_EXPORT),
    )


def pin(cpus: float | None) -> bool:
    """Keep to so many processors, starting at any, so that tasks spread out. Returns whether there were more."""
    available = sorted(os.sched_getaffinity(0))
    if not cpus or math.ceil(cpus) >= len(available):
        return False
    first = int.from_bytes(os.urandom(2)) % len(available)
    os.sched_setaffinity(0, (available * 2)[first : first + math.ceil(cpus)])
    return True
