"""Builds a git tree of the worktree's current state, using a scratch git directory's index."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from agentguard.guest import nested_repositories, partial_index
from agentguard.guest.filters import Filters
from agentguard.guest.fsutil import read_text, remove, write_files
from agentguard.guest.git import GitError, GuestGit

_STATUS = (
    *("status", "--porcelain=v2", "-z", "--untracked-files=all", "--no-renames", "--ignored=matching"),
    "--ignore-submodules=dirty",
)
_UNUSUAL = re.compile(r"\0(?!H 1[02])(.) ([0-9]{6})[^\t]*\t([^\0]*)")  # all but plain files and links
_FOLDER = re.compile(r"\t([^\0]*)/[^/\0]*+\0(?:[^\t]*+\t\1/[^/\0]*+\0)*")  # once for all its files in a row
# Of the scratch index, from git 2.40 on. A split index names its shared part by that checksum, and would lose it.
_NO_CHECKSUM = ("-c", "index.skipHash=true", "-c", "core.splitIndex=false")
_UPDATE = (*_NO_CHECKSUM, "update-index", "--verbose", "-z")
_UNREADABLE = b"Permission denied"
_GITLINK, _ABSENT = "160000", "000000"
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1, "!": 1}
# In bytes, and a little under what the daemon takes.
_MAX_FILE, _MAX_TOTAL, _NEVER_TOO_LARGE = 1000 << 20, 2000 << 20, 16 << 20
_MAX_COMPARED = 50  # staged files whose lines are looked for in the worktree; the rest count as differing
_COPIES = 4  # as objects, as a pack, in the task's quarantine and in the user's repository


def _terminated(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def _has_content(path: str, oid: str) -> bool:
    """Tell whether a regular file has the bytes of the blob `oid`."""
    digest = hashlib.new("sha1" if len(oid) == 40 else "sha256", usedforsecurity=False)
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            digest.update(b"blob %d\0" % status.st_size)
            while data := file.read(1 << 16):
                digest.update(data)
    return digest.hexdigest() == oid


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
        self._listed: dict[str, str] = {}  # the index's mode and blob for each tracked path that `git status` names
        self._directories: list[str] = []  # untracked or ignored
        self._entry_count = 0
        self._needs_whole_index = False

    def changes(self, head: str | None) -> Changes:
        """Compare the worktree with the index and `head`. Record nested repositories and oversized files in `left`."""
        gone, present, edited, restaged, staged = [], [], {}, [], {}
        ignored, repositories, untracked, unmerged = [], [], set(), False
        for record in self._status(head).split("\0")[:-1]:
            *fields, path = record.split(" ", _FIELDS_BEFORE_PATH[record[0]])
            unmerged |= fields[0] == "u"
            if fields[0] == "1":
                self._listed[path] = f"{fields[4]} {fields[7]}"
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
            elif fields[6 if fields[0] == "u" else 5] == _ABSENT:  # its mode in the worktree
                gone.append(path)
            elif fields[1] == ".M" and fields[4] == fields[5] and fields[5].startswith("100"):
                edited[path] = fields[7]
            else:
                present.append(path)
        self._needs_whole_index |= unmerged
        repositories += [
            *nested_repositories.in_untracked(self._worktree, self._directories, {*ignored, *repositories}),
            *nested_repositories.in_ignored(self._git, self._worktree, ignored),
        ]
        self.left += (f"nested repository {path}" for path in repositories)
        too_large = self._too_large([*present, *edited])
        self.unsaved = dict.fromkeys(too_large, "which is too large for a checkpoint")
        present = [path for path in present if path not in too_large]
        # git reports an untouched file as modified if it was committed before a line-ending rule was added.
        readable = (path for path in edited if path not in too_large)
        present += (path for path in readable if not _has_content(f"{self._worktree}/{path}", edited[path]))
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
        self._needs_whole_index = True

        def surviving(paths: list[str]) -> list[str]:
            return [path for path in paths if path not in touched and (keep_edits or path in changes.untracked)]

        return changes._replace(gone=surviving(changes.gone), present=surviving(changes.present))

    def tree(self, changes: Changes, head: str | None = None) -> str | None:
        """Write the tree with the changes. Return None if there are none.

        They go into the scratch index too, unless `head` is given and that index is large.
        """
        if not (changes.gone or changes.present):
            return None
        paths = len(self._listed) + len(changes.untracked)
        if head and not self._needs_whole_index and partial_index.is_faster(self._entry_count, paths):
            remove(index := f"{self._index}.partial")
            git, gone = self._git.with_index(index), set(changes.gone)
            # git looks at a file's old blob to decide on its line endings.
            known = ((path, entry) for path, entry in self._listed.items() if not entry.startswith(_ABSENT))
            self._add(git, changes, [f"{entry}\t{path}" for path, entry in known if path not in gone])
            return partial_index.write_tree(git, head, self._listed)
        # Removals first, and by force: a directory may have become a link, which git will not look behind.
        if changes.gone:
            self._git.run(*_UPDATE, "--force-remove", "--stdin", stdin=_terminated(changes.gone))
        self._add(self._git, changes, [])
        return self._git.run(*_NO_CHECKSUM, "write-tree")

    def _add(self, git: GuestGit, changes: Changes, entries: list[str]) -> None:
        """Put `entries` into an index, and then the files that are present."""
        if entries := [*entries, *(self._cleaned[path] for path in changes.present if path in self._cleaned)]:
            git.run(*_UPDATE, "--add", "--replace", "--index-info", stdin=_terminated(entries))
        if plain := [path for path in changes.present if path not in self._cleaned]:
            said = git.run(*_UPDATE, "--add", "--remove", "--replace", "--stdin", stdin=_terminated(plain))
            # git passes over a name that some file system would take for `.git`, and still succeeds.
            refused = changes.untracked.intersection(plain).difference(line[5:-1] for line in said.split("\n"))
            self.left += (
                f"the file {path}, whose name git refuses" for path in sorted(refused) if f"add '{path}'" not in said
            )

    def _status(self, head: str | None) -> str:
        """Run `git status` while the index is examined, and again if that had to be changed."""
        with contextlib.closing(self._git.begin(*_STATUS, fatal_warning=_UNREADABLE)) as status:
            if not self._mend_index(head):
                return os.fsdecode(b"".join(status))
        return os.fsdecode(b"".join(self._git.stream(*_STATUS, fatal_warning=_UNREADABLE)))

    def _mend_index(self, head: str | None) -> bool:
        """Repair the index so that `git status` overlooks nothing. Return whether it had to change."""
        entries, is_new = self._entries(head)
        self._entry_count = entries.count("\0")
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
        """Record nested repositories and untracked directories, and clear assume-unchanged and skip-worktree.

        Return whether the index changed.
        """
        unwatched, gitlinks, folders = [], set(), set(_FOLDER.findall(entries))
        for tag, mode, path in _UNUSUAL.findall(f"\0{entries}"):
            full = os.path.join(self._worktree, path)
            if mode == _GITLINK:
                gitlinks.add(path)
                if path not in self._submodules and os.path.isdir(full) and os.listdir(full):
                    self.left.append(f"nested repository {path}")
            elif tag in "hsS" and os.path.lexists(full):
                unwatched.append(path)
            elif tag in "sS" and os.path.basename(path) == ".gitattributes":
                self._needs_whole_index = True  # git reads it from there
        folders |= {folder[: slash.start()] for folder in folders for slash in re.finditer("/", folder)}
        self.left += (
            f"nested repository {path}" for path in sorted(folders) if os.path.lexists(f"{self._worktree}/{path}/.git")
        )
        found = nested_repositories.untracked_directories(self._worktree, folders, trust_link_counts=not self._rehash)
        self._directories = sorted(set(found) - gitlinks)
        for option in ("--no-assume-unchanged", "--no-skip-worktree") if unwatched else ():
            self._git.run("update-index", option, "-z", "--stdin", stdin=_terminated(unwatched))
        return bool(unwatched)
