"""Copies the user's ignored directories into the worktree, from scratch or by updating a spare's copies.

A spare caches each copy in its git directory, with a listing of its source.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import subprocess
from collections.abc import Mapping
from typing import Any

from agentguard.guest.fsutil import remove

INSTALLED = ("node_modules", ".venv")  # what package managers fill, and can fill again

_COPY = ("cp", "-RP", "--preserve=mode,timestamps", "--reflink=auto")
_MAX_CHANGES = 300  # each takes a process
_COMPARED_BYTES = 64 * 1024


def is_output(path: str, source: str) -> bool:
    """Tell whether a carried path may be what a build has made, and not what a package manager has installed."""
    is_environment = any(os.path.exists(f"{source}/{name}") for name in ("pyvenv.cfg", "conda-meta"))
    return {*INSTALLED, "vendor", ".yarn"}.isdisjoint(path.split("/")) and not is_environment


def _kinds(entries: set[bytes]) -> dict[str, str]:
    return {path: kind for kind, _, _, path in (os.fsdecode(entry).split(" ", 3) for entry in entries)}


def _is_same_file(one: str, other: str) -> bool:
    """Tell whether two regular files have the same mode, modification time and content."""
    first, second = ((status.st_mode, status.st_size, status.st_mtime_ns) for status in map(os.lstat, (one, other)))
    if first != second:
        return False
    with open(one, "rb", buffering=0) as left, open(other, "rb", buffering=0) as right:
        while (data := left.read(_COMPARED_BYTES)) == right.read(_COMPARED_BYTES):
            if not data:
                return True
    return False


class IgnoredFileCopier:
    """Copies or links the paths that `filesystem.carry` names into a worktree."""

    def __init__(self, workspace: Mapping[str, Any], wanted: Mapping[str, list[str]]) -> None:
        """Take `wanted`, which maps each path to `link` and its target, or to `copy` and its source."""
        self._workspace, self._wanted = workspace, wanted
        self._cache_dir = os.path.join(workspace["git_dir"], "carried")

    def carry(self) -> None:
        """Copy or link each wanted path into the worktree, using a spare's cached copy where possible."""
        for path, (how, source) in self._wanted.items():
            if os.path.lexists(destination := os.path.join(self._workspace["worktree"], path)):
                continue  # the base tracks it
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            if how == "link":
                os.symlink(source, destination)
            elif not self._take(self._cached_path(path), source, destination):
                try:
                    self._run(*_COPY, "--", source, destination)
                except OSError as error:
                    raise OSError(f"{destination} cannot be carried ({error}); see filesystem.carry") from None
        self._discard(self._cache_dir)

    def keep_output_fresh(self, listed_at: float, files: Mapping[str, list[int]]) -> bool:
        """Give the checked-out files that are the same as the user's the times of those. Tell whether any has changed.

        The others are newer than all carried output, so what depends on them is built again. Nothing is done if the
        user has built since the list was made, perhaps from other sources.
        """
        if not files or self.has_output_since(listed_at):
            return False
        for path, (size, mtime) in files.items():
            with contextlib.suppress(OSError):
                status = os.lstat(full := os.path.join(self._workspace["worktree"], path))
                if stat.S_ISREG(status.st_mode) and status.st_size == size:  # a filter may have given another content
                    os.utime(full, ns=(status.st_atime_ns, mtime))
        return True

    def has_output_since(self, moment: float) -> bool:
        """Tell whether any carried build output is newer than `moment`.

        `make` would take such output for up to date with files that were checked out at that time.
        """
        built = [source for path, (how, source) in self._wanted.items() if how == "copy" and is_output(path, source)]
        try:
            return bool(built and self._run("find", *built, "-newermt", f"@{moment}", "-print", "-quit"))
        except OSError:
            return True

    def listings(self) -> dict[str, bytes]:
        """Return a listing of each source directory. File times are coarse, so wait a second before `shelve`."""
        found = {}
        for path, (how, source) in self._wanted.items():
            with contextlib.suppress(OSError):
                if how == "copy" and os.path.isdir(source):
                    found[path] = self._listing(source)
        return found

    def cache(self, listings: Mapping[str, bytes], keep_free: int) -> None:
        """Cache a copy of each listed directory, if `keep_free` bytes remain and the source is unchanged."""
        for path, listing in listings.items():
            copy, source = self._cached_path(path), self._wanted[path][1]
            os.makedirs(self._cache_dir, exist_ok=True)
            with contextlib.suppress(OSError):
                disk = os.statvfs(self._cache_dir)
                if int(self._run("du", "-skl", source).split()[0]) * 1024 + keep_free > disk.f_bavail * disk.f_frsize:
                    continue
                self._run(*_COPY, "--", source, copy)
                if self._listing(source) == listing:
                    with open(f"{copy}.list", "wb") as file:
                        file.write(listing)
            if not os.path.exists(f"{copy}.list"):
                self._discard(copy)

    def _listing(self, source: str) -> bytes:
        """List each entry's type, inode and ctime. Any write, rename or chmod changes the inode or the ctime."""
        return self._run("find", source, "-printf", r"%y %i %C@ %P\0")

    def _cached_path(self, path: str) -> str:
        return os.path.join(self._cache_dir, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _take(self, copy: str, source: str, destination: str) -> bool:
        try:
            with open(f"{copy}.list", "rb") as file:
                before = file.read()
            if (now := self._listing(source)) != before and not self._catch_up(copy, source, before, now):
                return False
            os.rename(copy, destination)
        except OSError:
            return False
        return True

    def _catch_up(self, copy: str, source: str, before: bytes, now: bytes) -> bool:
        """Apply the source's changes to a cached copy. Return False if copying afresh is better."""
        old, new = set(before.split(b"\0")), set(now.split(b"\0"))
        was, has = _kinds(old - new), _kinds(new - old)
        # A directory that is still a directory is kept, since its entries are compared one by one.
        kept = {path for path, kind in has.items() if kind == "d" == was.get(path)}
        # uv and pnpm install hard links into a cache, so an install in any project changes many ctimes here.
        files = (path for path, kind in has.items() if kind == "f" == was.get(path))
        same = {path for path in files if _is_same_file(f"{source}/{path}", f"{copy}/{path}")}
        changed = (was.keys() | has.keys()) - kept - same
        tops = [path for path in changed if os.path.dirname(path) not in changed]
        if "" in changed or len(tops) > _MAX_CHANGES:
            return False
        for path in tops:
            self._discard(os.path.join(copy, path))
            if path in has:
                self._run(*_COPY, "--", os.path.join(source, path), os.path.join(copy, path))
        for folder in {*kept, *map(os.path.dirname, tops)}:
            shutil.copystat(os.path.join(source, folder), os.path.join(copy, folder))
        return True

    def _discard(self, path: str) -> None:
        try:
            remove(path)
        except PermissionError:
            if os.path.islink(path):  # which chmod would follow
                raise
            self._run("chmod", "-R", "u+rwX", "--", path)
            remove(path)

    def _run(self, *command: str) -> bytes:
        done = subprocess.run(command, env=self._workspace["env"], stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").partition("\n")[0])
        return done.stdout
