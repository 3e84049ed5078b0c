"""Turns a fresh fork of the launcher into a jail, and then runs the guest in it."""

import errno
import os
import socket
import stat
from collections.abc import Callable

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import landlock, namespaces, rlimits, rootfs
from agentguard.sandbox.jail.child.seccomp import SeccompFilters
from agentguard.sandbox.spec import Mount, MountKind, ResourceLimits, SandboxSpec, Watch
from agentguard.util.fds import close_all_but


def become_jail(setup: socket.socket, channel: int, filters: SeccompFilters, init: Callable[[int], None]) -> None:
    """Confine this process, which is process 1 of a new PID namespace, and then run `init` on the channel.

    The outcome is sent on `setup`, which is closed before any other code can run here. So the daemon can trust that
    report, unlike anything on `channel`.
    """
    link = frames.BlockingChannel(setup.fileno())
    try:
        enforced, missing_protections, descriptors = _confine(link, filters)
    except EOFError:
        return
    except AgentGuardError as failure:
        link.send_message(**failure.to_message())
        return
    except OSError as error:
        link.send_message(**_explain(error).to_message())
        return
    report = {"event": "confined", "enforced": enforced, "gaps": missing_protections, "descriptors": list(descriptors)}
    socket.send_fds(setup, [frames.message(report)], descriptors.values())
    setup.detach()
    # No descriptor of the host's comes along, nor those that were for the monitor.
    close_all_but(channel)
    init(channel)


def _confine(link: frames.BlockingChannel, filters: SeccompFilters) -> tuple[list[str], list[str], dict[str, int]]:
    """Confine this process, in the one order that works.

    Return the layers, the gaps, and descriptors for the monitor.
    """
    os.setsid()
    os.umask(0o022)
    # The host's sockets can be listed only from its network namespace.
    abi = syscalls.landlock_abi()
    host_sockets = os.open("/proc/net/unix", os.O_RDONLY) if abi < landlock.SOCKET_ABI else None
    # Namespaces are the slow part and need no spec, so a spare jail makes them before it waits.
    namespaces.enter_the_rest()
    request = link.receive_message()
    entries = tuple(Mount(MountKind(kind), path, source) for kind, path, source in request["entries"])
    spec = SandboxSpec(
        entries, request["storage"], request["network"], skip_landlock_and_seccomp=request["skip_landlock_and_seccomp"]
    )
    spec = spec._replace(writable_root=request["writable_root"])
    limits = ResourceLimits(*request["limits"])
    syscalls.unshare(syscalls.CLONE_NEWCGROUP)  # only now that the daemon has moved us into our own cgroup
    masks = _socket_masks(spec, host_sockets) if host_sockets is not None else ()
    failed = rootfs.build(spec._replace(entries=(*entries, *masks)))
    spec = spec._replace(entries=tuple(entry for entry in entries if entry not in failed))
    descriptors = {name: os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in ("mnt", "net", "ipc")}
    # A user namespace of its own, made last: it owns none of the other namespaces, and its mounts
    # are locked together, so even a process that regained capabilities could not undo them.
    namespaces.enter_user_namespace(os.open("/proc", os.O_PATH), as_root=bool(spec.writable_root))
    # In this namespace the two capabilities of a build apply only to files that are the user's own.
    syscalls.drop_capabilities(*(syscalls.CAP_DAC_OVERRIDE, syscalls.CAP_FOWNER) if spec.writable_root else ())
    rlimits.apply(limits)
    pinned = request["pin"] and rlimits.pin(limits.cpus)
    # The command runs as the same user, and must not read this process or take its channel.
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
    # Landlock and seccomp both demand this.
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    enforced = ["namespaces", "mounts", "network", *["no-capabilities"] * (not spec.writable_root), "no-new-privs"]
    missing_protections = [
        f"The task has no copy of {entry.source}: overlayfs failed ({reason}). XDG_DATA_HOME must be on a local disk."
        for entry, reason in failed.items()
    ]
    if spec.skip_landlock_and_seccomp:
        return enforced, missing_protections, descriptors
    if abi >= landlock.MINIMUM_ABI:
        landlock.restrict(spec, abi)
        enforced.append("landlock")
    else:
        missing_protections.append(
            "Landlock is missing (it needs Linux 5.19 and lsm=landlock): the mounts alone guard files."
        )
    if abi >= landlock.SOCKET_ABI:
        enforced.append("landlock-sockets")
    else:
        missing_protections.append(
            "Landlock cannot guard Unix sockets here (it needs Linux 7.1): those found in read-only paths "
            "are masked, but one made there later can be reached."
        )
    if spec.writable_root:
        filters.load_for_build()
    # Last, since it forbids most of the above.
    if (listener := filters.load(Watch(request["watch"]), pinned=pinned)) is not None:
        descriptors["calls"] = listener
    elif request["watch"] != Watch.NOTHING:
        missing_protections.append(
            "Another supervisor has seccomp's notifications here, so programs and forbidden calls go unrecorded."
        )
    return [*enforced, "seccomp"], missing_protections, descriptors


def _socket_masks(spec: SandboxSpec, table: int) -> tuple[Mount, ...]:
    """Return masks for the host's Unix sockets inside read-only mounts, since read-only does not prevent connect(2)."""
    with open(table, "rb") as file:
        rows = (line.rstrip(b"\n").split(None, 7) for line in file)
        bound = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    masks = []
    for source in sorted(filter(_is_socket, {os.path.realpath(path) for path in bound})):
        for shown in spec.entries:
            if shown.kind == MountKind.RO_BIND and paths.is_within(source, shown.source):
                masks.append(Mount(MountKind.MASK, shown.path + source.removeprefix(shown.source)))
    return tuple(masks)


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False


def _explain(error: OSError) -> AgentGuardError:
    what = f"cannot build the jail: {error.filename or 'a system call'}: {error.strerror}."
    if error.errno == errno.ENOSYS:
        return AgentGuardError(what, "agentguard needs Linux 5.15 or newer.")
    if error.filename == "unshare":
        return AgentGuardError(what, "Check the kernel's namespace support and the user.max_*_namespaces limits.")
    if error.filename == "fsmount proc":
        return AgentGuardError(what, "This container masks parts of /proc. Run agentguard on the host, or unmask them.")
    return AgentGuardError(what, "Run `agentguard doctor`.")
