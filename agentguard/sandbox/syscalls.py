"""Wrappers for the system calls that Python, or some builds of it, lack, each under its kernel name."""

import ctypes
import errno
import itertools
import os
import struct

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MOUNT_ATTR_RDONLY = 0x1
MOUNT_ATTR_NOSUID = 0x2
MOUNT_ATTR_NODEV = 0x4
MOUNT_ATTR_NOEXEC = 0x8
MOUNT_ATTR_NOATIME = 0x10
MOUNT_ATTR_STRICTATIME = 0x20
MOUNT_ATTR_NODIRATIME = 0x80
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_DETACH = 0x2

CAP_DAC_OVERRIDE = 1
CAP_FOWNER = 3

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

# Calls added since Linux 5.1 have the same number on every architecture that we support.
_NUMBERS = {
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "pidfd_open": 434,
    "openat2": 437,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "seccomp": 317 if os.uname().machine == "x86_64" else 277,  # older, and without a wrapper in the C library
    "sched_setattr": 314 if os.uname().machine == "x86_64" else 274,
}


def _call(name: str, *args: object, about: str = "") -> int:
    """Make a system call. On failure raise an OSError whose `filename` names the call and its subject."""
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    if name in _NUMBERS:
        result: int = _libc.syscall(ctypes.c_long(_NUMBERS[name]), *words)
    else:
        result = getattr(_libc, name)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), f"{name} {about}".strip())
    return result


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(fd: int, kind: int) -> None:
    _call("setns", fd, kind)


def pidfd_open(pid: int) -> int:
    return _call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call("pidfd_send_signal", pidfd, number, None, 0)


def prctl(option: int, first: int, second: object = 0) -> None:
    _call("prctl", option, first, second, 0, 0)


def mount(target: str, flags: int) -> None:
    _call("mount", None, os.fsencode(target), None, flags, None, about=target)


def mount_new(filesystem: str, target: str, source: str = "none", flags: int = 0, options: str = "") -> None:
    _call("mount", source.encode(), os.fsencode(target), filesystem.encode(), flags, options.encode(), about=target)


def umount2(target: str, flags: int) -> None:
    _call("umount2", os.fsencode(target), flags, about=target)


def pivot_root(new_root: str, put_old: str) -> None:
    _call("pivot_root", os.fsencode(new_root), os.fsencode(put_old))


def open_tree(path: str, dir_fd: int = AT_FDCWD) -> int:
    """Return a detached copy of the mounts at and below `path`."""
    clone = 1
    return _call("open_tree", dir_fd, os.fsencode(path), clone | os.O_CLOEXEC | _AT_RECURSIVE, about=path)


def mount_setattr(fd: int, attributes: int, *, recursive: bool) -> None:
    change = (ctypes.c_uint64 * 4)(attributes, 0, 0, 0)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    _call("mount_setattr", fd, b"", flags, change, ctypes.sizeof(change))


def move_mount(mount_fd: int, target_fd: int, *, about: str) -> None:
    both_by_descriptor = 0x04 | 0x40
    _call("move_mount", mount_fd, b"", target_fd, b"", both_by_descriptor, about=about)


def fsmount(filesystem: str, attributes: int, *flags: str, **options: str) -> int:
    """Return a detached mount of a new file system, by fsopen, fsconfig and fsmount."""
    close_on_exec, set_flag, set_string, create = 1, 0, 1, 6
    context = _call("fsopen", filesystem.encode(), close_on_exec, about=filesystem)
    try:
        for key in flags:
            _call("fsconfig", context, set_flag, key.encode(), None, 0, about=filesystem)
        for key, value in options.items():
            _call("fsconfig", context, set_string, key.encode(), value.encode(), 0, about=filesystem)
        _call("fsconfig", context, create, None, None, 0, about=filesystem)
        return _call("fsmount", context, close_on_exec, attributes, about=filesystem)
    finally:
        os.close(context)


def file_system_type(fd: int) -> int:
    """Return the `f_type` of fstatfs."""
    fields = (ctypes.c_ulong * 32)()
    _call("fstatfs", fd, fields)
    return int(fields[0])


def syncfs(fd: int) -> None:
    _call("syncfs", fd)


def capset(mask: int, *, inheritable: int = 0) -> None:
    """Set the effective and the permitted capabilities, of the first 32."""
    version_3 = 0x20080522
    _call("capset", (ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)(mask, mask, inheritable))


def capset_none() -> None:
    capset(0)


def drop_capabilities(*kept: int) -> None:
    drop_bounding_set(*kept)
    capset(sum(1 << capability for capability in kept))


def drop_bounding_set(*kept: int) -> None:
    for capability in itertools.filterfalse(kept.__contains__, itertools.count()):
        try:
            prctl(PR_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno != errno.EINVAL:  # one past the kernel's last
                raise
            break


def set_file_ids(uid: int, gid: int) -> None:
    _libc.setfsgid(ctypes.c_uint(gid))
    _libc.setfsuid(ctypes.c_uint(uid))


def init_module(module: bytes, *, about: str) -> None:
    _call("init_module", module, len(module), b"", about=about)


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def set_seccomp_filter(program: bytes) -> None:
    mode_filter = 2
    prctl(PR_SET_SECCOMP, mode_filter, ctypes.byref(_FilterProgram(len(program) // 8, program)))


def seccomp_listener(program: bytes) -> int:
    """Load a filter, and return the descriptor on which its notifications arrive."""
    set_filter, new_listener, only_fatal_signals_interrupt = 1, 1 << 3, 1 << 5
    filters = ctypes.byref(_FilterProgram(len(program) // 8, program))
    try:
        return _call("seccomp", set_filter, new_listener | only_fatal_signals_interrupt, filters)
    except OSError:  # before Linux 5.19
        return _call("seccomp", set_filter, new_listener, filters)


def set_time_slice(nanoseconds: int) -> None:
    """Ask for a time slice for this thread. Linux ignores it before 6.12."""
    keep_policy, nice = 0x08, os.getpriority(os.PRIO_PROCESS, 0)
    _call("sched_setattr", 0, struct.pack("=IIQiIQQQ", 48, 0, keep_policy, nice, 0, nanoseconds, 0, 0), 0)


def openat2_in_root(root: int, path: str | bytes, flags: int) -> int:
    """Open `path` as a process with that root would, but follow none of /proc's magic links."""
    no_magic_links, in_root = 0x02, 0x10
    how = (ctypes.c_uint64 * 3)(flags | os.O_CLOEXEC, 0, no_magic_links | in_root)
    return _call("openat2", root, os.fsencode(path), how, ctypes.sizeof(how))


class ProcessMemoryReader:
    """Calls process_vm_readv for blocks of one size. It reuses its buffers, and so serves one thread."""

    def __init__(self, size: int) -> None:
        self._buffer = ctypes.create_string_buffer(size)
        self._local = (ctypes.c_uint64 * 2)(ctypes.addressof(self._buffer), size)
        self._remote = (ctypes.c_uint64 * 2)(0, size)
        self._one, self._no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)

    def read(self, pid: int, address: int) -> bytes:
        """Read a block that lies within one page."""
        self._remote[0] = address
        if _libc.process_vm_readv(pid, self._local, self._one, self._remote, self._one, self._no_flags) < 0:
            raise OSError(ctypes.get_errno(), "process_vm_readv")
        return self._buffer.raw


def landlock_abi() -> int:
    """Return the Landlock ABI version, or 0 on a kernel without Landlock."""
    try:
        return _call("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0
