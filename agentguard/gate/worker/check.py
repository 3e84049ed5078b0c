"""The gate's check: rewrites a task's commits so that they change no protected path.

A protected path may hold only what the user already has there, or has released: the base's content, or that of a parent
which has passed the gate or is the user's own. Any other change is *held*: taken out of every commit. A commit with
nothing to take out, and with unchanged parents, keeps its id.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from pygit2.enums import FileMode

from agentguard.errors import AgentGuardError
from agentguard.gate.protected_paths import Patterns, Rule, fold, listed, literal
from agentguard.gate.rules import GateRules, cleaned_from
from agentguard.gate.symlinks import links_in
from agentguard.gate.worker import review_warnings
from agentguard.gate.worker.trees import Node, Trees, content_id, node_of
from agentguard.gate.worker.unfiltered_files import FilterFinder
from agentguard.gate.worker_messages import CheckMerge
from agentguard.git.command import Git, lines
from agentguard.git.working_copy import folders_of

MAX_COMMITS = 50_000

_GIT_LAYOUT = frozenset({"head", "objects", "refs", "commondir", "config", "hooks", "packed-refs"})
_ACTION_FILE = re.compile(r"(?:.*/)?action\.ya?ml", re.DOTALL)
# Where a line of YAML may start: also after CR, NEL, LS, PS or a BOM.
_LINE_START = rb"^|\r|\xc2\x85|\xe2\x80[\xa8\xa9]|\xef\xbb\xbf"
# An action must have the key `runs`, which YAML lets one spell with escapes, or by the alias of an anchor.
_ACTION_KEY = re.compile(
    rb"""(?:%s|[{,?]|&[^\s&]*[ \t])[ \t]*(?:[!&]\S*[ \t]+)*["']?runs\b|\\[xuU\r\n]|\0""" % _LINE_START,
    re.MULTILINE | re.IGNORECASE,
)
_MAX_ACTION_BYTES = 1024 * 1024
_STALE_HEADERS = re.compile(rb"^(?:tree|parent|gpgsig|gpgsig-sha256|mergetag) .*\n(?: .*\n)*", re.MULTILINE)
_RESTORE_MESSAGE = b"Keep protected paths as the user has accepted them\n\nagentguard made this commit.\n"


@dataclass(frozen=True)
class Checkout:
    """What the gate must know of the user's checkout."""

    # Selects the new paths at which a merge would silently overwrite an ignored file of the user's.
    ignored: Callable[[list[str]], Collection[str]] = lambda paths: ()
    # Whether the user's submodule at a path has a commit.
    has_commit: Callable[[str, str], bool] = lambda path, oid: False
    filter_names: Callable[[list[str]], dict[str, str]] = lambda paths: dict.fromkeys(paths, "unspecified")


@dataclass(frozen=True)
class GateResult:
    """The outcome of a check: the vetted tip, and the paths that are held or flagged for review."""

    tip: str
    start: str  # the tree that the work builds on: the base's, with what it has merged of trusted commits
    commits: int
    held: dict[str, str]  # path -> why
    flagged: dict[str, str]


def check_commits(quarantine: Git, tip: str, gate_rules: GateRules, checkout: Checkout) -> GateResult:
    """Check the new commits up to `tip`, rewriting those that change a protected path."""
    own = lines([tip, *(f"^{oid}" for oid in (gate_rules.base, *gate_rules.trusted) if oid)])
    rows = quarantine.run("rev-list", "--topo-order", "--reverse", "--parents", "--stdin", stdin=own).splitlines()
    if len(rows) > MAX_COMMITS:
        raise AgentGuardError(f"it has more than {MAX_COMMITS} new commits")
    gate = _Gate(quarantine, gate_rules, checkout)
    for oid, *parents in map(str.split, rows):
        gate.pass_commit(oid, parents)
    accepted = gate.reconciled([gate_rules.base, *_caught_up_with(quarantine, tip, gate_rules)])
    passed = gate.rewritten.get(tip, tip)
    vetted = gate.pass_tip(tip, accepted)
    flagged = review_warnings.flagged(gate.trees, accepted[0], gate.trees.of_commit(vetted), gate.held)
    commits = len(rows) + (vetted != passed)
    return GateResult(vetted, str(accepted[0].oid), commits, dict(sorted(gate.held.items())), flagged)


def would_hold(
    quarantine: Git, commit: str, gate_rules: GateRules, checkout: Checkout, also: str | None = None
) -> dict[str, str]:
    """Return the paths that the gate would hold in one commit's tree, with reasons, whatever history led to it.

    Content that the commit `also` has is allowed.
    """
    gate = _Gate(quarantine, gate_rules, checkout)
    accepted = gate.reconciled([gate_rules.base, *_caught_up_with(quarantine, commit, gate_rules)])
    gate.revert_protected(gate.trees.of_commit(commit), [*accepted, *([gate.trees.of_commit(also)] if also else [])])
    return gate.held


def held_after_merge(quarantine: Git, merge: CheckMerge, gate_rules: GateRules, checkout: Checkout) -> dict[str, str]:
    """Return the paths that the gate holds in a merge's result."""
    strict, base = replace(gate_rules.without_releases(), trusted=()), gate_rules.base
    # The user's own commits under the work may be new to this checkout.
    beneath = None if merge.ours and base and quarantine.is_ancestor(base, merge.ours) else base
    if not (held := would_hold(quarantine, merge.result, replace(strict, base=merge.ours), checkout, beneath)):
        return {}
    # Allow the protected paths that the branch changes legitimately: by a release, the upstream or the user.
    changed = would_hold(quarantine, merge.theirs, strict, checkout)
    accepted = changed.keys() - would_hold(quarantine, merge.vetted, gate_rules, checkout).keys()
    return {path: why for path, why in held.items() if path not in accepted}


def _caught_up_with(quarantine: Git, tip: str, gate_rules: GateRules) -> list[str]:
    """List the trusted commits beyond the base that `tip` has merged. Their content is allowed in `tip`."""
    base = gate_rules.base
    merged = quarantine.merge_bases(tip, gate_rules.trusted) if set(gate_rules.trusted) - {base} else []
    return [oid for oid in merged if not base or (oid != base and not quarantine.is_ancestor(oid, base))]


class _Gate:
    def __init__(self, quarantine: Git, gate_rules: GateRules, checkout: Checkout) -> None:
        self.held: dict[str, str] = {}
        self.trees = Trees(quarantine.directory)
        self._gate_rules = gate_rules
        self._checkout = checkout
        drivers = gate_rules.filter_drivers
        self._filters = None if drivers is None else FilterFinder(drivers, checkout.filter_names)
        self._base = self.trees.of_commit(gate_rules.base)
        self.rewritten: dict[str, str] = {}
        self._ignored: dict[str, bool] = {}
        self._protected = Patterns((*listed("protected"), *gate_rules.rules))
        self._follows_base = {gate_rules.base: True}
        self._quarantine = quarantine
        released = {path: node_of(contents[-1]) for path, contents in gate_rules.released.items()}
        own = {self.trees.edited(self._base, released) if released else self._base, self._base}
        self._links = {self.trees.of_commit(oid): links for oid, links in gate_rules.links.items()}
        for tree in own | {self.trees.of_commit(oid) for oid in gate_rules.trusted}:
            self._protect_link_targets(tree)

    def _concerns_protected(self, path: str) -> bool:
        return bool(self._protected.reason(path)) or self._protected.leads_to_match(path)

    def _protect_link_targets(self, tree: Node) -> None:
        """Protect the targets of protected symlinks, transitively: if `.husky` is a link, its target has the hooks."""
        links = list(self._links[tree] if tree in self._links else links_in(self._quarantine, str(tree.oid)))
        while found := list(filter(self._concerns_protected, links)):
            links = [path for path in links if path not in found]
            more = [
                Rule(literal(step) if step else "/*", f"the protected link {link} leads to it")
                for link in found
                for step in (self.trees.route(tree, link) or ())[1:]
            ]
            self._protected = Patterns((*self._protected.rules, *more))

    def reconciled(self, commits: Sequence[str | None]) -> list[Node]:
        """Return the trees whose content a merge of `commits` may have at a protected path.

        Each tree takes in the others' changes. Where only one commit has changed a path, the older content is not
        allowed, since it would undo that change.
        """
        return [self.trees.caught_up(one, (other for other in commits if other and other != one)) for one in commits]

    def _descends_from_base(self, oid: str) -> bool:
        if oid not in self._follows_base:
            self._follows_base[oid] = self._quarantine.is_ancestor(self._gate_rules.base or oid, oid)
        return self._follows_base[oid]

    def pass_commit(self, oid: str, parents: list[str]) -> None:
        """Check one commit, and rewrite it if it changes a protected path or a parent was rewritten."""
        new_parents = [self.rewritten.get(parent, parent) for parent in parents]
        self._follows_base[oid] = any(map(self._descends_from_base, parents))
        tree = self.trees.of_commit(oid)
        # An amended or rebased copy of the base repeats the user's own changes.
        sifted = self.revert_protected(
            tree, [*self.reconciled(new_parents), *([] if self._follows_base[oid] else [self._base])]
        )
        if (sifted, new_parents) != (tree, parents):
            self.rewritten[oid] = self._write_commit(oid, sifted, new_parents, None)

    def pass_tip(self, own_tip: str, accepted: Sequence[Node]) -> str:
        """Check the tip against the `accepted` trees and return the vetted tip, adding a commit if one is needed.

        Checking each commit is not enough: moving to an old commit changes files with no new commit.
        """
        trees, tip = self.trees, self.rewritten.get(own_tip, own_tip)
        tree = trees.of_commit(tip)
        sifted = self.revert_protected(tree, accepted)
        # A released path is no longer held; if it was edited since, it keeps its released content. A file with a clean
        # filter is added here, since no commit of the task's has its filtered content.
        as_released = {}
        for path in self.held.keys() & self._gate_rules.released.keys():
            own, contents = trees.file_at(trees.of_commit(own_tip), path), self._gate_rules.released[path]
            if not self._is_released(path, own):
                as_released[path] = node_of(contents[-1])
            if path not in as_released or cleaned_from(content_id(own)) in contents[-2:]:
                del self.held[path]
        sifted = trees.edited(sifted, as_released) if as_released else sifted
        return tip if sifted == tree else self._write_commit(tip, sifted, [tip], _RESTORE_MESSAGE)

    def _write_commit(self, model: str, tree: Node, parents: list[str], message: bytes | None) -> str:
        """Write a copy of the commit `model` with another tree and other parents, and without signatures."""
        headers, _, own_message = self.trees.read_commit(model).partition(b"\n\n")
        links = "".join((f"tree {tree.oid}\n", *(f"parent {parent}\n" for parent in parents)))
        raw = links.encode() + _STALE_HEADERS.sub(b"", headers + b"\n") + b"\n" + (message or own_message)
        return self.trees.write_commit(raw)

    def _is_released(self, path: str, node: Node | None) -> bool:
        return content_id(node) in self._gate_rules.released.get(path, ())

    def revert_protected(self, tree: Node, references: Sequence[Node]) -> Node:
        """Return `tree` with each held path reverted to the first reference. Content in any reference is allowed."""
        trees, first = self.trees, references[0]
        changes = {
            path: node
            for path, node in trees.changes(first, tree)
            if all(trees.file_at(other, path) != node for other in references[1:]) and not self._is_released(path, node)
        }
        held = {path: why for path, node in changes.items() if (why := self._by_name(path, node, first))}
        added = (path for path, node in changes.items() if node and path not in held and not trees.at(first, path))
        held |= dict.fromkeys(
            self._ignored_among(list(added)), "your checkout ignores it: a merge would overwrite yours"
        )
        if self._filters:
            rest = {path: node for path, node in changes.items() if path not in held}
            names = self._filters.unfiltered(self._quarantine, trees, rest, [first, self._base], tree)
            held |= {path: f"your clean filter {name} has not run on it" for path, name in names.items()}
        # Holding one path can change where a link leads, so go on until nothing more is found.
        while True:
            result = trees.edited(tree, {path: trees.file_at(first, path) for path in held}) if held else tree
            rest = {path: node for path, node in changes.items() if path not in held}
            if not (more := dict(self._by_structure(result, rest))):
                self.held |= held
                return result
            held |= more

    def _ignored_among(self, paths: list[str]) -> list[str]:
        if not self._gate_rules.hold_ignored:
            return []
        if unknown := [path for path in paths if path not in self._ignored]:
            self._ignored |= dict.fromkeys(unknown, False) | dict.fromkeys(self._checkout.ignored(unknown), True)
        return [path for path in paths if self._ignored[path]]

    def _by_name(self, path: str, node: Node | None, before: Node) -> str | None:
        """Return the reason to hold a changed path that follows from its name, type or content, if there is one."""
        old = self.trees.file_at(before, path)
        if reason := self._gate_rules.reason(
            self._protected, path, old.mode if old else None, node.mode if node else None
        ):
            return reason
        if node and node.mode == FileMode.COMMIT and not self._checkout.has_commit(path, str(node.oid)):
            return "it points to a commit of another repository, which you do not have"
        if _ACTION_FILE.fullmatch(fold(path)) and any(map(self._may_be_action, filter(None, (old, node)))):
            return "CI runs it on push, with CI's secrets"
        return None

    def _may_be_action(self, node: Node) -> bool:
        if node.is_link or self.trees.size(node) > _MAX_ACTION_BYTES:
            return True
        return bool(_ACTION_KEY.search(self.trees.content(node, _MAX_ACTION_BYTES)))

    def _by_structure(self, tree: Node, changes: dict[str, Node | None]) -> Iterator[tuple[str, str]]:
        """Yield (path, reason) for changes that collide with a held path, are unsafe links, or form a git directory."""
        is_git_dir: dict[str, bool] = {}
        for path, node in changes.items():
            if node and self.trees.file_at(tree, path) != node:
                yield path, "it is in the way of a held path"
            elif node and node.is_link and (why := self._bad_link(tree, path, node)):
                yield path, why
            folders = ["", *folders_of(path)]
            # At the root, a git directory's layout would otherwise hold the whole repository.
            for folder in folders if fold(path.partition("/")[0]) in _GIT_LAYOUT else folders[1:]:
                if folder not in is_git_dir:
                    is_git_dir[folder] = self._is_git_dir(self.trees.at(tree, folder))
                if is_git_dir[folder]:
                    yield path, "it is part of an embedded git directory, whose config git would obey"

    def _is_git_dir(self, folder: Node | None) -> bool:
        entries = self.trees.entries(folder)
        names = {fold(name) for name in entries}
        has_head = "head" in names and any(fold(name) == "head" and not node.is_tree for name, node in entries.items())
        return has_head and ("commondir" in names or {"objects", "refs"} <= names)

    def _bad_link(self, tree: Node, path: str, link: Node) -> str | None:
        """Return the reason to hold a symlink that may lead out of the repository or into a protected path."""
        route = self.trees.route(tree, path)
        # After a name, `..` depends on what that name is in the user's checkout, which we cannot know.
        steps = [name for name in self.trees.link_target(link).split("/") if name not in ("", ".")]
        if route is None or ".." in itertools.dropwhile("..".__eq__, steps):
            return "it is a link that may lead out of the repository"
        return "it is a link into a protected path" if any(map(self._concerns_protected, route[1:])) else None
