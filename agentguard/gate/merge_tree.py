"""Merges two commits into a tree, with no checkout, hook or merge driver."""

import os
from collections.abc import Callable
from typing import NamedTuple

from agentguard.git.command import Git
from agentguard.git.temp_repo import TempRepo, temporary_commit

# Merges two commits of a repository where git, before 2.38, cannot. libgit2 can, but follows no renamed directory.
Libgit2Merge = Callable[[Git, str, str], tuple[str | None, list[str]]]


class MergedTree(NamedTuple):
    """The result of a merge: a tree, or the paths that conflict."""

    tree: str | None  # None if they conflict
    conflicts: list[str]


def merge_trees(git: Git, libgit2: Libgit2Merge, ours: str, theirs: str, since: str | None = None) -> MergedTree:
    """Merge two commits. With `since`, use that commit or tree as the merge base, whatever their history."""
    if since:
        root = temporary_commit(git, since)
        ours, theirs = (temporary_commit(git, side, root) for side in (ours, theirs))
    options = ("--write-tree", "--name-only", "--no-messages", "-z", "--allow-unrelated-histories")
    done = git.attempt("merge-tree", *options, ours, theirs)
    if done.returncode not in (0, 1) or not done.stdout:
        return MergedTree(*libgit2(git, ours, theirs))
    tree, *conflicts = os.fsdecode(done.stdout).split("\0")[:-1]
    # In a file/directory conflict, git renames the file to PATH~SIDE.
    names = {path.removesuffix(f"~{ours}").removesuffix(f"~{theirs}") for path in conflicts}
    return MergedTree(None, sorted(names) or ["a renamed directory"]) if done.returncode else MergedTree(tree, [])


class TreeMerger(NamedTuple):
    """Merges in a temporary repository."""

    scratch: TempRepo
    libgit2: Libgit2Merge

    def merge(self, ours: str, theirs: str, since: str | None = None) -> MergedTree:
        return merge_trees(self.scratch.git, self.libgit2, ours, theirs, since)
