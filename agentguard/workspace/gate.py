"""The gate: from the commits that a task made, commits in which nothing protected has changed.

A protected path may hold only what the user already has there: the base's content, or that of a
parent which has passed the gate or is the user's own. Any other change is *held*: taken out of every
commit. A commit with nothing to take out, and with unchanged parents, keeps its id.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pygit2
from pygit2.enums import ConfigLevel, ObjectType, RepositoryOpenFlag

from agentguard.errors import Failure
from agentguard.workspace.git import Git, lines
from agentguard.workspace.patterns import Protected, Rule, built_in, fold, literal
from agentguard.workspace.trees import Node, Trees

MAX_COMMITS = 50_000

_GIT_LAYOUT = frozenset({"head", "objects", "refs", "commondir", "config", "hooks", "packed-refs"})
_STALE_HEADERS = re.compile(rb"^(?:tree|parent|gpgsig|gpgsig-sha256|mergetag) .*\n(?: .*\n)*", re.MULTILINE)
_RESTORE_MESSAGE = b"Keep protected paths as the base has them\n\nagentguard made this commit.\n"

# Nobody's git configuration has a say in what the gate sees.
for _level in (ConfigLevel.SYSTEM, ConfigLevel.XDG, ConfigLevel.GLOBAL):
    pygit2.settings.search_path[_level] = ""


@dataclass(frozen=True)
class Verdict:
    tip: str
    held: dict[str, str]  # path -> why


def vet(store: Git, tip: str, base: str | None, upstream: str | None, rules: Iterable[Rule]) -> Verdict:
    """Ancestors of `base` and of `upstream` are the user's own, and are never rewritten."""
    trusted = [oid for oid in (base, upstream) if oid]
    walk = ("rev-list", "--topo-order", "--reverse", "--parents", "--stdin")
    rows = [row.split() for row in store.run(*walk, stdin=lines([tip, *(f"^{o}" for o in trusted)])).splitlines()]
    if len(rows) > MAX_COMMITS:
        raise Failure(f"it has more than {MAX_COMMITS} new commits")
    try:
        gate = _Gate(store, base, rules)
        for oid, *parents in rows:
            gate.pass_commit(oid, parents)
        # Having merged the upstream, the tip may hold what the upstream held at that point.
        merged = store.attempt("merge-base", "--all", tip, upstream).stdout.decode().split() if upstream else []
        newer = [
            oid for oid in merged if not base or store.attempt("merge-base", "--is-ancestor", oid, base).returncode
        ]
        return Verdict(gate.pass_tip(tip, newer), dict(sorted(gate.held.items())))
    except (pygit2.GitError, KeyError, ValueError) as error:
        raise Failure(f"an object is missing or damaged: {error}") from None


class _Gate:
    def __init__(self, store: Git, base: str | None, rules: Iterable[Rule]) -> None:
        self.held: dict[str, str] = {}
        self._store = pygit2.Repository(store.directory, RepositoryOpenFlag.NO_SEARCH)
        self._trees = Trees(self._store)
        self._base = self._trees.of_commit(base) if base else self._trees.empty
        self._rewritten: dict[str, str] = {}
        self._protected = Protected((*built_in(), *rules))
        listing = store.run("ls-tree", "-r", "-z", base).split("\0") if base else []
        self._protect_link_targets([row.partition("\t")[2] for row in listing if row.startswith("120000 ")])

    def _protect_link_targets(self, links: list[str]) -> None:
        """If `.husky` is a link, the hooks are where it leads, and so on from there."""
        while found := [p for p in links if self._protected.reason(p) or self._protected.leads_to_protected(p)]:
            links = [path for path in links if path not in found]
            more = [
                Rule(literal(step) if step else "/*", f"the protected link {link} leads to it")
                for link in found
                for step in (self._trees.route(self._base, link) or ())[1:]
            ]
            self._protected = Protected((*self._protected.rules, *more))

    def pass_commit(self, oid: str, parents: list[str]) -> None:
        new_parents = [self._rewritten.get(parent, parent) for parent in parents]
        tree = self._trees.of_commit(oid)
        sifted = self._sift(tree, [*map(self._trees.of_commit, new_parents), self._base])
        if (sifted, new_parents) != (tree, parents):
            self._rewritten[oid] = self._write_commit(oid, sifted, new_parents, None)

    def pass_tip(self, tip: str, upstream_commits: list[str]) -> str:
        """Judge the tip against the base too: moving to an old commit changes files with no new commit."""
        tip = self._rewritten.get(tip, tip)
        tree = self._trees.of_commit(tip)
        sifted = self._sift(tree, [self._base, *map(self._trees.of_commit, upstream_commits)])
        return tip if sifted == tree else self._write_commit(tip, sifted, [tip], _RESTORE_MESSAGE)

    def _write_commit(self, model: str, tree: Node, parents: list[str], message: bytes | None) -> str:
        headers, _, own_message = self._store[model].read_raw().partition(b"\n\n")
        links = "".join((f"tree {tree.oid}\n", *(f"parent {parent}\n" for parent in parents)))
        raw = links.encode() + _STALE_HEADERS.sub(b"", headers + b"\n") + b"\n" + (message or own_message)
        return str(self._store.write(ObjectType.COMMIT, raw))

    def _sift(self, tree: Node, references: Sequence[Node]) -> Node:
        """`tree`, with each held path as the first reference has it. What any reference has may stay."""
        trees, first = self._trees, references[0]
        changes = {
            path: node
            for path, node in trees.changes(first, tree)
            if all(trees.file_at(other, path) != node for other in references[1:])
        }
        held = {path: why for path, node in changes.items() if (why := self._by_name(path, node, first))}
        # Holding one path can change where a link leads, so go on until nothing more is found.
        while True:
            result = trees.edited(tree, {path: trees.file_at(first, path) for path in held}) if held else tree
            rest = {path: node for path, node in changes.items() if path not in held}
            if not (more := dict(self._by_structure(result, rest))):
                self.held |= held
                return result
            held |= more

    def _by_name(self, path: str, node: Node | None, before: Node) -> str | None:
        if reason := self._protected.reason(path):
            return reason
        if self._protected.leads_to_protected(path) and any(
            one and one.is_link for one in (node, self._trees.file_at(before, path))
        ):
            return "it is a link that decides where protected paths lead"
        return None

    def _by_structure(self, tree: Node, changes: dict[str, Node | None]) -> Iterator[tuple[str, str]]:
        is_git_dir: dict[str, bool] = {}
        for path, node in changes.items():
            if node and self._trees.file_at(tree, path) != node:
                yield path, "it is in the way of a held path"
            elif node and node.is_link and (why := self._bad_link(tree, path, node)):
                yield path, why
            names = path.split("/")
            folders = ["", *itertools.accumulate(names[:-1], lambda above, name: f"{above}/{name}")]
            # At the root, a git directory's layout would otherwise hold the whole repository.
            for folder in folders if fold(names[0]) in _GIT_LAYOUT else folders[1:]:
                if folder not in is_git_dir:
                    is_git_dir[folder] = self._is_git_dir(self._trees.at(tree, folder))
                if is_git_dir[folder]:
                    yield path, "it is part of an embedded git directory, whose config git would obey"

    def _is_git_dir(self, folder: Node | None) -> bool:
        names = {fold(name) for name in self._trees.entries(folder)}
        return "head" in names and ("commondir" in names or {"objects", "refs"} <= names)

    def _bad_link(self, tree: Node, path: str, link: Node) -> str | None:
        route = self._trees.route(tree, path)
        # After a name, `..` depends on what that name is in the user's checkout, which we cannot know.
        steps = [name for name in self._trees.link_target(link).split("/") if name not in ("", ".")]
        if route is None or ".." in itertools.dropwhile("..".__eq__, steps):
            return "it is a link that may lead out of the repository"
        if any(self._protected.reason(step) or self._protected.leads_to_protected(step) for step in route[1:]):
            return "it is a link into a protected path"
        return None
