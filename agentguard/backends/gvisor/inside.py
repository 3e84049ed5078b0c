"""The supervisor under gVisor: the mounts are there already, so it only has to start the guest."""

import os

from agentguard import wire
from agentguard.backends.jail import syscalls
from agentguard.backends.relay import inside
from agentguard.descriptors import close_all_but
from agentguard.guest import init


def main() -> None:
    source, sink = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):
        os.dup2(null, fd)
    inside.serve(source, sink, _supervise)


def _supervise(link: wire.Link, channel: int) -> None:
    request = link.receive_message()
    syscalls.unshare(syscalls.CLONE_NEWPID)
    if os.fork() == 0:
        with inside.reported(link):
            _confine(request["uid"], request["gid"])
            link.say(event="done")
            os.dup2(0, 2)
            close_all_but(channel)
            init.serve(channel, gvisor=True)
    os.close(channel)
    os.wait()


def _confine(uid: int, gid: int) -> None:
    """Rootless, gVisor knows the user as root. A user namespace within it gives them their own id back."""
    os.setsid()
    syscalls.mount_new("proc", "/proc")
    syscalls.unshare(syscalls.CLONE_NEWUSER)
    for name, content in (("setgroups", "deny"), ("uid_map", f"{uid} 0 1"), ("gid_map", f"{gid} 0 1")):
        if os.path.exists(path := f"/proc/self/{name}"):
            with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
                file.write(f"{content}\n".encode())
    syscalls.drop_capabilities()
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
