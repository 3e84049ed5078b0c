"""A microVM's /init and supervisor. In the VM the command gets a root file system as in a jail, and no privilege."""

import contextlib
import errno
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from agentguard.guest import init
from agentguard.guest.supervisor import file_capabilities, guest_end, snapshot
from agentguard.guest.supervisor.file_sync import FileCache
from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import namespaces, rlimits, rootfs
from agentguard.sandbox.mounts import image_root
from agentguard.sandbox.spec import Mount, MountKind, ResourceLimits, SandboxSpec
from agentguard.util import timeouts
from agentguard.util.fds import close_all_but

VSOCK_PORT = 1024
IMAGE, COPIES_DIR = "/image", "/disk/copies"
LAZY_IMPORTS = ("agentguard.guest.supervisor.docker_engine",)  # in the bundle, though most VMs never load them

_T = TypeVar("_T")
_DISK, _VOLUMES, _RESERVE = "/disk", "/disk/volumes", "/disk/reserve"
_CGROUPS = "/sys/fs/cgroup"
_CGROUP = f"{_CGROUPS}/task"
# Without delayed allocation a file's content is on the disk before its name is, so a crash leaves git no empty object.
_DISK_OPTIONS = "commit=1,nodelalloc,noinit_itable,discard"
_DRIFT_SECONDS = 5
_RESERVE_BYTES = 256 * 1024 * 1024
_DEVICE_SECONDS = timeouts.scaled(20)
_MS_RDONLY, _MS_NOATIME, _MS_BIND, _MS_MOVE = 0x1, 0x400, 0x1000, 0x2000
_KNOBS = {
    # What the guest has not written out is lost if its VMM is killed.
    "vm/dirty_expire_centisecs": 25,
    "vm/dirty_writeback_centisecs": 25,
    "kernel/yama/ptrace_scope": 0,
    "kernel/dmesg_restrict": 1,
}


def main() -> None:
    # The kernel's first root cannot be pivoted away from. A bind mount of it can.
    os.mkdir("/again")
    syscalls.mount_new("none", "/again", "/", _MS_BIND)
    os.chdir("/again")
    syscalls.mount_new("none", "/", ".", _MS_MOVE)
    os.chroot(".")
    for folder in ("/proc", "/sys", "/tmp", IMAGE, _DISK):
        os.mkdir(folder)
    for filesystem, folder in (("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", _CGROUPS)):
        syscalls.mount_new(filesystem, folder)
    for name in sorted(os.listdir("/modules")):
        with open(f"/modules/{name}", "rb") as file:
            syscalls.init_module(file.read(), about=name)
        os.unlink(f"/modules/{name}")
    for name, value in _KNOBS.items():
        with contextlib.suppress(FileNotFoundError):
            _write(f"/proc/sys/{name}", value)
    _write("/proc/self/oom_score_adj", -1000)
    namespaces.set_up_network()
    if snapshot.is_template():
        _mount_image()
        snapshot.fill_page_cache(IMAGE)
    fd = _open_transport()
    guest_end.serve(fd, os.dup(fd), lambda link, channel: _Supervisor(link, channel).run())


def _write(path: str, value: object) -> None:
    with open(os.open(path, os.O_WRONLY), "w") as file:
        file.write(str(value))


def _counts(name: str) -> dict[str, int]:
    with open(f"{_CGROUP}/{name}") as file:
        return {key: int(value) for key, value in map(str.split, file)}


def _wait_for(what: str, look: Callable[[], _T | None]) -> _T:
    deadline = time.monotonic() + _DEVICE_SECONDS
    while (found := look()) is None:
        if time.monotonic() > deadline:
            raise OSError(errno.ENODEV, f"the kernel finds no {what}")
        time.sleep(0.005)
    return found


def _open_transport() -> int:
    if os.environ["WIRE"] == "vsock":
        with socket.socket(socket.AF_VSOCK) as listener:
            listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
            listener.listen()
            snapshot.announce()
            return listener.accept()[0].detach()
    port = _wait_for("serial port", lambda: next((n for n in os.listdir("/dev") if n.startswith("vport")), None))
    snapshot.announce()
    return os.open(f"/dev/{port}", os.O_RDWR)


def _block_device(*, read_only: bool) -> str | None:
    for name in os.listdir("/sys/block"):
        with open(f"/sys/block/{name}/ro", "rb") as file:
            if name.startswith("vd") and bool(int(file.read())) == read_only and os.path.exists(f"/dev/{name}"):
                return f"/dev/{name}"
    return None


def _mount_image() -> None:
    if not os.path.ismount(IMAGE):
        syscalls.mount_new("squashfs", IMAGE, _wait_for("image", lambda: _block_device(read_only=True)), _MS_RDONLY)


class _Supervisor:
    def __init__(self, link: frames.BlockingChannel, channel: int) -> None:
        self._link, self._channel = link, channel
        self._guest = self._engine = 0
        self._uid = self._gid = 0

    def run(self) -> None:
        link = self._link
        _mount_image()
        disk = _wait_for("disk", lambda: _block_device(read_only=False))
        _write(f"{_CGROUPS}/cgroup.subtree_control", "+memory +pids")
        os.makedirs(f"{_CGROUP}/command")  # a Docker engine goes beside it
        # A template gets no further than this, so it has neither a seed of the host's nor anything of a disk.
        snapshot.reseed_and_set_clock(link.receive_message())
        snapshot.drop_cache(disk)
        syscalls.mount_new("ext4", _DISK, disk, _MS_NOATIME, _DISK_OPTIONS)
        link.send_message(event="done")
        self._adopt(link.receive_message())
        cache = FileCache(COPIES_DIR)
        handlers = {
            "offer": cache.offer,
            "sweep": cache.sweep,
            "start": self._start,
            "docker": self._start_docker,
            "usage": _usage,
            "halt": self._halt,
        }
        while True:
            request = link.receive_message()
            handlers[request["op"]](link, request)

    def _adopt(self, request: dict[str, Any]) -> None:
        """Assign a booted VM to a task: set its clock, entropy and user. Files are created as that user from now on."""
        snapshot.reseed_and_set_clock(request)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_RESERVE)
        self._uid, self._gid = request["uid"], request["gid"]
        os.chown(_DISK, self._uid, self._gid)
        syscalls.set_file_ids(self._uid, self._gid)

    def _start(self, link: frames.BlockingChannel, request: dict[str, Any]) -> None:
        entries = [Mount(MountKind(kind), path, source) for kind, path, source in request["entries"]]
        if request["whole_image"]:
            entries = [*image_root.below(IMAGE, entries), *entries]
        if request["reserve"]:
            _reserve()
        syscalls.unshare(syscalls.CLONE_NEWPID)
        if (pid := os.fork()) == 0:
            with guest_end.reported(link):
                self._confine(SandboxSpec(tuple(entries), _VOLUMES, network=False), request)
                link.send_message(event="done")
                close_all_but(self._channel)
                init.serve(self._channel)
        self._guest = pid
        os.close(self._channel)

    def _start_docker(self, link: frames.BlockingChannel, request: dict[str, Any]) -> None:
        from agentguard.guest.supervisor import docker_engine

        self._engine = docker_engine.start(link, request, self._guest)

    def _confine(self, spec: SandboxSpec, request: dict[str, Any]) -> None:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        limits = ResourceLimits(*request["limits"])
        syscalls.set_file_ids(0, 0)
        _write(f"{_CGROUP}/memory.max", limits.memory or "max")
        _write(f"{_CGROUP}/command/cgroup.procs", 0)
        _write("/proc/self/oom_score_adj", 0)
        for kind, most in ((resource.RLIMIT_NOFILE, 1 << 20), (resource.RLIMIT_NPROC, resource.RLIM_INFINITY)):
            resource.setrlimit(kind, (most, most))
        rlimits.apply(limits)
        if request["any_owner"]:
            file_capabilities.keep()
        syscalls.set_file_ids(self._uid, self._gid)
        rootfs.build(spec)
        os.setgroups([])
        os.setresgid(self._gid, self._gid, self._gid)
        syscalls.drop_bounding_set()
        os.setresuid(self._uid, self._uid, self._uid)
        if request["any_owner"]:
            file_capabilities.drop_the_rest()
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
        for program in request["filters"]:
            syscalls.set_seccomp_filter(bytes.fromhex(program))

    def _halt(self, link: frames.BlockingChannel, request: dict[str, Any]) -> None:
        for pid in filter(None, (self._guest, self._engine)):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self._guest = self._engine = 0
        os.sync()
        link.send_message(event="done")


def _usage(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    if abs(request["time"] - time.time()) > _DRIFT_SECONDS:  # the host has been asleep
        time.clock_settime(time.CLOCK_REALTIME, request["time"])
    with open(f"{_CGROUP}/pids.current") as threads:
        processes = max(int(threads.read()) - 1, 0)
    kinds = _counts("memory.stat")
    link.send_message(
        event="used",
        microseconds=_counts("cpu.stat")["usage_usec"],
        memory=kinds["anon"] + kinds["shmem"],
        processes=processes,
        killed_for_memory=_counts("memory.events")["oom_kill"],
    )


def _reserve() -> None:
    """Reserve disk space that the command cannot use. The next VM on this disk frees it, to export or clean up."""
    status = os.statvfs(_DISK)
    size = min(_RESERVE_BYTES, status.f_blocks * status.f_frsize // 8)
    if status.f_bavail * status.f_frsize > 2 * size:
        with open(_RESERVE, "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
