"""Runs dockerd in a microVM, as root, beside the command.

The engine has the command's network and a copy of its mounts, so a published port or a bind mount means what the
command takes it to mean. It has a PID namespace of its own, whose process 1 runs the daemons and ends them.
"""

import contextlib
import fcntl
import json
import os
import resource
import select
import shutil
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Callable
from typing import Any

from agentguard.guest import fsutil, process_tree
from agentguard.guest.stdio import child_signals
from agentguard.guest.supervisor import guest_end, runc_wrapper
from agentguard.protocol import docker, frames
from agentguard.sandbox import syscalls
from agentguard.util.fds import close_all_but

_STORE_ON_DISK = "/disk/docker"
_CGROUPS = "/sys/fs/cgroup"
_TASK_CGROUP = f"{_CGROUPS}/task"
_WRAPPER_DIR = f"{docker.ENGINE_DIR}/bin"
_PROGRAMS = ("dockerd", "containerd", "runc", "iptables")
_SIOCSIFADDR, _SIOCSIFNETMASK = 0x8916, 0x891C
_MS_REMOUNT, _MS_BIND, _MS_SHARED = 0x20, 0x1000, 0x100000
_RESTARTS = 3
_GRACE_SECONDS = 1.5  # a stopped task has two seconds to report its end after SIGKILL
_POLL_SECONDS = 0.05
_REPORTED_CHARACTERS = 600
_CONTAINERD_CONFIG, _CONTAINERD_SOCKET = f"{docker.ENGINE_DIR}/containerd.toml", "/run/containerd/containerd.sock"
_CONTAINERD_SETTINGS = f"""\
version = 2
root = "{docker.STORE}/containerd/daemon"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
debug.level = "warn"
"""


class EngineError(Exception):
    """The engine cannot start."""


def start(link: frames.BlockingChannel, request: dict[str, Any], guest: int) -> int:
    """Fork the engine's process 1, and return its pid. It answers the request once dockerd does."""
    with open("/proc/self/ns/pid", "rb") as own:  # our children have been going to the guest's
        syscalls.setns(own.fileno(), syscalls.CLONE_NEWPID)
    syscalls.unshare(syscalls.CLONE_NEWPID)
    if (pid := os.fork()) == 0:
        with guest_end.reported(link):
            _run(link, request, guest)
    return pid


def _run(link: frames.BlockingChannel, request: dict[str, Any], guest: int) -> None:
    os.setsid()
    syscalls.set_file_ids(0, 0)
    _load_modules(request["modules"])
    _enter_cgroup(request["pids"])
    _enter_mounts(guest, request["runtime"])
    env = request["env"]
    programs = {name: shutil.which(name, path=env["PATH"]) or "" for name in _PROGRAMS}
    if missing := [name for name in _PROGRAMS if not programs[name]]:
        link.send_message(event="missing", programs=missing)
        return
    _redirect_to_the_proxy(programs["iptables"], env)
    _write_files(request, programs["runc"])
    with child_signals() as wake:
        _Daemons(programs, env | {"PATH": f"{_WRAPPER_DIR}:{env['PATH']}"}, wake).serve(link)


def _write(path: str, value: object) -> None:
    with open(path, "w") as file:
        file.write(str(value))


def _load_modules(directory: str) -> None:
    for name in sorted(os.listdir(directory)):
        with open(f"{directory}/{name}", "rb") as file, contextlib.suppress(FileExistsError):
            syscalls.init_module(file.read(), about=name)


def _delegate_controllers(cgroup: str) -> None:
    names = fsutil.read_text(f"{cgroup}/cgroup.controllers").split()
    _write(f"{cgroup}/cgroup.subtree_control", " ".join(f"+{name}" for name in names))


def _enter_cgroup(pids: int | None) -> None:
    """Enter a cgroup within the task's, as the root of a new namespace, so that containers count towards its limits."""
    _delegate_controllers(_CGROUPS)
    _delegate_controllers(_TASK_CGROUP)
    os.mkdir(own := f"{_TASK_CGROUP}/engine")
    _write(f"{own}/pids.max", pids or "max")  # RLIMIT_NPROC does not bind root
    _write(f"{own}/cgroup.procs", 0)
    syscalls.unshare(syscalls.CLONE_NEWCGROUP)
    # A cgroup can hand its controllers on only once it has no process itself.
    os.mkdir(f"{own}/dockerd")
    _write(f"{own}/dockerd/cgroup.procs", 0)
    _delegate_controllers(own)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 20, 1 << 20))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY,) * 2)


def _enter_mounts(guest: int, runtime: str) -> None:
    """Enter a copy of the guest's mounts, with the store, our Python, and the kernel's file systems unmasked."""
    os.makedirs(_STORE_ON_DISK, 0o710, exist_ok=True)
    more = {docker.STORE: syscalls.open_tree(_STORE_ON_DISK), runtime: syscalls.open_tree(runtime)}
    with open(f"/proc/{guest}/ns/mnt", "rb") as namespace:
        syscalls.setns(namespace.fileno(), syscalls.CLONE_NEWNS)
    syscalls.unshare(syscalls.CLONE_NEWNS)
    # The root is one tmpfs, so the command sees what the engine makes there, such as its socket.
    syscalls.mount("/", _MS_REMOUNT | _MS_BIND)
    for path, source in more.items():
        os.makedirs(path, exist_ok=True)
        syscalls.move_mount(source, os.open(path, os.O_PATH), about=path)
    os.makedirs("/sys", exist_ok=True)
    for filesystem, path in (("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", _CGROUPS)):
        syscalls.mount_new(filesystem, path)
    syscalls.mount("/", syscalls.MS_REC | _MS_SHARED)


def _redirect_to_the_proxy(iptables: str, env: dict[str, str]) -> None:
    """Make the resolver's addresses local, and send all connections to them to the proxy's one listener."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for request, value in ((_SIOCSIFADDR, docker.VM_ADDRESS), (_SIOCSIFNETMASK, docker.VM_NETMASK)):
            fcntl.ioctl(handle, request, struct.pack("16sH2x4s16x", b"lo:vm", socket.AF_INET, socket.inet_aton(value)))
    rule = ["-d", docker.NAME_ADDRESSES, "-p", "tcp", "-j", "DNAT", "--to-destination", f":{docker.REDIRECT_PORT}"]
    for chain in ("PREROUTING", "OUTPUT"):
        done = subprocess.run([iptables, "-t", "nat", "-A", chain, *rule], env=env, capture_output=True)
        if done.returncode:
            raise EngineError(f"iptables failed: {os.fsdecode(done.stderr).strip()}")


def _write_files(request: dict[str, Any], runc: str) -> None:
    files = {
        f"{docker.CONFIG_DIR}/daemon.json": json.dumps(request["config"], indent=2),
        _CONTAINERD_CONFIG: _CONTAINERD_SETTINGS,
        runc_wrapper.SETTINGS: json.dumps(request["containers"]),
        (wrapper := f"{_WRAPPER_DIR}/runc"): runc_wrapper.script(request["python"], runc),
    }
    fsutil.write_files("/", files)
    os.chmod(wrapper, 0o755)


class _Daemons:
    """Keeps containerd and dockerd running until the guest connects to the stop socket.

    dockerd could start containerd itself, but gives it only 15 seconds, which a busy or emulated VM exceeds.
    """

    def __init__(self, programs: dict[str, str], env: dict[str, str], wake: int) -> None:
        self._commands = {
            "containerd": [programs["containerd"], "--config", _CONTAINERD_CONFIG],
            "dockerd": [programs["dockerd"], "--containerd", _CONTAINERD_SOCKET],
        }
        self._env, self._wake = env, wake
        self._running: dict[str, int] = {}

    def serve(self, link: frames.BlockingChannel) -> None:
        """Start both, and report that the engine answers. When asked, end it and every container, and then hang up."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(docker.STOP_SOCKET)
            os.chmod(docker.STOP_SOCKET, 0o666)
            listener.listen()
            self._start("containerd", lambda: os.path.exists(_CONTAINERD_SOCKET))
            self._start("dockerd", _answers)
            link.send_message(event="done")
            restarts = _RESTARTS
            while listener.fileno() not in select.select([listener.fileno(), self._wake], [], [])[0]:
                self._reap(0)
                for name in self._commands:
                    if name not in self._running and (restarts := restarts - 1) >= 0:
                        self._spawn(name)
            deadline = time.monotonic() + _GRACE_SECONDS
            if "dockerd" in self._running:
                process_tree.send(self._running["dockerd"], signal.SIGTERM)
            while "dockerd" in self._running and (left := deadline - time.monotonic()) > 0:
                self._reap(left)
            process_tree.end_all()

    def _start(self, name: str, is_ready: Callable[[], bool]) -> None:
        self._spawn(name)
        while not is_ready():
            self._reap(_POLL_SECONDS)
            if name not in self._running:
                last_line = fsutil.read_text(docker.LOG).strip().rpartition("\n")[2]
                raise EngineError(f"{name} ended: {last_line[:_REPORTED_CHARACTERS]}")

    def _spawn(self, name: str) -> None:
        if pid := os.fork():
            self._running[name] = pid
            return
        try:
            log = os.open(docker.LOG, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o644)
            for number, fd in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
                os.dup2(fd, number)
            close_all_but()
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            _write("/proc/self/oom_score_adj", -500)
            os.execve(self._commands[name][0], self._commands[name], self._env)
        except OSError as error:
            os.write(2, f"{name}: {error.strerror}\n".encode())
        finally:
            os._exit(127)

    def _reap(self, seconds: float) -> None:
        """Wait that long for a child to end, and reap all that have."""
        if select.select([self._wake], [], [], seconds)[0]:
            os.read(self._wake, 4096)
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitpid(-1, os.WNOHANG)[0]:
                self._running = {name: pid for name, pid in self._running.items() if pid != ended}


def _answers() -> bool:
    """Tell whether dockerd answers. It listens early, and a request then waits until it is ready or has ended."""
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
        connection.connect(docker.SOCKET)
        connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
        return connection.recv(64).split()[1:2] == [b"200"]
    return False
