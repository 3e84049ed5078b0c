"""The limits that a jail puts on itself, with or without a cgroup.

RLIMIT_AS is never set: Node, Go and the JVM reserve far more than they use.
"""

import math
import os

from agentguard.guest.rlimits import lower
from agentguard.sandbox.spec import ResourceLimits

# So that the guest can still export when the command has used up its own limit.
SPARE_PROCESSES = 32
_OPEN_FILES_OF_AN_EXPORT = 256


def apply(limits: ResourceLimits) -> None:
    """Set the jail's rlimits. Call it in the jail's own user namespace, since the kernel counts processes for each."""
    lower(
        pids=limits.pids and limits.pids + SPARE_PROCESSES,
        open_files=limits.open_files and max(limits.open_files, _OPEN_FILES_OF_AN_EXPORT),
    )


def pin(cpus: float | None) -> bool:
    """Pin this process to `cpus` processors, from a random one so that tasks spread out.

    Return whether it was pinned.
    """
    available = sorted(os.sched_getaffinity(0))
    if not cpus or math.ceil(cpus) >= len(available):
        return False
    first = int.from_bytes(os.urandom(2)) % len(available)
    os.sched_setaffinity(0, (available * 2)[first : first + math.ceil(cpus)])
    return True
