"""Checks a worker's verdict again, in the daemon, since what the worker has parsed may have subverted it.

Only names, modes and ids are compared, as git lists them. No file's content is read.
"""

import functools
from collections.abc import Callable, Iterable

from agentguard.errors import AgentGuardError
from agentguard.gate import path_lists
from agentguard.gate.protected_paths import Patterns, listed
from agentguard.gate.rules import GateRules
from agentguard.git.command import Git, lines
from agentguard.git.objects import Change, Entry, TreeReader, content_id, raw_diff
from agentguard.git.working_copy import folders_of
from agentguard.protocol.frames import EMPTY_TREE


class _Names:
    def __init__(self, git: Git, rules: GateRules, raise_if_ended: Callable[[], None]) -> None:
        self.trees = TreeReader(git)
        self._rules = rules
        self._protected = Patterns((*listed("protected"), *rules.rules))
        self._selections = set(rules.released_selections)
        self._raise_if_ended = raise_if_ended

    def reason(self, path: str, sides: Iterable[Entry | None], new: Entry | None) -> str | None:
        """Return the reason to hold a file, if it is a protected change from each of `sides`."""
        reason = None
        for old in sides:
            if old == new or not (reason := self._rules.reason(self._protected, path, _mode(old), _mode(new))):
                return None
        return reason

    def is_released(self, path: str, new: Entry | None) -> bool:
        released = self._rules.released
        if content_id(new) in released.get(path, ()) or path_lists.is_selected(path, self._selections):
            return True
        return not new and any(folder in released for folder in folders_of(path))  # a released file took its place

    def refuse_unless(self, changes: Iterable[Change], is_accepted: Callable[[Change], bool]) -> None:
        for change in changes:
            self._raise_if_ended()
            if (reason := self.reason(*change)) and not is_accepted(change):
                raise AgentGuardError(
                    f"the gate's worker let {change.path[:200]} through, though {reason}. Its verdict was discarded",
                    "The task may have attacked the worker. Do not trust what `diff` shows of it.",
                )


def _mode(entry: Entry | None) -> int | None:
    return entry.mode if entry else None


def _acceptance(git: Git, names: _Names, tip: str, rules: GateRules) -> Callable[[Change], bool]:
    """Return a test of whether a change is released, or is what the base or a merged trusted commit has."""

    @functools.cache
    def accepted() -> list[str | None]:
        merged = git.merge_bases(tip, rules.trusted)
        return [rules.base, *(oid for oid in merged if not rules.base or not git.is_ancestor(oid, rules.base))]

    def is_accepted(change: Change) -> bool:
        if names.is_released(change.path, change.new):
            return True
        return not names.reason(change.path, (names.trees.file_at(one, change.path) for one in accepted()), change.new)

    return is_accepted


def check_tip(git: Git, tip: str, rules: GateRules, raise_if_ended: Callable[[], None]) -> None:
    """Raise AgentGuardError if the files of `tip` have a protected change that is not the user's."""
    names = _Names(git, rules, raise_if_ended)
    names.refuse_unless(raw_diff(git, "diff-tree", rules.base or EMPTY_TREE, tip), _acceptance(git, names, tip, rules))


def check_commits(git: Git, tip: str, rules: GateRules, raise_if_ended: Callable[[], None]) -> None:
    """Do that for each new commit up to `tip`, and for `tip`: moving to an old commit changes files with no new one."""
    names, end_of_chain = _Names(git, rules, raise_if_ended), [tip]

    def follow(header: str) -> None:
        commit, *parents = header.split()
        end_of_chain[:] = parents if end_of_chain == [commit] else []

    own = lines([f"{tip}^{{commit}}", *(f"^{oid}" for oid in (rules.base, *rules.trusted) if oid)])
    each = raw_diff(git, "log", "--format=%H %P", "--root", "-c", "--stdin", stdin=own, on_header=follow)
    names.refuse_unless(each, _acceptance(git, names, tip, rules))
    if end_of_chain != [rules.base]:  # a single line of commits from the base has no other change than theirs
        check_tip(git, tip, rules, raise_if_ended)


def check_merge(git: Git, ours: str | None, result: str, theirs: str, rules: GateRules) -> None:
    """Raise AgentGuardError if a merge changes a protected path that the branch `theirs` has as the base does."""
    names = _Names(git, rules, lambda: None)

    def is_accepted(change: Change) -> bool:
        at_base = names.trees.file_at(rules.base, change.path)
        return not names.reason(change.path, [at_base], change.new) or at_base != names.trees.file_at(
            theirs, change.path
        )

    names.refuse_unless(raw_diff(git, "diff-tree", ours or EMPTY_TREE, result), is_accepted)
