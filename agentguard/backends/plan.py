"""What a sandbox contains. A plan names no mechanism, and holds no secret."""

from enum import StrEnum
from typing import NamedTuple

HOSTNAME = "agentguard"


class Kind(StrEnum):
    SHOW = "show"  # the host's file or directory `source`, read-only
    VOLUME = "volume"  # writable storage that outlives the sandbox; `source` is its name
    MEMORY = "memory"  # writable storage that does not
    FILE = "file"  # a read-only file whose content is `source`
    LINK = "link"  # a symbolic link to `source`
    HIDE = "hide"  # covers something inside what is shown, until the host replaces it


class Entry(NamedTuple):
    kind: Kind
    path: str  # absolute, with no symbolic link in it
    source: str = ""


class Plan(NamedTuple):
    entries: tuple[Entry, ...]  # each after all that contain it
    # A directory in which the back end keeps the volumes, in any form it likes. The host only deletes it.
    storage: str
    network: bool  # whether the daemon can reach into its loopback


def inside_id(host_id: int) -> int:
    """The user's own uid or gid, but never 0: agents refuse to work as root."""
    return host_id or 1000
