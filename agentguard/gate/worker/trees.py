"""Compares, edits and merges git trees, by the paths of their files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import pygit2
from pygit2.enums import ConfigLevel, FileMode, ObjectType, Option, RepositoryOpenFlag

from agentguard.errors import AgentGuardError
from agentguard.git.objects import ABSENT

# A few kilobytes of trees that name one another can stand for billions of paths.
MAX_VISITS = 5_000_000
MAX_DEPTH = 256
MAX_PATH = 4096
MAX_TREE_OR_COMMIT_BYTES = 8 * 1024 * 1024
_MAX_LINKS = 40
_MAX_LISTED = 1024

# Keep all git configuration from affecting what the gate sees.
for _level in (ConfigLevel.SYSTEM, ConfigLevel.XDG, ConfigLevel.GLOBAL):
    pygit2.settings.search_path[_level] = ""
# A partial clone lacks some of the blobs that its trees name.
pygit2.option(Option.ENABLE_STRICT_OBJECT_CREATION, False)


class Node(NamedTuple):
    """A tree entry: its mode and object id."""

    mode: int
    oid: pygit2.Oid

    @property
    def is_tree(self) -> bool:
        return self.mode == FileMode.TREE

    @property
    def is_link(self) -> bool:
        return self.mode == FileMode.LINK


def content_id(node: Node | None) -> str:
    """Return the content id that a release records: a file's mode and blob, or that there is no file."""
    return f"{node.mode:o} {node.oid}" if node else ABSENT


def node_of(content: str) -> Node | None:
    """Parse a content id."""
    mode, _, oid = content.partition(" ")
    return None if content == ABSENT else Node(int(mode, 8), pygit2.Oid(hex=oid))


class Trees:
    """Reads and writes one repository's trees through libgit2, with limits against hostile objects."""

    def __init__(self, git_dir: str) -> None:
        self._quarantine = pygit2.Repository(git_dir, RepositoryOpenFlag.NO_SEARCH)
        self._listed: dict[pygit2.Oid, dict[str, Node]] = {}
        self._visits = 0
        self._empty = self._write({})

    def _load(self, oid: pygit2.Oid | str) -> pygit2.Object:
        if self._quarantine.odb.read_header(oid)[1] > MAX_TREE_OR_COMMIT_BYTES:
            raise AgentGuardError(f"it has a tree or a commit of more than {MAX_TREE_OR_COMMIT_BYTES >> 20} MiB")
        return self._quarantine[oid]

    def kind(self, oid: str) -> ObjectType | None:
        """Return an object's type, or None if it is missing."""
        odb = self._quarantine.odb
        return ObjectType(odb.read_header(oid)[0]) if oid in odb else None

    def of_commit(self, oid: str | None) -> Node:
        """Return a commit's tree, or the empty tree for None."""
        return Node(FileMode.TREE, self._load(oid).peel(pygit2.Commit).tree_id) if oid else self._empty

    def of_tree(self, oid: str) -> Node:
        return Node(FileMode.TREE, pygit2.Oid(hex=oid))

    def read_commit(self, oid: str) -> bytes:
        return self._load(oid).read_raw()

    def write_commit(self, raw: bytes) -> str:
        return str(self._quarantine.write(ObjectType.COMMIT, raw))

    def content(self, node: Node | None, limit: int) -> bytes:
        """Return a blob's bytes, or none if it is larger than `limit` or is missing."""
        if node is None or node.mode == FileMode.COMMIT or node.oid not in self._quarantine.odb:
            return b""
        return self._quarantine[node.oid].read_raw() if self._quarantine.odb.read_header(node.oid)[1] <= limit else b""

    def size(self, node: Node) -> int:
        """Return a blob's size, or 0 if it is missing."""
        return self._quarantine.odb.read_header(node.oid)[1] if node.oid in self._quarantine.odb else 0

    def merge(self, ours: str, theirs: str) -> tuple[str | None, list[str]]:
        """Merge two commits, and return the tree or else the paths that conflict. No merge driver runs."""
        index = self._quarantine.merge_commits(self._quarantine[ours].id, self._quarantine[theirs].id)
        if index.conflicts is not None:
            return None, sorted({str(entry.path) for sides in index.conflicts for entry in sides if entry})
        tree = Node(FileMode.TREE, index.write_tree(self._quarantine))
        # Where one side has a file and the other a directory, libgit2 may silently drop the file.
        before = self._common(ours, theirs)
        files = (path for side in (ours, theirs) for path, node in self.changes(before, self.of_commit(side)) if node)
        dropped = sorted(path for path in files if (found := self.at(tree, path)) and found.is_tree)
        return (None, dropped) if dropped else (str(tree.oid), [])

    def _common(self, one: str, other: str) -> Node:
        """Return the tree of two commits' merge base."""
        found = self._quarantine.merge_base(self._quarantine[one].id, self._quarantine[other].id)
        return self.of_commit(str(found) if found else None)

    def caught_up(self, commit: str | None, others: Iterable[str]) -> Node:
        """Return a commit's tree, plus the others' changes to files that it has not changed since their merge base."""
        tree = self.of_commit(commit)
        for other in others:
            before = self._common(commit, other) if commit else self._empty
            news = self.changes(before, self.of_commit(other))
            edits = {path: node for path, node in news if self.file_at(tree, path) == self.file_at(before, path)}
            tree = self.edited(tree, edits) if edits else tree
        return tree

    def entries(self, tree: Node | None) -> dict[str, Node]:
        if tree is None or not tree.is_tree:
            return {}
        if tree.oid not in self._listed:
            if len(self._listed) >= _MAX_LISTED:
                self._listed.clear()
            self._listed[tree.oid] = {
                os.fsdecode(entry.raw_name or b""): Node(entry.filemode, entry.id)
                for entry in self._load(tree.oid).peel(pygit2.Tree)
            }
        return self._listed[tree.oid]

    def at(self, tree: Node, path: str) -> Node | None:
        """Return the entry at `path`, be it a file or a tree."""
        node: Node | None = tree
        for name in filter(None, path.split("/")):
            node = self.entries(node).get(name)
        return node

    def file_at(self, tree: Node, path: str) -> Node | None:
        node = self.at(tree, path)
        return None if node is None or node.is_tree else node

    def changes(self, old: Node | None, new: Node | None, prefix: str = "") -> Iterator[tuple[str, Node | None]]:
        """Yield each path that differs, with its entry in `new`. Every entry that is not a tree counts as a file."""
        before, after = self.entries(old), self.entries(new)
        names = {name for name, _ in before.items() ^ after.items()}
        self._visits += len(names)
        if self._visits > MAX_VISITS or prefix.count("/") > MAX_DEPTH:
            raise AgentGuardError(f"its commits change more than {MAX_VISITS} paths, or nest deeper than {MAX_DEPTH}")
        for name in sorted(names):
            was, now = before.get(name), after.get(name)
            if len(path := prefix + name) > MAX_PATH:
                raise AgentGuardError(f"it has a path of more than {MAX_PATH} characters")
            if (was and not was.is_tree) or (now and not now.is_tree):
                yield path, None if now is None or now.is_tree else now
            if (was and was.is_tree) or (now and now.is_tree):
                yield from self.changes(was, now, path + "/")

    def edited(self, tree: Node | None, files: Mapping[str, Node | None]) -> Node:
        """Return `tree` with these files set, or removed where None. What is in a new file's way is dropped."""
        entries = dict(self.entries(tree))
        nested: dict[str, dict[str, Node | None]] = {}
        for path, node in files.items():
            name, _, rest = path.partition("/")
            if rest:
                nested.setdefault(name, {})[rest] = node
            elif node:
                entries[name] = node
            elif name in entries and not entries[name].is_tree:
                del entries[name]
        for name, inner in nested.items():
            if (subtree := self.edited(entries.get(name), inner)) != self._empty:
                entries[name] = subtree
            elif name in entries and entries[name].is_tree:
                del entries[name]
        return self._write(entries)

    def _write(self, entries: Mapping[str, Node]) -> Node:
        # By hand, since a name need not be UTF-8.
        rows = sorted((os.fsencode(name) + b"/" * node.is_tree, node) for name, node in entries.items())
        raw = b"".join(b"%o %s\0%s" % (node.mode, name.rstrip(b"/"), node.oid.raw) for name, node in rows)
        return Node(FileMode.TREE, self._quarantine.write(ObjectType.TREE, raw))

    def link_target(self, link: Node) -> str:
        """Return a symlink's target, or an empty string if no file system could hold it."""
        return os.fsdecode(self.content(link, MAX_PATH).partition(b"\0")[0])

    def route(self, tree: Node, path: str) -> list[str] | None:
        """Resolve `path` as a checkout would, and return the symlinks passed and then the final path.

        Return None if it leaves the tree or cannot be resolved.
        """
        passed: list[str] = []
        here: list[str] = []
        pending = path.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name == "..":
                if not here:
                    return None
                here.pop()
            elif name not in ("", "."):
                step = "/".join((*here, name))
                if (node := self.at(tree, step)) is None or not node.is_link:
                    here.append(name)
                    continue
                passed.append(step)
                target = self.link_target(node)
                if not target or target.startswith("/") or len(passed) > _MAX_LINKS:
                    return None
                pending += target.split("/")[::-1]
        return [*passed, "/".join(here)]
