"""Comparing and editing git trees, by the paths of their files."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pygit2
from pygit2.enums import FileMode, ObjectType

from agentguard.errors import Failure

# A few kilobytes of trees that name one another can stand for billions of paths.
MAX_VISITS = 5_000_000
MAX_DEPTH = 256
MAX_PATH = 4096
_MAX_LINKS = 40


class Node(NamedTuple):
    mode: int
    oid: pygit2.Oid

    @property
    def is_tree(self) -> bool:
        return self.mode == FileMode.TREE

    @property
    def is_link(self) -> bool:
        return self.mode == FileMode.LINK


class Trees:
    def __init__(self, store: pygit2.Repository) -> None:
        self._store = store
        self._listed: dict[pygit2.Oid, dict[str, Node]] = {}
        self._visits = 0
        self.empty = self._write({})

    def of_commit(self, oid: str) -> Node:
        return Node(FileMode.TREE, self._store[oid].peel(pygit2.Commit).tree_id)

    def entries(self, tree: Node | None) -> dict[str, Node]:
        if tree is None or not tree.is_tree:
            return {}
        if tree.oid not in self._listed:
            self._listed[tree.oid] = {
                os.fsdecode(entry.raw_name or b""): Node(entry.filemode, entry.id)
                for entry in self._store[tree.oid].peel(pygit2.Tree)
            }
        return self._listed[tree.oid]

    def at(self, tree: Node, path: str) -> Node | None:
        node: Node | None = tree
        for name in filter(None, path.split("/")):
            node = self.entries(node).get(name)
        return node

    def file_at(self, tree: Node, path: str) -> Node | None:
        node = self.at(tree, path)
        return None if node is None or node.is_tree else node

    def changes(self, old: Node | None, new: Node | None, prefix: str = "") -> Iterator[tuple[str, Node | None]]:
        """Each file that differs, with what `new` has there. Files are all that is not a tree."""
        before, after = self.entries(old), self.entries(new)
        names = {name for name, _ in before.items() ^ after.items()}
        self._visits += len(names)
        if self._visits > MAX_VISITS or prefix.count("/") > MAX_DEPTH:
            raise Failure(f"its commits change more than {MAX_VISITS} paths, or nest deeper than {MAX_DEPTH}")
        for name in sorted(names):
            was, now = before.get(name), after.get(name)
            if len(path := prefix + name) > MAX_PATH:
                raise Failure(f"it has a path of more than {MAX_PATH} characters")
            if (was and not was.is_tree) or (now and not now.is_tree):
                yield path, None if now is None or now.is_tree else now
            if (was and was.is_tree) or (now and now.is_tree):
                yield from self.changes(was, now, path + "/")

    def edited(self, tree: Node | None, files: Mapping[str, Node | None]) -> Node:
        """`tree` with these files put in or taken out. What is in a new file's way is dropped."""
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
            if (subtree := self.edited(entries.get(name), inner)) != self.empty:
                entries[name] = subtree
            elif name in entries and entries[name].is_tree:
                del entries[name]
        return self._write(entries)

    def _write(self, entries: Mapping[str, Node]) -> Node:
        # By hand, since libgit2's builder wants every blob at hand, and a partial clone lacks some.
        rows = sorted((os.fsencode(name) + b"/" * node.is_tree, node) for name, node in entries.items())
        raw = b"".join(b"%o %s\0%s" % (node.mode, name.rstrip(b"/"), node.oid.raw) for name, node in rows)
        return Node(FileMode.TREE, self._store.write(ObjectType.TREE, raw))

    def link_target(self, link: Node) -> str:
        return os.fsdecode(self._store[link.oid].read_raw()[: MAX_PATH + 1].partition(b"\0")[0])

    def route(self, tree: Node, path: str) -> list[str] | None:
        """Follow `path` as a checkout would: the links passed, then where it ends. None if it leaves."""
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
                if target.startswith("/") or len(target) > MAX_PATH or len(passed) > _MAX_LINKS:
                    return None
                pending += target.split("/")[::-1]
        return [*passed, "/".join(here)]
