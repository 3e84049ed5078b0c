"""Process 1 of a container. It has no privilege, and the command's user.

Only process 1 is safe from the command's signals. So the transport, the supervisor and the guest, which are processes
under gVisor and in a microVM, are its threads here. If one of them ends, or the host falls silent, the container ends.
"""

import _thread
import contextlib
import json
import os
import resource
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from agentguard.guest import init
from agentguard.guest.supervisor import container_report, guest_end
from agentguard.guest.supervisor.file_sync import FileCache
from agentguard.guest.supervisor.volume_usage import VolumeUsage
from agentguard.protocol import frames, mux
from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import rlimits, rootfs
from agentguard.sandbox.jail.child.usage import UsageReader
from agentguard.sandbox.spec import ResourceLimits

_PLACE = "/.agentguard"
_VOLUMES = f"{_PLACE}/volumes"
# An engine gives an empty volume the files, owner and mode that the image has at its mount point. So the loader puts
# this file into each empty one, and the task's container takes it out.
_NOT_EMPTY = ".agentguard-not-empty"
_CGROUP = "/sys/fs/cgroup"
_OWN_THREADS = 3  # the transport, the supervisor and the measuring of volumes


def main() -> NoReturn:
    settings = json.loads(sys.argv[1])
    limits = ResourceLimits(*settings.get("limits", ()))
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
    report = container_report.gather(f"{_PLACE}/nonce")
    is_pinned = rlimits.pin(limits.cpus) and "cpus" not in settings["controllers"]
    _load_filters(pinned=is_pinned)  # before there are threads, which inherit them
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.suppress(PermissionError):  # it leads a session already
        os.setsid()
    source, sink, null = os.dup(0), os.dup(1), os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    warnings.simplefilter("ignore")  # of forking with threads: these hold no lock but the interpreter's

    ends = {number: socket.socketpair() for number in (mux.GUEST_STREAM, mux.SUPERVISOR_STREAM)}
    relay = guest_end.relay(source, sink, {number: ours for number, (ours, _) in ends.items()}, settings["timeout"])
    _start_thread(relay)
    link = frames.BlockingChannel(ends[mux.SUPERVISOR_STREAM][1].detach())
    try:
        link.send_message(event="report", **report)
        if settings["role"] == "loader":
            _serve_as_loader(link)
        link.receive_message()  # the daemon has accepted the report
        for volume in settings["volumes"]:
            with contextlib.suppress(OSError):
                os.unlink(f"{volume}/{_NOT_EMPTY}")
        supervisor = _Supervisor(settings, limits, [path for path, _ in report["mounts"]])
    except (OSError, ValueError) as error:
        link.send_message(event="failed", reason=f"{type(error).__name__}: {error}"[-2000:])
        while True:  # the transport's thread ends the process, once the daemon has read that
            signal.pause()
    link.send_message(event="done")
    _start_thread(supervisor.volumes.run)
    _start_thread(lambda: supervisor.run(link))
    # Without a user namespace of its own, RLIMIT_NPROC would count all that this uid runs on the engine's machine.
    pids = limits.pids + _OWN_THREADS if limits.pids and (settings["own_user"] or report["gvisor"]) else None
    try:
        init.serve(ends[mux.GUEST_STREAM][1].detach(), gvisor=report["gvisor"], limits={"pids": pids})
    finally:
        os._exit(0)


def _load_filters(*, pinned: bool) -> None:
    names = sorted(name for name in os.listdir(f"{_PLACE}/seccomp") if name.startswith("all."))
    for name in ["pinning"] * pinned + names:
        with open(f"{_PLACE}/seccomp/{name}", "rb") as file:
            syscalls.set_seccomp_filter(file.read())


def _start_thread(work: Callable[[], object]) -> None:
    def run() -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            work()
        finally:
            os._exit(0)

    _thread.start_new_thread(run, ())


def _serve_as_loader(link: frames.BlockingChannel) -> NoReturn:
    cache = FileCache(f"{_VOLUMES}/copies")
    handlers = {"offer": cache.offer, "sweep": cache.sweep, "place": _place}
    while True:
        request = link.receive_message()
        handlers[request["op"]](link, request)


def _place(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """Make links and mount points in the volumes, and move aside what an earlier run has put in their way."""
    for name in ("tmp", "var-tmp", "home", "worktree"):
        os.chmod(top := f"{_VOLUMES}/{name}", 0o1777 if name.endswith("tmp") else 0o755)
        if not os.listdir(top):
            open(f"{top}/{_NOT_EMPTY}", "xb").close()
    for volume, path, target, is_directory in request["places"]:
        *folders, name = path.split("/")
        parent = os.open(f"{_VOLUMES}/{volume}", os.O_PATH)
        for folder in folders:
            inner = rootfs.open_made(parent, folder, directory=True)
            os.chmod(folder, os.fstat(inner).st_mode & 0o7777 | 0o700, dir_fd=parent)
            os.close(parent)
            parent = inner
        if target is None:
            os.close(rootfs.open_made(parent, name, directory=is_directory))
        else:
            _link(parent, name, target)
        os.close(parent)
    link.send_message(event="done")


def _link(parent: int, name: str, target: str) -> None:
    try:
        os.readlink(name, dir_fd=parent)
        os.unlink(name, dir_fd=parent)
    except FileNotFoundError:
        pass
    except OSError:
        os.rename(name, f"{name}.moved-{os.urandom(4).hex()}", src_dir_fd=parent, dst_dir_fd=parent)
    os.symlink(target, name, dir_fd=parent)


class _Supervisor:
    """Measures the task, and kills its largest process when the runner says so."""

    def __init__(self, settings: dict[str, Any], limits: ResourceLimits, mounts: list[str]) -> None:
        has_cgroup = "memory" in settings["controllers"] and os.path.exists(f"{_CGROUP}/memory.max")
        cgroup = os.open(_CGROUP, os.O_RDONLY) if has_cgroup else None
        self._reader = UsageReader(os.open("/", os.O_RDONLY), settings["tmpfs"], limits.memory, cgroup)
        self.volumes = VolumeUsage(settings["volumes"], mounts, limits.disk, self._reader.unlinked_bytes)

    def run(self, link: frames.BlockingChannel) -> NoReturn:
        while True:
            if link.receive_message()["op"] == "end_largest":
                link.send_message(event="killed", name=self._reader.end_largest())
                continue
            usage = self._reader.usage()
            link.send_message(
                event="used",
                microseconds=round(usage.cpu_seconds * 1e6),
                memory=usage.memory,
                processes=usage.processes,
                open_files=usage.open_files,
                killed_for_memory=usage.killed_for_memory,
                disk=self.volumes.used,
                fills_the_disk=self.volumes.fills_the_disk,
            )
