"""Enters namespaces, and explains why when the system forbids it."""

import contextlib
import errno
import fcntl
import os
import socket
import struct

from agentguard.errors import AgentGuardError
from agentguard.sandbox import syscalls
from agentguard.sandbox.spec import HOSTNAME, inside_id
from agentguard.util import apparmor

SOCKETS_AT_ONCE = 8

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


def enter_user_namespace(proc: int, *, as_root: bool = False) -> None:
    """Become the only user of a new user namespace. `proc` is a descriptor of a /proc mount."""
    uid, gid = os.getuid(), os.getgid()
    syscalls.unshare(syscalls.CLONE_NEWUSER)
    for name, content in (
        ("setgroups", "deny"),
        ("uid_map", f"{0 if as_root else inside_id(uid)} {uid} 1"),
        ("gid_map", f"{0 if as_root else inside_id(gid)} {gid} 1"),
    ):
        fd = os.open(f"self/{name}", os.O_WRONLY, dir_fd=proc)
        try:
            os.write(fd, content.encode())
        finally:
            os.close(fd)


def enter_the_rest() -> None:
    """Enter new network, IPC and UTS namespaces, and set the network up."""
    syscalls.unshare(syscalls.CLONE_NEWNET | syscalls.CLONE_NEWIPC | syscalls.CLONE_NEWUTS)
    set_up_network()


def set_up_network() -> None:
    """Set the host name, and bring the loopback interface up."""
    socket.sethostname(HOSTNAME)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def make_sockets(family: int, kind: int) -> list[int]:
    """Make a batch of sockets, or as many as can be. Each stays in this network namespace, whoever uses it later."""
    made = []
    with contextlib.suppress(OSError):
        for _ in range(SOCKETS_AT_ONCE if kind == socket.SOCK_STREAM else 1):
            made.append(socket.socket(family, kind).detach())
    return made


def _sysctl(name: str) -> str | None:
    try:
        with open("/proc/sys/" + name.replace(".", "/")) as file:
            return file.read().strip()
    except OSError:
        return None


def explain_refusal(error: OSError) -> AgentGuardError:
    """Return an error that says why the first user namespace could not be made, or came without capabilities."""
    what = "cannot create a user namespace"
    if apparmor.restricts_namespaces() and apparmor.has_profile():
        return AgentGuardError(
            f"{what}: AppArmor restricts them on this system, and the daemon has started without agentguard's profile.",
            f"agentguard daemon restart. If that does not help, load the profile again: {apparmor.install_command()}",
        )
    if apparmor.restricts_namespaces():
        return AgentGuardError(
            f"{what}: AppArmor restricts them on this system.",
            f"{apparmor.install_command()} && agentguard daemon stop",
        )
    if _sysctl("kernel.unprivileged_userns_clone") == "0":
        return AgentGuardError(f"{what}: they are switched off.", "sudo sysctl kernel.unprivileged_userns_clone=1")
    if error.errno == errno.ENOSPC:
        return AgentGuardError(f"{what}: the limit is reached.", "sudo sysctl user.max_user_namespaces=16384")
    if error.errno in (errno.EINVAL, errno.ENOSYS):
        return AgentGuardError(f"{what}: this kernel has none.", "Use a kernel built with CONFIG_USER_NS.")
    return AgentGuardError(
        f"{what}: {error.strerror}. A container or another sandbox usually forbids them.",
        "Run agentguard on the host, or let the container create user namespaces.",
    )
