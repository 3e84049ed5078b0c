"""Making a tree of the worktree as it is, in a scratch git directory's index."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable

from agentguard.guest.carry import INSTALLED
from agentguard.guest.git import Git, GitError

_STATUS = (
    *("status", "--porcelain=v2", "-z", "--untracked-files=all", "--no-renames", "--ignored=matching"),
    "--ignore-submodules=dirty",
)
_UNUSUAL = re.compile(r"\0(?!H 1[02])(.) ([0-9]{6})[^\t]*\t([^\0]*)")  # all but plain files and links
_FOLDER = re.compile(r"\t([^\0]*)/[^/\0]*+\0(?:[^\t]*+\t\1/[^/\0]*+\0)*")  # once for all its files in a row
_NO_CHECKSUM = ("-c", "index.skipHash=true")  # of the scratch index, from git 2.40 on
_GITLINK = "160000"
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1, "!": 1}
# In bytes, and a little under what the daemon takes.
_MAX_FILE, _MAX_TOTAL, _NEVER_TOO_LARGE = 1000 << 20, 2000 << 20, 16 << 20
_COPIES = 4  # as objects, as a pack, in the task's store and in the user's repository


def _terminated(paths: Iterable[str], end: bytes = b"\0") -> bytes:
    return b"".join(os.fsencode(path) + end for path in paths)


class Uncommitted:
    def __init__(self, git: Git, worktree: str, git_dir: str, submodules: Collection[str]) -> None:
        self.left: list[str] = []  # what no tree can hold
        self.too_large: set[str] = set()
        self._git = git
        self._worktree = worktree
        self._index = os.path.join(git_dir, "index")
        self._submodules = submodules  # those that were checked out at the start

    def tree(self, head: str | None) -> str | None:
        """None if the worktree and the index are both just as `head` has them."""
        gone, present, edited = [], [], {}
        for record in self._status(head).split("\0")[:-1]:
            *fields, path = record.split(" ", _FIELDS_BEFORE_PATH[record[0]])
            if fields[0] == "!":
                self._look_into_ignored(path)
            elif path.endswith("/"):
                self.left.append(f"nested repository {path[:-1]}")
            elif fields[0] == "?":
                present.append(path)
            elif fields[6 if fields[0] == "u" else 5] == "000000":  # its mode in the worktree
                gone.append(path)
            elif fields[1] == ".M" and fields[4] == fields[5] and fields[5].startswith("100") and "\n" not in path:
                edited[path] = fields[7]
            else:
                present.append(path)
        self.too_large = too_large = self._too_large([*present, *edited])
        present = [path for path in present if path not in too_large]
        present += self._really_edited({path: oid for path, oid in edited.items() if path not in too_large})
        if not (gone or present):
            return None
        # Removals first, and by force: a directory may have become a link, which git will not look behind.
        for paths, options in ((gone, ("--force-remove",)), (present, ("--add", "--remove", "--replace"))):
            if paths:
                self._git.run(*_NO_CHECKSUM, "update-index", *options, "-z", "--stdin", stdin=_terminated(paths))
        return self._git.run(*_NO_CHECKSUM, "write-tree")

    def _status(self, head: str | None) -> str:
        """It is begun at once, and again in the rare case that the index needs mending."""
        with contextlib.closing(self._git.begin(*_STATUS, fatal_warning=b"Permission denied")) as early:
            entries, is_new = self._entries(head)
            if not self._look_where_status_does_not(entries) and not is_new:
                return os.fsdecode(b"".join(early))
        return self._git.run(*_STATUS, fatal_warning=b"Permission denied")

    def _too_large(self, paths: list[str]) -> set[str]:
        """A runaway's huge file stays in the worktree, so that it does not keep the other work there too."""
        sizes = {}
        for path in paths:
            with contextlib.suppress(OSError):
                sizes[path] = os.lstat(os.path.join(self._worktree, path)).st_size
        disk = os.statvfs(self._worktree)
        room, total = min(_MAX_TOTAL, disk.f_bavail * disk.f_frsize // _COPIES), sum(sizes.values())
        found = set()
        for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if sizes[path] < _NEVER_TOO_LARGE or (sizes[path] < _MAX_FILE and total <= room):
                break
            self.left.append(f"the file {path}, whose {sizes[path] >> 20} MiB are too much to export")
            found.add(path)
            total -= sizes[path]
        return found

    def _look_into_ignored(self, path: str) -> None:
        """Ignored files are not work, but commits are, wherever their repository lies."""
        if not path.endswith("/") or set(path.split("/")).intersection(INSTALLED):
            return
        for folder, folders, files in os.walk(os.path.join(self._worktree, path[:-1])):
            if ".git" in folders or ".git" in files:
                folders.clear()
                if self._has_unpushed_commits(os.path.join(folder, ".git")):
                    self.left.append(f"nested repository {os.path.relpath(folder, self._worktree)}")
            folders[:] = [name for name in folders if name not in INSTALLED]

    def _has_unpushed_commits(self, git_dir: str) -> bool:
        try:
            return bool(self._git.run(f"--git-dir={git_dir}", "rev-list", "-n1", "--all", "--not", "--remotes"))
        except GitError:
            return False  # not a repository: some caches hold an empty .git

    def _really_edited(self, blobs: dict[str, str]) -> list[str]:
        """git calls an untouched file modified if it was committed before a rule on line ends came in."""
        if not blobs:
            return []
        names = _terminated((f"./{path}" for path in blobs), b"\n")
        try:
            found = self._git.run("hash-object", "--no-filters", "--stdin-paths", stdin=names).split()
        except GitError:
            return list(blobs)
        return [path for (path, oid), now in zip(blobs.items(), found, strict=True) if oid != now]

    def _entries(self, head: str | None) -> tuple[str, bool]:
        """Of the command's own index, or, if that cannot be read, of a new one; and whether it is new."""
        listing = ("ls-files", "-v", "--stage", "-z")
        if os.path.exists(self._index):
            try:
                return self._git.run(*listing), False
            except GitError:
                os.unlink(self._index)
        self._git.run("read-tree", head or "--empty")
        return self._git.run(*listing), True

    def _look_where_status_does_not(self, entries: str) -> bool:
        """Returns whether it has changed the index."""
        unwatched, folders = [], set(_FOLDER.findall(entries))
        for tag, mode, path in _UNUSUAL.findall(f"\0{entries}"):
            full = os.path.join(self._worktree, path)
            if mode == _GITLINK:
                if path not in self._submodules and os.path.isdir(full) and os.listdir(full):
                    self.left.append(f"nested repository {path}")
            elif tag in "hsS" and os.path.lexists(full):
                unwatched.append(path)
        folders |= {folder[: slash.start()] for folder in folders for slash in re.finditer("/", folder)}
        self.left += (
            f"nested repository {path}" for path in sorted(folders) if os.path.lexists(f"{self._worktree}/{path}/.git")
        )
        for option in ("--no-assume-unchanged", "--no-skip-worktree") if unwatched else ():
            self._git.run("update-index", option, "-z", "--stdin", stdin=_terminated(unwatched))
        return bool(unwatched)
