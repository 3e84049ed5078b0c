"""Writes the members of layers into a root, as the OCI image specification says, and refuses what would leave it."""

import os
import stat
import tarfile
from collections.abc import Iterable

from agentguard.guest import fsutil

MAX_PATH = 2048  # half of PATH_MAX, which leaves room for where the root is

_WHITEOUT, _OPAQUE, _OF_AUFS = ".wh.", ".wh..wh..opq", ".wh..wh."
_MAX_LINKS = 40
_MAX_TIME = 2**32 - 1
# What debootstrap and its like put into /dev, with the numbers of the kernel's devices.txt. A sandbox has its own.
_STANDARD_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
    "console": (5, 1),
    "ptmx": (5, 2),
    **{f"tty{number}": (4, number) for number in range(64)},
}


class UnsafeMemberError(Exception):
    """A member is refused. The text follows its name, as in `is a device`."""


def safe_mode(mode: int, *, directory: bool) -> int:
    """Return a mode that is never setuid, and that lets its owner read, replace and delete the file."""
    return mode & 0o777 | (0o700 if directory else 0o600)


def clean(name: str) -> str:
    """Return a member's name as an absolute path in the root, or "" for the root itself."""
    path = os.path.normpath(name.lstrip("/"))
    if path == ".." or path.startswith("../"):
        raise UnsafeMemberError("leads outside the root")
    if len(os.fsencode(path)) > MAX_PATH or "\0" in path:
        raise UnsafeMemberError(f"has a null byte in its name, or more than {MAX_PATH} bytes")
    return "" if path == "." else f"/{path}"


class RootTree:
    """A root directory that layers are applied to, one after another."""

    def __init__(self, root: str, *, climbing_links: bool = False) -> None:
        """With `climbing_links`, a symbolic link may have more `..` than it has parents."""
        self._root, self._climbing_links = root, climbing_links
        self._directories = {""}  # some paths that are known to be directories, with no link in them
        self._of_this_layer: set[str] = set()

    def begin_layer(self) -> None:
        self._of_this_layer.clear()

    def add(self, member: tarfile.TarInfo, content: Iterable[bytes]) -> None:
        """Apply one member, or raise UnsafeMemberError."""
        folder, _, name = (path := clean(member.name)).rpartition("/")
        if member.ischr() or member.isblk():
            numbers = _STANDARD_DEVICES.get(name) if folder == "/dev" and member.ischr() else None
            if numbers != (member.devmajor, member.devminor):
                raise UnsafeMemberError("is a device")
        elif not path or member.isfifo() or f"/{_WHITEOUT}" in folder:
            return
        elif name.startswith(_WHITEOUT):
            self._white_out(folder, name)
        else:
            self._write(f"{self._directory(folder, make=True)}/{name}", member, content)

    def _mode(self, path: str) -> int:
        try:
            return os.lstat(self._root + path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def _directory(self, folder: str, *, make: bool) -> str:
        """Return a directory's real path. Only relative links are followed, and only while they stay in the root."""
        if folder in self._directories:
            return folder
        real, pending, followed = "", folder.split("/")[::-1], 0
        while pending:
            if (part := pending.pop()) == "..":
                if not real:
                    raise UnsafeMemberError("is reached through a link that leads outside the root")
                real = real.rpartition("/")[0]
            elif part in ("", "."):
                continue
            elif (step := f"{real}/{part}") in self._directories:
                real = step
            elif stat.S_ISLNK(mode := self._mode(step)):
                target = os.readlink(self._root + step)
                if target.startswith("/") or (followed := followed + 1) > _MAX_LINKS:
                    raise UnsafeMemberError("is reached through a link that leads outside the root, or in a circle")
                pending += target.split("/")[::-1]
            else:
                real = clean(step)
                if make and not stat.S_ISDIR(mode):
                    self._remove(real, mode)
                    os.mkdir(self._root + real, 0o755)
                if make or stat.S_ISDIR(mode):
                    self._directories.add(real)
        return real

    def _remove(self, path: str, mode: int) -> None:
        if stat.S_ISDIR(mode):
            self._directories = {""}
        if mode:
            fsutil.remove(self._root + path)

    def _keep(self, path: str) -> None:
        while path and path not in self._of_this_layer:
            self._of_this_layer.add(path)
            path = path.rpartition("/")[0]

    def _write(self, path: str, member: tarfile.TarInfo, content: Iterable[bytes]) -> None:
        full, before = self._root + clean(path), self._mode(path)
        source = self._link_source(path, member)
        self._keep(path)
        if source == path:
            return
        if not (member.isdir() and stat.S_ISDIR(before)):
            self._remove(path, before)  # never written into: it may be a link of either kind
        mode, time = safe_mode(member.mode, directory=member.isdir()), _time(member)
        if source:
            os.link(self._root + source, full, follow_symlinks=False)
        elif member.issym():
            os.symlink(member.linkname, full)
        elif member.isdir():
            os.makedirs(full, exist_ok=True)
            os.chmod(full, mode)
        else:
            with open(full, "xb") as file:
                file.writelines(content)
                file.flush()
                os.fchmod(file.fileno(), mode)
                os.utime(file.fileno(), (time, time))

    def _link_source(self, path: str, member: tarfile.TarInfo) -> str | None:
        """Check a link of either kind. Return the real path that a hard link shares its file with."""
        if member.issym() and not self._climbing_links and not member.linkname.startswith("/"):
            try:
                clean(f"{path.rpartition('/')[0]}/{member.linkname}")
            except UnsafeMemberError:
                raise UnsafeMemberError("is a symbolic link that leads outside the root") from None
        if not member.islnk():
            return None
        folder, _, name = clean(member.linkname).rpartition("/")
        source = f"{self._directory(folder, make=False)}/{name}"
        if not (mode := self._mode(source)) or stat.S_ISDIR(mode):
            raise UnsafeMemberError("is a hard link to a file outside the root, or to none")
        return source

    def _white_out(self, folder: str, name: str) -> None:
        """Delete what the lower layers have under a name, or in an opaque directory. This layer's own files stay."""
        if name != _OPAQUE and name.startswith(_OF_AUFS):
            return
        if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
            raise UnsafeMemberError("is a whiteout that names no file")
        real = self._directory(folder, make=name == _OPAQUE)
        if name == _OPAQUE:
            self._keep(real)
        pending = [real if name == _OPAQUE else f"{real}/{hidden}"]
        while pending:
            mode = self._mode(path := pending.pop())
            if path and path not in self._of_this_layer:
                self._remove(path, mode)
            elif stat.S_ISDIR(mode):
                pending += (f"{path}/{child}" for child in os.listdir(self._root + path))


def _time(member: tarfile.TarInfo) -> int:
    """Return a file's time, which matters since Python's compiled files record it."""
    return int(member.mtime) if 0 <= member.mtime <= _MAX_TIME else 0
