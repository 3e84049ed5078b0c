"""Builds a git tree of the worktree's current state, using a scratch git directory's index."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from agentguard.guest import nested_repositories
from agentguard.guest.filters import Filters
from agentguard.guest.fsutil import read_text, write_files
from agentguard.guest.git import GitError, GuestGit

_STATUS = (
    *("status", "--porcelain=v2", "-z", "--untracked-files=all", "--no-renames", "--ignored=matching"),
    "--ignore-submodules=dirty",
)
_UNTRACKED = ("ls-files", "-z", "--others", "--directory", "--exclude-standard")
_UNUSUAL = re.compile(r"\0(?!H 1[02])(.) ([0-9]{6})[^\t]*\t([^\0]*)")  # all but plain files and links
_FOLDER = re.compile(r"\t([^\0]*)/[^/\0]*+\0(?:[^\t]*+\t\1/[^/\0]*+\0)*")  # once for all its files in a row
_NO_CHECKSUM = ("-c", "index.skipHash=true")  # of the scratch index, from git 2.40 on
_GITLINK = "160000"
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1, "!": 1}
# In bytes, and a little under what the daemon takes.
_MAX_FILE, _MAX_TOTAL, _NEVER_TOO_LARGE = 1000 << 20, 2000 << 20, 16 << 20
_MAX_COMPARED = 50  # staged files whose lines are looked for in the worktree; the rest count as differing
_COPIES = 4  # as objects, as a pack, in the task's quarantine and in the user's repository


def _terminated(paths: Iterable[str], end: bytes = b"\0") -> bytes:
    return b"".join(os.fsencode(path) + end for path in paths)


class Changes(NamedTuple):
    """How the worktree differs from the index and from HEAD."""

    gone: list[str]
    present: list[str]
    untracked: set[str]
    unmerged: bool
    restaged: list[str]  # staged, and then changed or deleted in the worktree


class Uncommitted:
    """Finds a worktree's uncommitted changes, and writes them as a tree."""

    def __init__(self, git: GuestGit, workspace: Mapping[str, Any], git_dir: str, submodules: Collection[str]) -> None:
        self.left: list[str] = []  # descriptions of what cannot go into a tree
        self.unsaved: dict[str, str] = {}  # the files among those, each with the reason
        self._git, self._workspace, self._git_dir = git, workspace, git_dir
        self._worktree = workspace["worktree"]
        self._index = os.path.join(git_dir, "index")
        self._submodules = submodules  # those that were checked out at the start
        self._rehash = workspace["rehash"]  # read every file, where timestamps may not show that one was written
        self._cleaned: dict[str, str] = {}  # the index's new line for each file that has passed through a filter

    def changes(self, head: str | None) -> Changes:
        """Compare the worktree with the index and `head`. Record nested repositories and oversized files in `left`."""
        gone, present, edited, restaged, staged = [], [], {}, [], {}
        ignored, repositories, untracked, unmerged = [], [], set(), False
        status, others = self._status(head)
        for record in status.split("\0")[:-1]:
            *fields, path = record.split(" ", _FIELDS_BEFORE_PATH[record[0]])
            unmerged |= fields[0] == "u"
            if fields[0] == "1" and fields[1][0] in "AMT" and fields[1][1] != "." and fields[4] != _GITLINK:
                restaged.append(path)
                staged[path] = fields[7]
            if fields[0] == "!":
                ignored += [path[:-1]] if path.endswith("/") else []
            elif path.endswith("/"):
                repositories.append(path[:-1])
            elif fields[0] == "?":
                present.append(path)
                untracked.add(path)
            elif fields[6 if fields[0] == "u" else 5] == "000000":  # its mode in the worktree
                gone.append(path)
            elif fields[1] == ".M" and fields[4] == fields[5] and fields[5].startswith("100") and "\n" not in path:
                edited[path] = fields[7]
            else:
                present.append(path)
        directories = [path[:-1] for path in others.split("\0") if path.endswith("/")]
        repositories += [
            *nested_repositories.in_untracked(self._worktree, directories, {*ignored, *repositories}),
            *nested_repositories.in_ignored(self._git, self._worktree, ignored),
        ]
        self.left += (f"nested repository {path}" for path in repositories)
        too_large = self._too_large([*present, *edited])
        self.unsaved = dict.fromkeys(too_large, "which is too large for a checkpoint")
        present = [path for path in present if path not in too_large]
        present += self._really_edited({path: oid for path, oid in edited.items() if path not in too_large})
        present = self._clean(present)
        # Without its filter, git takes a file for changed that is just as it was staged.
        restaged = [path for path in restaged if f" {staged[path]}\t" not in self._cleaned.get(path, "")]
        return Changes(gone, present, untracked, unmerged, restaged)

    def _clean(self, paths: list[str]) -> list[str]:
        """Pass files through their clean filters, and return the paths without those on which one fails."""
        filters = Filters(self._git, self._workspace)
        for path, name in filters.of(paths).items():
            try:
                self._cleaned[path] = filters.clean(path, name)
            except GitError as error:
                self.unsaved[path] = f"on which the git filter {name} fails"
                self.left.append(f"the file {path}, {self.unsaved[path]}: {error}")
        return [path for path in paths if path not in self.unsaved]

    def only_staged(self, changes: Changes) -> list[str]:
        """List the files of which the index has new lines that the worktree lacks. Call it before `tree`."""

        def lines(sign: str, *compared: str) -> set[str]:
            patch = self._git.run("diff", "--text", "--unified=0", *compared).partition("\n@@")[2]
            return {line[1:] for line in patch.split("\n") if line.startswith(sign)}

        found = changes.restaged[_MAX_COMPARED:]
        for path in changes.restaged[:_MAX_COMPARED]:
            only = ("--", f":(literal){path}")
            if (lines("+", "--cached", *only) & lines("-", *only)) - lines("+", *only):
                found.append(path)
        return found

    def abort(self, changes: Changes, start: str, *, keep_edits: bool) -> Changes:
        """Reset the scratch index to `start`, and return the changes that aborting an operation would leave."""
        touched = set(self._git.run("diff-index", "--cached", "--name-only", "-z", start).split("\0"))
        self._git.run("read-tree", "--reset", start)

        def surviving(paths: list[str]) -> list[str]:
            return [path for path in paths if path not in touched and (keep_edits or path in changes.untracked)]

        return changes._replace(gone=surviving(changes.gone), present=surviving(changes.present))

    def tree(self, changes: Changes) -> str | None:
        """Put the changes into the scratch index, and write its tree. Return None if there are none."""
        if not (changes.gone or changes.present):
            return None
        update = (*_NO_CHECKSUM, "update-index", "--verbose", "-z")
        # Removals first, and by force: a directory may have become a link, which git will not look behind.
        if changes.gone:
            self._git.run(*update, "--force-remove", "--stdin", stdin=_terminated(changes.gone))
        if cleaned := [self._cleaned[path] for path in changes.present if path in self._cleaned]:
            self._git.run(*update, "--add", "--replace", "--index-info", stdin=_terminated(cleaned))
        if plain := [path for path in changes.present if path not in self._cleaned]:
            options = ("--add", "--remove", "--replace", "--stdin")
            said = self._git.run(*update, *options, stdin=_terminated(plain))
            # git passes over a name that some file system would take for `.git`, and still succeeds.
            refused = changes.untracked.intersection(plain).difference(line[5:-1] for line in said.split("\n"))
            self.left += (
                f"the file {path}, whose name git refuses" for path in sorted(refused) if f"add '{path}'" not in said
            )
        return self._git.run(*_NO_CHECKSUM, "write-tree")

    def _status(self, head: str | None, *, mended: bool = False) -> tuple[str, str]:
        """Run `git status` and list the untracked directories. Both begin at once, and again if the index changes."""
        with (
            contextlib.closing(self._git.begin(*_STATUS, fatal_warning=b"Permission denied")) as status,
            contextlib.closing(self._git.begin(*_UNTRACKED)) as others,
        ):
            if mended or not self._mend_index(head):
                return os.fsdecode(b"".join(status)), os.fsdecode(b"".join(others))
        return self._status(head, mended=True)

    def _mend_index(self, head: str | None) -> bool:
        """Repair the index so that `git status` overlooks nothing. Return whether it had to change."""
        entries, is_new = self._entries(head)
        if self._rehash and not is_new:
            # An entry that is written anew has no stat data.
            rows = (row[2:] for row in entries.split("\0") if row.startswith("H "))
            self._git.run("update-index", "-z", "--index-info", stdin=_terminated(rows))
        return self._look_where_status_does_not(entries) or is_new or self._rehash

    def _too_large(self, paths: list[str]) -> set[str]:
        """Return the files that are too large to export. Leaving them out lets the rest of the work be exported."""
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

    def _really_edited(self, blobs: dict[str, str]) -> list[str]:
        """Return the paths whose raw content differs from their blob.

        git reports an untouched file as modified if it was committed before a line-ending rule was added.
        """
        if not blobs:
            return []
        names = _terminated((f"./{path}" for path in blobs), b"\n")
        try:
            found = self._git.run("hash-object", "--no-filters", "--stdin-paths", stdin=names).split()
        except GitError:
            return list(blobs)
        return [path for (path, oid), now in zip(blobs.items(), found, strict=True) if oid != now]

    def _entries(self, head: str | None) -> tuple[str, bool]:
        """List the command's index, or a new one if that cannot be read. Also return whether it is new."""
        listing = ("ls-files", "-v", "--stage", "-z")
        if os.path.exists(self._index):
            try:
                return self._git.run(*listing), False
            except GitError:
                os.unlink(self._index)
        self._git.run("read-tree", head or "--empty")
        self._mark_outside_sparse_checkout()
        return self._git.run(*listing), True

    def _mark_outside_sparse_checkout(self) -> None:
        """Set skip-worktree in a new index, so that what a sparse checkout leaves out does not count as deleted."""
        name, workspace = "info/sparse-checkout", self._workspace
        if name not in workspace["git_files"]:
            return
        patterns = read_text(os.path.join(workspace["git_dir"], name)) or workspace["git_files"][name]
        write_files(self._git_dir, {name: patterns})
        os.makedirs(empty := os.path.join(self._git_dir, "empty"), exist_ok=True)  # git deletes what it leaves out
        git = GuestGit(workspace["git"], empty, self._git_dir, workspace["env"])
        git.run("-c", "core.sparseCheckout=true", "-c", "core.sparseCheckoutCone=false", "sparse-checkout", "reapply")

    def _look_where_status_does_not(self, entries: str) -> bool:
        """Record nested repositories, and clear assume-unchanged and skip-worktree.

        Return whether the index changed.
        """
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
