"""Describes what a sandbox contains. A SandboxSpec names no mechanism, and holds no secret."""

from enum import StrEnum
from typing import Any, NamedTuple

HOSTNAME = "agentguard"
LANDLOCK_CANARY = "/run/agentguard/landlock-canary"  # in a jail it is mounted, but no Landlock rule allows it


class MountKind(StrEnum):
    """What a Mount puts at its path."""

    RO_BIND = "show"  # the host's file or directory `source`, read-only
    VOLUME = "volume"  # writable storage that outlives the sandbox; `source` is its name
    TMPFS = "memory"  # writable storage that does not
    FILE = "file"  # a read-only file whose content is `source`; executable if that starts with #!
    SYMLINK = "link"  # a symbolic link to `source`
    MASK = "hide"  # covers something inside what is shown, until the host replaces it
    OVERLAY = "overlay"  # the host's directory `source`, copy-on-write; the changes outlive the sandbox
    WHITEOUT = "whiteout"  # takes the relative path `source` out of the overlay that it follows
    DEVICE = "device"  # the host's device `source`: a GPU, or one for a back end's own program


class Mount(NamedTuple):
    """One entry of a sandbox's file system."""

    kind: MountKind
    path: str  # absolute, with no symbolic link in it
    source: str = ""


class MicrovmOptions(NamedTuple):
    """The config's `microvm` settings."""

    image: str = "default"
    vmm: str = "auto"
    emulate: bool = False
    pool: int = 0
    pool_seconds: float = 0
    snapshot: bool = False
    docker: bool = False  # the task has a Docker engine, in this sandbox or another, so its files have any owner


class DockerOptions(NamedTuple):
    """The settings of a Docker engine in a sandbox."""

    env: dict[str, str]  # dockerd's
    config: dict[str, Any]  # keys of its daemon.json
    containers: dict[str, Any]  # what `guest/supervisor/runc_wrapper.py` needs
    image: str | None = None  # the name of the task's stored image, for messages


class ContainerOptions(NamedTuple):
    """The config's `container` settings, and the caller's variables that lead to an engine."""

    engine: str = "auto"
    runtime: str | None = None
    timeout: float = 60
    env: tuple[tuple[str, str], ...] = ()


class ImageRoot(NamedTuple):
    """An unpacked image. It never changes, and the host must follow no link in it."""

    digest: str
    root: str  # a directory of the host


class HostPaths(NamedTuple):
    """What a back end other than the jail must know besides the entries."""

    path: tuple[str, ...] = ()  # where to look for its programs: never in the repository
    tools: tuple[str, ...] = ()  # the paths of the entries that are there for the system or the user's tools
    withheld: tuple[str, ...] = ()  # host paths of which the sandbox must hold no copy
    microvm: MicrovmOptions = MicrovmOptions()
    container: ContainerOptions = ContainerOptions()


class ResourceLimits(NamedTuple):
    """A sandbox's resource limits. None means no limit."""

    memory: int | None = None  # bytes
    cpus: float | None = None
    pids: int | None = None  # processes and threads of the command
    open_files: int | None = None  # of one process
    disk: int | None = None  # bytes, of all volumes


class Usage(NamedTuple):
    """One sample of a sandbox's resource usage."""

    cpu_seconds: float = 0
    memory: int = 0  # bytes that the kernel cannot reclaim, so no page cache
    processes: int = 0  # threads count, and the guest's init does not
    open_files: int = 0  # the most that one process has
    killed_for_memory: int = 0  # by the kernel, so far
    forks_refused: int = 0  # as far as the kernel counts them
    own_threads: int = 0  # the back end's, which count against limits.pids
    disk: int | None = None  # bytes in volumes that are not on the host, once they have been measured
    fills_the_disk: bool = False  # that those volumes are on


class Watch(StrEnum):
    """Which system calls are reported to the runner."""

    NOTHING = "nothing"
    CALLS = "calls"  # forbidden system calls
    STARTS = "starts"  # those, and each program as it sets up its thread-local storage; only on x86-64
    PROGRAMS = "programs"  # those, and each program at its exec
    RULES = "rules"  # the same, and each program waits for a verdict


class SandboxSpec(NamedTuple):
    """A sandbox's mounts, network and limits, as data."""

    entries: tuple[Mount, ...]  # each after all that contain it
    # A directory in which the back end keeps the volumes, in any form it likes. The host only deletes it.
    storage: str
    network: bool  # whether the daemon can open sockets on its loopback
    backend: str = "jail"
    host: HostPaths = HostPaths()
    # For a back end's own program, never a task's: it builds a sandbox itself, so it may make namespaces and mounts.
    skip_landlock_and_seccomp: bool = False
    limits: ResourceLimits = ResourceLimits()
    watch: Watch = Watch.NOTHING
    image: ImageRoot | None = None  # it is seen, read-only, wherever the entries put nothing
    # For the build of an image, in a jail: the host's directory that is its root. The command is root there.
    writable_root: str = ""
    docker: DockerOptions | None = None


def inside_id(host_id: int) -> int:
    """Return the uid or gid to use in a sandbox: the host's, but never 0, since agents refuse to work as root."""
    return host_id or 1000
