"""Seals the suite off from the machine: a network of loopback alone, and an unprivileged user.

Everything is done in namespaces of the suite's own, so nothing on the machine changes. A run of only unit
tests makes no namespace.
"""

import contextlib
import ctypes
import fcntl
import ipaddress
import os
import pwd
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import namespaces

CHECKOUT = Path(__file__).resolve().parents[2]
STARTED_AS_ROOT = os.geteuid() == 0
STAYS_ROOT = False  # see stay_in_place
TESTER = 54321
ENGINE_USER = 54323  # runs container engines that must not see the tester's files
_MS_BIND, _MNT_DETACH = 0x1000, 2
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_CAP_NET_ADMIN, _CAP_SYS_ADMIN = 12, 21
_ADMIN = 1 << _CAP_NET_ADMIN | 1 << _CAP_SYS_ADMIN
_PROGRAMS = ("claude", "codex", "gemini", "opencode", "copilot", "aider", "playwright-core")

# A network namespace belongs to a thread. This one stays in the machine's, for installing packages.
_outside = ThreadPoolExecutor(1)


def with_network(function, *args, **kwargs):
    return _outside.submit(function, *args, **kwargs).result()


def enter_user_namespace():
    """Give a plain user the capabilities that `seal` needs, here and in the xdist workers that start later.

    A process with threads cannot make a user namespace, and a worker has one from its start. So the first
    process makes it, and passes the capabilities through exec as ambient ones.
    """
    if STARTED_AS_ROOT:
        return
    proc = os.open("/proc", os.O_PATH)
    namespaces.enter_user_namespace(proc)
    os.close(proc)
    _capset(effective=_ADMIN, inheritable=_ADMIN)
    for capability in (_CAP_NET_ADMIN, _CAP_SYS_ADMIN):
        _call("prctl", *map(ctypes.c_ulong, (_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0)))


def seal():
    """Move this thread, and all that it starts, into new mount and network namespaces."""
    if not STARTED_AS_ROOT:
        _capset()  # which also clears the ambient set, so no program that a test starts has any
    with _privileged():
        syscalls.unshare(syscalls.CLONE_NEWNS)
        syscalls.mount("/", syscalls.MS_REC | syscalls.MS_PRIVATE)
    if STARTED_AS_ROOT:
        _add_tester()
        programs = filter(None, map(shutil.which, (*_PROGRAMS, os.environ.get("NEW_GIT", "git"))))
        needed = [CHECKOUT, sys.prefix, sys.base_prefix, *(Path(p).parents[1] for p in programs)]
        _open_the_way(sorted({Path(path).resolve() for path in needed}))
    with_network(os.getpid)
    with _privileged():
        syscalls.unshare(syscalls.CLONE_NEWNET)
        with socket.socket() as handle:
            fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))


def stay_in_place():
    """Prepare for unit tests without a namespace: refuse this process every address but loopback.

    Root's tests stay root's if the tester cannot reach the checkout or Python, since only a mount would open the way.
    """
    global STAYS_ROOT  # noqa: PLW0603
    needed = [Path(path).resolve() for path in (CHECKOUT, sys.prefix, sys.base_prefix)]
    STAYS_ROOT = STARTED_AS_ROOT and any(not p.stat().st_mode & 0o001 for path in needed for p in (path, *path.parents))
    sys.addaudithook(_refuse_network)
    socket.getaddrinfo = _numeric_getaddrinfo


def _numeric_getaddrinfo(host, port, family=0, type=0, proto=0, flags=0, *, real=socket.getaddrinfo):
    """Parse an address, and never ask a resolver."""
    return real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)


def _refuse_network(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return
    pytest.fail(f"a unit test must not reach the network: {event} of {host!r}")


def _call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _capset(effective=0, inheritable=0):
    header = ctypes.create_string_buffer(struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, 0))
    _call("capset", header, struct.pack("6I", effective, _ADMIN, inheritable, 0, 0, 0))


@contextlib.contextmanager
def _privileged():
    """Allow mounting and making namespaces meanwhile."""
    euid = os.geteuid()
    os.seteuid(0) if STARTED_AS_ROOT else _capset(effective=_ADMIN)
    try:
        yield
    finally:
        os.seteuid(euid) if STARTED_AS_ROOT else _capset()


@contextlib.contextmanager
def bind_mount(source, target):
    """Show a directory at `target`, to this worker alone. The empty mount point stays, as others share it."""
    target.mkdir(exist_ok=True)
    with _privileged():
        _mount(source, target, flags=_MS_BIND)
    try:
        yield target
    finally:
        with _privileged():
            _call("umount2", os.fsencode(target), _MNT_DETACH)


def _mount(source, target, kind=None, flags=0, options=None):
    _call("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options)


def _add_tester():
    users = {"tester": TESTER, "engine": ENGINE_USER}
    forms = {"passwd": "{0}:x:{1}:{1}::/nonexistent:/bin/sh", "group": "{0}:x:{1}:"}
    forms |= {name: "{0}:{2}:65536" for name in ("subuid", "subgid") if Path("/etc", name).exists()}
    for name, form in forms.items():
        line = "\n".join(form.format(user, uid, (uid - 50000) << 16) for user, uid in users.items())
        with tempfile.NamedTemporaryFile("w") as copy:
            copy.write(Path("/etc", name).read_text() + line + "\n")
            copy.flush()
            os.chmod(copy.name, 0o644)
            _mount(copy.name, f"/etc/{name}", flags=_MS_BIND)


def _open_the_way(paths):
    """Python or the checkout may be under root's private HOME. Cover that, and put only them back."""
    opened = {path: os.open(path, os.O_PATH) for path in paths}
    closed = {next((p for p in reversed(path.parents) if not p.stat().st_mode & 0o001), None) for path in paths}
    for folder in closed - {None}:
        _mount("tmpfs", folder, b"tmpfs", options=b"mode=755")
        for path, fd in opened.items():
            if folder in path.parents:
                path.mkdir(parents=True, exist_ok=True)
                _mount(f"/proc/self/fd/{fd}", path, flags=_MS_BIND | syscalls.MS_REC)
    for fd in opened.values():
        os.close(fd)


@contextlib.contextmanager
def unprivileged():
    """Programs started meanwhile are wholly the tester's: exec drops the saved root id."""
    if not STARTED_AS_ROOT or STAYS_ROOT:
        yield
        return
    os.setgroups([])
    os.setresgid(TESTER, TESTER, 0)
    os.setresuid(TESTER, TESTER, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def user_name():
    return pwd.getpwuid(os.getuid()).pw_name


def remove_tree(path):
    subprocess.run(["chmod", "-R", "u+rwx", path])
    subprocess.run(["rm", "-rf", path], check=True)


def apart_as(uid, hidden):
    """Give a `preexec_fn` for a test that root started: its program runs as `uid`, and `hidden` is empty for it."""

    def become():
        os.setresuid(0, 0, 0)
        syscalls.unshare(syscalls.CLONE_NEWNS)
        _mount("tmpfs", hidden, b"tmpfs", options=b"mode=755")
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)

    return become


@contextlib.contextmanager
def as_root():
    """For a test that root started: be root meanwhile, to clean up after other users."""
    with _privileged():
        yield
