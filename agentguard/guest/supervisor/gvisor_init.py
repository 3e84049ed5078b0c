"""The supervisor under gVisor. The mounts exist already, so it only starts the guest and monitors its processes."""

import contextlib
import os
import signal

from agentguard.guest import init
from agentguard.guest.supervisor import guest_end
from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.gvisor import processes
from agentguard.sandbox.jail.child import rlimits
from agentguard.sandbox.spec import ResourceLimits
from agentguard.util.fds import close_all_but


def main() -> None:
    source, sink = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):
        os.dup2(null, fd)
    guest_end.serve(source, sink, _supervise)


def _supervise(link: frames.BlockingChannel, channel: int) -> None:
    request = link.receive_message()
    proc = os.open("/proc", os.O_RDONLY)  # before the guest mounts its own there
    syscalls.unshare(syscalls.CLONE_NEWPID)
    if (guest := os.fork()) == 0:
        with guest_end.reported(link):
            _confine(request["uid"], request["gid"])
            rlimits.apply(ResourceLimits(*request["limits"]))
            link.send_message(event="done")
            os.dup2(0, 2)
            close_all_but(channel)
            init.serve(channel, gvisor=True)
    os.close(channel)
    while True:
        asked = link.receive_message()["op"]
        found = list(processes.below(guest, proc))
        if asked == "usage":
            most = max((one.open_files for one in found), default=0)
            link.send_message(event="used", processes=sum(one.threads for one in found), open_files=most)
        elif largest := max(found, key=lambda one: one.pages, default=None):
            with contextlib.suppress(ProcessLookupError):
                os.kill(largest.pid, signal.SIGKILL)
            link.send_message(event="killed", name=largest.name)
        else:
            link.send_message(event="killed", name=None)


def _confine(uid: int, gid: int) -> None:
    """Mount /proc, map the user's own ids in a new user namespace, and drop capabilities.

    Rootless gVisor would otherwise show the user as root.
    """
    os.setsid()
    syscalls.mount_new("proc", "/proc")
    syscalls.unshare(syscalls.CLONE_NEWUSER)
    for name, content in (("setgroups", "deny"), ("uid_map", f"{uid} 0 1"), ("gid_map", f"{gid} 0 1")):
        if os.path.exists(path := f"/proc/self/{name}"):
            with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
                file.write(f"{content}\n".encode())
    syscalls.drop_capabilities()
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
