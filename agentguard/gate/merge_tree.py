"""Merges two commits into a tree, with no checkout, hook or merge driver."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from agentguard.gate.trees import Trees
from agentguard.git.command import Git
from agentguard.git.temp_repo import TempRepo


class MergedTree(NamedTuple):
    """The result of a merge: a tree, or the paths that conflict."""

    tree: str | None  # None if they conflict
    conflicts: list[str]


def merge_bases(git: Git, commit: str, others: Sequence[str]) -> list[str]:
    """List the newest commits that `commit` shares with any of `others`."""
    return git.attempt("merge-base", "--all", commit, *others).stdout.decode().split() if others else []


def merge_trees(scratch: TempRepo, ours: str, theirs: str, since: str | None = None) -> MergedTree:
    """Merge two commits. With `since`, use that commit or tree as the merge base, whatever their history."""
    if since:
        root = scratch.temporary_commit(since)
        ours, theirs = (scratch.temporary_commit(side, root) for side in (ours, theirs))
    options = ("--write-tree", "--name-only", "--no-messages", "-z", "--allow-unrelated-histories")
    done = scratch.git.attempt("merge-tree", *options, ours, theirs)
    if done.returncode not in (0, 1) or not done.stdout:
        # Before 2.38, git cannot do this. libgit2 can, though it does not follow a renamed directory.
        return MergedTree(*Trees(scratch.git.directory).merge(ours, theirs))
    tree, *conflicts = os.fsdecode(done.stdout).split("\0")[:-1]
    # In a file/directory conflict, git renames the file to PATH~SIDE.
    names = {path.removesuffix(f"~{ours}").removesuffix(f"~{theirs}") for path in conflicts}
    return MergedTree(None, sorted(names) or ["a renamed directory"]) if done.returncode else MergedTree(tree, [])
