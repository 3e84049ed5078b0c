"""Confines a runner to what it needs, before it reads anything that comes from its sandbox or the network."""

import contextlib
import ctypes
import errno
import os
import sysconfig
import threading
import tomllib
from collections.abc import Iterable

from landlock import FSAccess, Ruleset

from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import seccomp

_READ = FSAccess.READ_FILE | FSAccess.READ_DIR
_WRITE = _READ | FSAccess.WRITE_FILE | FSAccess.MAKE_REG | FSAccess.REMOVE_FILE
_TRUNCATE_ABI = 3

# What getaddrinfo reads, for look-ups while there is no daemon, and what `dial.is_own_address` does.
_SYSTEM_FILES = (
    "/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf", "/etc/ld.so.cache",
    "/proc/sys/net",
)  # fmt: skip
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", sysconfig.get_path("stdlib"))


def seccomp_filter() -> bytes:
    """Compile seccomp.toml."""
    library = seccomp.load_library()
    with open(os.path.join(os.path.dirname(__file__), "seccomp.toml"), "rb") as file:
        rules = tomllib.load(file)
    program = library.SyscallFilter(library.ERRNO(errno.ENOSYS))
    program.set_attr(library.Attr.ACT_BADARCH, library.KILL_PROCESS)
    for name in (name for group in rules["allow"] for name in group["calls"].split()):
        if (number := library.resolve_syscall(library.system_arch(), name)) >= 0:
            program.add_rule(library.ALLOW, number)
    for group in rules["allow_if"]:
        for conditions in group["arguments"]:
            checks = (library.Arg(index, library.MASKED_EQ, mask, value) for index, mask, value in conditions)
            program.add_rule(library.ALLOW, group["call"], *checks)
    return seccomp.export_bpf(program)


def restrict_process(program: bytes) -> None:
    """Become non-dumpable, drop root's capabilities, and load the seccomp filter `program`.

    This comes before the event loop is made, since libuv would set up an io_uring, which acts unseen by the filter.
    """
    syscalls.capset_none()
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    syscalls.set_seccomp_filter(program)


def restrict_files(*, writable: Iterable[str], readable: Iterable[str], listable: Iterable[str]) -> None:
    """Allow only these directories and the system's libraries, with Landlock if the kernel has it."""
    if threading.active_count() > 1:
        raise RuntimeError("Landlock would not confine the threads that run already")
    if not (abi := syscalls.landlock_abi()):
        return
    ctypes.set_errno(0)  # the library takes any errno that is set for the failure of its own call
    ruleset = Ruleset(FSAccess.all())
    ruleset.allow(*writable, rules=_WRITE | FSAccess.TRUNCATE if abi >= _TRUNCATE_ABI else _WRITE)
    ruleset.allow(*readable, rules=_READ)
    ruleset.allow(*listable, rules=FSAccess.READ_DIR)
    for path in (*_SYSTEM_FILES, *_LIBRARIES):
        with contextlib.suppress(OSError):
            ctypes.set_errno(0)
            ruleset.allow(path, rules=FSAccess.READ_FILE)
    ctypes.set_errno(0)
    ruleset.apply()
