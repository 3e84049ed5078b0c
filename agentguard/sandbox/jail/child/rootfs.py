"""Builds a jail's root file system, which starts empty and gets only what the spec names."""

import contextlib
import itertools
import os
import stat

from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import overlayfs
from agentguard.sandbox.spec import LANDLOCK_CANARY, Mount, MountKind, SandboxSpec
from agentguard.sandbox.syscalls import MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY

DEVICES = ("null", "zero", "full", "random", "urandom", "tty")

_WRITABLE = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV
_READ_ONLY = _WRITABLE | MOUNT_ATTR_RDONLY
# Read-only prevents chmod on the node, which root could do, but not writes to the device.
_DEVICE = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
# These are world-readable, yet reveal the user's keys, other processes or the boot arguments.
_TELLING = frozenset({"keys", "key-users", "sched_debug", "timer_list", "latency_stats", "cmdline"})
_MEMORY_SIZE = "25%"
_IN_MEMORY = ("/dev", "/run")  # of a writable root, which is not to keep their mount points
_EMPTY_FILE = ".agentguard-empty"
_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def build(spec: SandboxSpec) -> dict[Mount, str]:
    """Build the spec's root in a new mount namespace and pivot into it. The host's root is gone afterwards.

    Return the overlays that could not be made, each with the reason: not every file system can hold their changes.
    """
    # Not earlier: a spare jail would miss a drive mounted while it waited.
    syscalls.unshare(syscalls.CLONE_NEWNS)
    syscalls.mount("/", syscalls.MS_REC | syscalls.MS_PRIVATE)
    # Sources are opened first, since the new root is assembled on top of a host directory.
    sources = [_open_source(entry, spec.storage) for entry in spec.entries]
    failed: dict[Mount, str] = {}
    for number, entry in enumerate(spec.entries):
        if entry.kind == MountKind.OVERLAY:
            whiteouts = itertools.takewhile(lambda one: one.kind == MountKind.WHITEOUT, spec.entries[number + 1 :])
            try:
                sources[number] = overlayfs.mount(entry, (one.source for one in whiteouts), spec.storage, _WRITABLE)
            except OSError as error:
                failed[entry] = str(error.strerror)
    root = _Root(spec.writable_root)
    root.add_dev()
    root.add_proc(masked=not spec.skip_landlock_and_seccomp)
    for entry, source in zip(spec.entries, sources, strict=True):
        try:
            root.add(entry, source)
        except OSError as error:
            if entry.kind != MountKind.OVERLAY:
                raise
            failed[entry] = str(error.strerror)  # its mount point would be in a read-only directory
    root.add(Mount(MountKind.FILE, LANDLOCK_CANARY, "Only Landlock keeps this from being read.\n"), None)
    root.enter()
    return failed


def _read_only_copy(path: str, dir_fd: int = syscalls.AT_FDCWD, attributes: int = _READ_ONLY) -> int:
    mount = syscalls.open_tree(path, dir_fd)
    syscalls.mount_setattr(mount, attributes, recursive=True)
    return mount


def new_proc() -> int:
    """Return a detached mount of this PID namespace's /proc."""
    return syscalls.fsmount("proc", _WRITABLE | MOUNT_ATTR_NOEXEC | _atime_attributes("/proc"))


def _atime_attributes(path: str) -> int:
    """Return how a mount updates access times. In a user namespace, a new /proc must do as the existing one does."""
    flags = os.statvfs(path).f_flag
    directories = syscalls.MOUNT_ATTR_NODIRATIME if flags & os.ST_NODIRATIME else 0
    if flags & os.ST_NOATIME:
        return directories | syscalls.MOUNT_ATTR_NOATIME
    return directories if flags & os.ST_RELATIME else directories | syscalls.MOUNT_ATTR_STRICTATIME


def _open_source(entry: Mount, storage: str) -> int | None:
    if entry.kind == MountKind.RO_BIND:
        with contextlib.suppress(FileNotFoundError):  # gone since the spec was made
            return _read_only_copy(entry.source)
    if entry.kind == MountKind.DEVICE:
        return _read_only_copy(entry.source, attributes=_DEVICE)
    if entry.kind == MountKind.TMPFS:
        return syscalls.fsmount("tmpfs", _WRITABLE, mode="1777", size=_MEMORY_SIZE)
    if entry.kind == MountKind.VOLUME:
        path = os.path.join(storage, entry.source)
        os.makedirs(path, 0o700, exist_ok=True)
        os.chmod(path, 0o1777 if entry.path == "/tmp" else 0o755)
        mount = syscalls.open_tree(path)
        syscalls.mount_setattr(mount, _WRITABLE, recursive=True)
        return mount
    return None


class _Root:
    def __init__(self, writable: str) -> None:
        """Start from nothing, or from the host's directory `writable`."""
        self._fd = syscalls.open_tree(writable) if writable else syscalls.fsmount("tmpfs", _WRITABLE, mode="755")
        if writable:
            syscalls.mount_setattr(self._fd, _WRITABLE, recursive=True)
        staging = os.open("/tmp", os.O_PATH | os.O_DIRECTORY)
        syscalls.move_mount(self._fd, staging, about="the new root")
        os.close(staging)
        os.close(os.open(_EMPTY_FILE, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o444, dir_fd=self._fd))
        # Writable only while mount points are being made in them.
        self._to_seal = [] if writable else [self._fd]
        self._last_parent: tuple[list[str], int] = [], os.dup(self._fd)
        for path in _IN_MEMORY if writable else ():
            self._attach(syscalls.fsmount("tmpfs", _WRITABLE, mode="755", size=_MEMORY_SIZE), path)

    def add(self, entry: Mount, source: int | None) -> None:
        if source is not None:
            self._attach(source, entry.path)
        elif entry.kind == MountKind.MASK:
            self._hide(entry.path)
        elif entry.kind in (MountKind.SYMLINK, MountKind.FILE):
            parent, name = self._parent(entry.path)
            if entry.kind == MountKind.SYMLINK:
                # A volume keeps the link from an earlier sandbox.
                with contextlib.suppress(FileExistsError):
                    os.symlink(entry.source, name, dir_fd=parent)
            else:
                flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
                mode = 0o755 if entry.source.startswith("#!") else 0o644
                with open(os.open(name, flags, mode, dir_fd=parent), "wb") as file:
                    file.write(os.fsencode(entry.source))

    def add_dev(self) -> None:
        for name in DEVICES:
            self._attach(_read_only_copy(f"/dev/{name}", attributes=_DEVICE), f"/dev/{name}")
        terminals = syscalls.fsmount("devpts", MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC, ptmxmode="0666", max="256")
        self._attach(terminals, "/dev/pts")
        for name, target in _DEVICE_LINKS.items():
            self.add(Mount(MountKind.SYMLINK, f"/dev/{name}", target), None)

    def add_proc(self, *, masked: bool) -> None:
        """Mount /proc. Process directories stay writable, as debuggers need, but the kernel's own entries do not.

        A jail that root started is root to the kernel's permission checks, capabilities or not, so what only root may
        read is masked, and all the rest is made read-only, down to its mode. Without `masked` neither is done: the
        kernel refuses a new /proc mount where parts of the existing one are mounted over.
        """
        proc = new_proc()
        self._attach(os.dup(proc), "/proc")
        listing = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc)
        for name in os.listdir(listing) if masked else ():
            status = os.lstat(name, dir_fd=proc)
            if name.isdigit() or stat.S_ISLNK(status.st_mode):
                continue
            ours = status.st_uid == os.getuid()
            if name in _TELLING or (ours and not status.st_mode & stat.S_IROTH):
                self._hide(f"/proc/{name}")
            elif ours or stat.S_ISDIR(status.st_mode) or status.st_mode & 0o222:
                self._attach(_read_only_copy(name, proc), f"/proc/{name}")
        os.close(listing)
        os.close(proc)

    def enter(self) -> None:
        os.close(self._last_parent[1])
        os.unlink(_EMPTY_FILE, dir_fd=self._fd)
        for mount in self._to_seal:
            syscalls.mount_setattr(mount, _READ_ONLY, recursive=False)
        os.fchdir(self._fd)
        # The old root lands on top of the new one, from where it can be taken away whole.
        syscalls.pivot_root(".", ".")
        syscalls.umount2(".", syscalls.MNT_DETACH)
        os.chdir("/")

    def _hide(self, path: str) -> None:
        try:
            mode = os.lstat(path.lstrip("/"), dir_fd=self._fd).st_mode
        except (FileNotFoundError, PermissionError):
            return  # gone since the spec was made, or not accessible to the user
        if stat.S_ISDIR(mode):
            self._to_seal.append(syscalls.fsmount("tmpfs", _WRITABLE, mode="755"))
            self._attach(os.dup(self._to_seal[-1]), path)
        else:
            self._attach(_read_only_copy(_EMPTY_FILE, self._fd), path)

    def _attach(self, mount: int, path: str) -> None:
        parent, name = self._parent(path)
        target = open_made(parent, name, directory=stat.S_ISDIR(os.fstat(mount).st_mode))
        syscalls.move_mount(mount, target, about=path)
        for fd in (mount, target):
            os.close(fd)

    def _parent(self, path: str) -> tuple[int, str]:
        """Return the directory that holds `path`, which stays open until the next call, and the name in it."""
        *folders, name = path.strip("/").split("/")
        if folders != self._last_parent[0]:
            fd = os.dup(self._fd)
            for folder in folders:
                inner = open_made(fd, folder, directory=True)
                os.close(fd)
                fd = inner
            os.close(self._last_parent[1])
            self._last_parent = folders, fd
        return self._last_parent[1], name


def open_made(parent: int, name: str, *, directory: bool) -> int:
    """Open a mount point, making it if need be.

    It may lie in a volume, where an earlier sandbox could have put a symbolic link to a host path in
    its place. So no link is followed, and whatever is in the way is moved aside.
    """
    try:
        mode = os.lstat(name, dir_fd=parent).st_mode
        if stat.S_ISLNK(mode) or stat.S_ISDIR(mode) != directory:
            os.rename(name, f"{name}.moved-{os.urandom(4).hex()}", src_dir_fd=parent, dst_dir_fd=parent)
            raise FileNotFoundError
    except FileNotFoundError:
        if directory:
            os.mkdir(name, 0o755, dir_fd=parent)
        else:
            os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644, dir_fd=parent))
    return os.open(name, _DIRECTORY if directory else os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
