"""Reads and edits trees with git's own commands, in a repository whose objects have all passed the gate."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from agentguard.git.command import Git
from agentguard.protocol.frames import EMPTY_TREE

TREE, FILE, EXECUTABLE, LINK, GITLINK = 0o040000, 0o100644, 0o100755, 0o120000, 0o160000
ABSENT = "absent"  # the content id of no file


class Entry(NamedTuple):
    """A tree entry: its mode and object id."""

    mode: int
    oid: str

    @property
    def is_tree(self) -> bool:
        return self.mode == TREE

    @property
    def is_link(self) -> bool:
        return self.mode == LINK


def content_id(entry: Entry | None) -> str:
    """Return the content id that a release records: a file's mode and blob, or that there is no file."""
    return f"{entry.mode:o} {entry.oid}" if entry else ABSENT


def index_info(files: Mapping[str, Entry | None]) -> bytes:
    """Encode entries for `git update-index -z --index-info`. None removes a path."""
    rows = (f"{content_id(entry or Entry(0, '0' * 40))}\t{path}\0" for path, entry in files.items())
    return os.fsencode("".join(rows))


class Change(NamedTuple):
    """One row of git's raw diff format. A side with no file is None."""

    path: str
    old: tuple[Entry | None, ...]  # one for each parent
    new: Entry | None


def raw_diff(
    git: Git, command: str, *args: str, stdin: bytes = b"", on_header: Callable[[str], None] = lambda text: None
) -> Iterator[Change]:
    """Yield the changes that `git log` or `git diff-tree` lists, without holding them all.

    `on_header` gets what `--format` prints for each commit.
    """
    options = ("-r", "-z", "--raw", "--no-abbrev", "--no-renames", "--ignore-submodules=none")
    fields = git.fields(command, *options, *args, stdin=stdin)
    for field in fields:
        if (row := field.lstrip("\n")).startswith(":"):
            words = row.lstrip(":").split()[:-1]
            modes, oids = words[: len(words) // 2], words[len(words) // 2 :]
            *old, new = (Entry(int(mode, 8), oid) if int(mode) else None for mode, oid in zip(modes, oids, strict=True))
            yield Change(next(fields), tuple(old), new)
        elif row:
            on_header(row)


class TreeReader:
    """Looks up paths in commits or trees, which are named by their ids. None is the empty tree."""

    def __init__(self, git: Git) -> None:
        self._git = git
        self._listed: dict[str | None, dict[str, Entry]] = {None: {}}

    def changes(self, old: str | None, new: str | None) -> dict[str, Entry | None]:
        """Return each file that differs, with its entry in `new`."""
        return {one.path: one.new for one in raw_diff(self._git, "diff-tree", old or EMPTY_TREE, new or EMPTY_TREE)}

    def at(self, tree: str | None, path: str) -> Entry | None:
        """Return the entry at `path`, be it a file or a tree."""
        if tree not in self._listed:
            self._listed[tree] = self._list("-r", "-t", str(tree))
        return self._listed[tree].get(path)

    def file_at(self, tree: str | None, path: str) -> Entry | None:
        entry = self.at(tree, path)
        return None if entry is None or entry.is_tree else entry

    def _list(self, *args: str) -> dict[str, Entry]:
        rows = (row.partition("\t") for row in self._git.fields("ls-tree", "-z", *args))
        return {path: Entry(int(meta[:6], 8), meta[-40:]) for meta, _, path in rows}

    def content(self, entry: Entry) -> bytes:
        """Return a blob's bytes, or none if it is missing."""
        return self._git.attempt("cat-file", "blob", entry.oid).stdout

    def small_file(self, tree: str, path: str, limit: int) -> bytes:
        """Return the bytes of a regular file of at most `limit` bytes, or none. The rest of the tree is not read."""
        row = self._git.run("ls-tree", "-z", "--long", tree, "--", f":(literal){path}").partition("\t")[0].split()
        is_small = row and row[0].startswith("100") and row[3].isdigit() and int(row[3]) <= limit
        return self.content(Entry(FILE, row[2])) if is_small else b""

    def edited(self, tree: str, files: Mapping[str, Entry | None]) -> str:
        """Write `tree` with these files set, or removed where None, and return its id."""
        with tempfile.TemporaryDirectory(dir=self._git.directory) as directory:
            git = replace(self._git, env={**self._git.env, "GIT_INDEX_FILE": os.path.join(directory, "index")})
            git.run("read-tree", tree)
            git.run("update-index", "-z", "--replace", "--index-info", stdin=index_info(files))
            return git.run("write-tree", "--missing-ok")


def changed_lines(git: Git, sign: str, old: str, new: str, path: str) -> set[str]:
    """Return the lines that a file gains (`+`) or loses (`-`) between two trees."""
    patch = git.run("diff-tree", "-r", "--patch", "--text", "--unified=0", old, new, "--", f":(literal){path}")
    return {line[1:] for line in patch.partition("\n@@")[2].split("\n") if line.startswith(sign)}
