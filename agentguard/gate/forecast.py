"""Works out which tasks' branches are merged, and which would conflict. It reads only the user's repository."""

import itertools
import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from agentguard.gate import branch
from agentguard.gate.merge_tree import merge_trees
from agentguard.git import packs
from agentguard.git.command import Git, GitCommandError, lines
from agentguard.git.temp_repo import temp_repo

MAX_TASKS = 50  # the newest unmerged ones of a repository
MAX_PATHS = 50  # of one conflict
_MAX_CHANGED = 20_000


class TaskBranch(NamedTuple):
    """What the forecast needs of a task's record."""

    ref: str
    tip: str
    target: str | None  # the ref that it began on
    snapshot: str | None  # its base, if that is a commit of the user's uncommitted changes
    squashed: tuple[str, str] | None
    pushed: tuple[str, ...]


class Outlook(NamedTuple):
    """Whether a branch is merged, and else its conflicts by the name of the other task or of its target."""

    merged: bool
    conflicts: dict[str, list[str]]


class _Changed(NamedTuple):
    paths: frozenset[str]
    directories: frozenset[str]

    def overlaps(self, other: "_Changed") -> bool:
        return bool(self.paths & other.paths or self.paths & other.directories or self.directories & other.paths)


class Forecaster:
    """Forecasts for one repository. It remembers its last answers, and so only merges commits that are new."""

    def __init__(self) -> None:
        self._changed: dict[tuple[str, str], _Changed] = {}
        self._conflicts: dict[tuple[str, str, str | None], list[str]] = {}

    def forecast(self, user: Git, tasks: Mapping[str, TaskBranch], scratch_parent: str) -> dict[str, Outlook]:
        """Return the outlook of each task. They are given the oldest first. Blocks."""
        refs = branch.branch_tips(user)
        tips = {name: refs.get(task.ref, task.tip) for name, task in tasks.items()}
        merged = _merged(user, tasks, tips, refs)
        found = {name: Outlook(name in merged, {}) for name in tasks}
        pending = [name for name, task in tasks.items() if name not in merged and task.ref in refs][-MAX_TASKS:]
        if not pending:
            return found
        earlier_changed, earlier_conflicts = self._changed, self._conflicts
        self._changed, self._conflicts = {}, {}
        with temp_repo(user, scratch_parent) as scratch:
            git = packs.limited(scratch.git)

            def conflicts(ours: str, theirs: str, since: str | None) -> list[str]:
                if (paths := earlier_conflicts.get(key := (ours, theirs, since))) is None:
                    paths = merge_trees(git, lambda *_: (None, []), *key).conflicts[:_MAX_CHANGED]
                self._conflicts[key] = paths
                return paths

            changed = {}
            for name in pending:
                task, target = tasks[name], refs.get(tasks[name].target or "")
                key = (task.snapshot or target or "", tips[name])
                changed[name] = self._changed[key] = earlier_changed.get(key) or _changed_since(git, *key)
                if target and (paths := conflicts(target, tips[name], task.snapshot)):
                    found[name].conflicts[branch.short_name(task.target)] = paths[:MAX_PATHS]
            for one, other in itertools.combinations(pending, 2):
                if changed[one].overlaps(changed[other]):
                    # Between two different bases lie commits of the user's, with which only the target conflicts.
                    both = frozenset.union(*changed[one]) & frozenset.union(*changed[other])
                    if paths := [path for path in conflicts(tips[one], tips[other], None) if path in both]:
                        found[one].conflicts[other] = found[other].conflicts[one] = paths[:MAX_PATHS]
        return found


def _merged(
    user: Git, tasks: Mapping[str, TaskBranch], tips: Mapping[str, str], refs: Mapping[str, str]
) -> Collection[str]:
    """Name the tasks whose commits a branch of the user's has, with two git commands for all of them."""
    needed = {}
    for name, task in tasks.items():
        squashed, into = task.squashed or (None, "")
        needed[name] = {into} if squashed == tips[name] else {tips[name]}
        if tips[name] != task.tip and user.is_ancestor(tips[name], task.tip):
            needed[name] = {task.tip}  # the user has set the branch back
    own = branch.own_among(refs, {ref for task in tasks.values() for ref in task.pushed}).values()
    present = user.types(set().union(*needed.values()))
    outside = user.run("rev-list", "--stdin", stdin=lines([*present, *(f"^{oid}" for oid in own)])).split()
    inside = present.keys() - outside
    return {name for name, commits in needed.items() if commits <= inside}


def _changed_since(git: Git, base: str, tip: str) -> _Changed:
    """List what `tip` has changed since it forked from `base`. With no such fork, all its files count."""
    try:
        listing = git.fields("diff-tree", "-r", "-z", "--no-renames", "--name-only", "--merge-base", base, tip)
        paths = frozenset(itertools.islice(listing, _MAX_CHANGED))
    except GitCommandError:
        paths = frozenset(itertools.islice(git.fields("ls-tree", "-r", "-z", "--name-only", tip), _MAX_CHANGED))
    directories: set[str] = set()
    for path in paths:
        parent = path
        while (parent := os.path.dirname(parent)) and parent not in directories:
            directories.add(parent)
    return _Changed(paths, frozenset(directories))
