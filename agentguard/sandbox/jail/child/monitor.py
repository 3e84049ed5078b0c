"""A jail's monitor: the parent of its first process, and process 1 of the PID namespace in which it nests.

It ends the jail when its socket closes, so a jail lives no longer than the runner or the daemon that holds the other
end. If the monitor itself is killed, the kernel ends the jail, whatever the code inside has done.

It also measures the jail's processes and reads their arguments. The kernel allows that to no process under Landlock,
as a runner is, unless they are in its own domain. It holds no secret, and confines itself to the jail's mounts,
network and system calls before any untrusted code runs.

Each request and each answer is one JSON object in one packet, and may bring descriptors.
"""

import json
import os
import signal
import socket
import sys
from typing import Any

from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import namespaces, started_program
from agentguard.sandbox.jail.child.seccomp import SeccompFilters
from agentguard.sandbox.jail.child.seccomp_notify import NotificationReceiver
from agentguard.sandbox.jail.child.usage import UsageReader
from agentguard.sandbox.spec import Watch

_MAX_DESCRIPTORS = 8


def serve(control: socket.socket, jail: int, filters: SeccompFilters) -> None:
    """Send the pidfd of the process `jail`, answer requests until the socket closes, and then end that process."""
    try:
        socket.send_fds(control, [frames.message({"event": "forked"})], [syscalls.pidfd_open(jail)])
        request, fds = _receive(control)
        reader = _enter(request, dict(zip(request["descriptors"], fds, strict=True)), filters)
        control.send(b"null")
        device = request["device"]
        while True:
            _answer(control, _receive(control)[0], reader, device)
    except (EOFError, ConnectionError):
        pass
    finally:
        # Our descriptors stay open until the jail has gone, since one of them may be a lock that tells so.
        os.kill(jail, signal.SIGKILL)
        os.waitpid(jail, 0)


def _receive(control: socket.socket) -> tuple[dict[str, Any], list[int]]:
    data, fds, _, _ = socket.recv_fds(control, frames.CHUNK, _MAX_DESCRIPTORS)
    if not data:
        raise EOFError
    return json.loads(data), fds


def _enter(request: dict[str, Any], fds: dict[str, int], filters: SeccompFilters) -> UsageReader:
    """Join the jail's mount and network namespaces, give up all privileges, and begin to watch its system calls."""
    sys.meta_path.clear()  # an import would now read the jail's files
    proc = started_program.mount_proc() if request["watch"] == Watch.STARTS else None
    syscalls.setns(fds["mnt"], syscalls.CLONE_NEWNS)
    syscalls.setns(fds["net"], syscalls.CLONE_NEWNET)
    syscalls.drop_capabilities()
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    filters.load(Watch.NOTHING, pinned=False)
    root = os.open("/", os.O_PATH)
    if "calls" in fds:
        decided = request["watch"] == Watch.RULES
        NotificationReceiver(fds["calls"], fds["events"], root, proc, filters.names, decided=decided).start()
    return UsageReader(root, request["tmpfs"], request["memory"], fds.get("cgroup"))


def _answer(control: socket.socket, request: dict[str, Any], reader: UsageReader, device: int) -> None:
    result: object = None
    made: list[int] = []
    match request["op"]:
        case "usage":
            result = reader.usage()
        case "unlinked":
            result = reader.unlinked_bytes(device)
        case "end-largest":
            result = reader.end_largest()
        # With a Unix socket, the runner could connect to the host's.
        case "sockets" if request["family"] in (socket.AF_INET, socket.AF_INET6):
            made = namespaces.make_sockets(request["family"], request["type"])
        case "hold":
            pass  # its descriptor stays open here
    socket.send_fds(control, [json.dumps(result).encode()], made)
    for fd in made:
        os.close(fd)
