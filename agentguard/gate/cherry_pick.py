"""Copies commits onto another commit, as `git cherry-pick` does, but with no checkout, hook or merge driver."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from agentguard.gate.merge_tree import TreeMerger
from agentguard.git.command import Git, lines
from agentguard.protocol.frames import EMPTY_TREE

MADE_BY_AGENTGUARD = "agentguard made this commit"

_MAX_COPIED = 200  # each takes five git commands
_VARIABLES = tuple(f"GIT_{role}_{part}" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL", "DATE"))
_FORMAT = "%x00".join(("%H", "%P", "%an", "%ae", "%ad", "%cn", "%ce", "%cd", "%B"))


class Commit(NamedTuple):
    """A commit's id, parents, author, committer and message."""

    oid: str
    parents: tuple[str, ...]
    people: tuple[str, ...]  # the name, address and date of its author, then of its committer
    message: str

    @property
    def author(self) -> tuple[str, ...]:
        """The author's name and address and the author's date, which even an amend keeps."""
        return self.people[:3]

    @property
    def authorship(self) -> tuple[str, ...]:
        """Return the author, the author's date and the subject, which a rebase or a cherry-pick keeps."""
        return *self.author, self.message.partition("\n")[0]

    @property
    def is_automatic(self) -> bool:
        """Tell whether agentguard made this commit."""
        return MADE_BY_AGENTGUARD in self.message


def list_commits(git: Git, tips: Iterable[str], excluded: Iterable[str | None], *options: str) -> list[Commit]:
    """List the commits that `tips` reach and `excluded` do not, the oldest first."""
    revisions = lines([*tips, *(f"^{oid}" for oid in excluded if oid)])
    form = ("-z", "--reverse", "--topo-order", "--date=raw", f"--format={_FORMAT}")
    fields = git.run("log", *form, *options, "--stdin", stdin=revisions).split("\0")[:-1]
    rows = (fields[start : start + 9] for start in range(0, len(fields), 9))
    return [Commit(oid, tuple(parents.split()), tuple(people), message) for oid, parents, *people, message in rows]


def without(commits: Iterable[Commit], copies: Iterable[Commit]) -> list[Commit]:
    """Leave out the commits of which `copies` has a copy."""
    known = {one.authorship for one in copies}
    return [one for one in commits if one.authorship not in known]


def cherry_pick(merger: TreeMerger, commits: Sequence[Commit], onto: str) -> tuple[str, list[str]]:
    """Copy commits onto `onto`. Return the last copy, and the paths of any conflict that stopped the copying.

    Merge commits are passed over, and so are commits whose changes are there already.
    """
    scratch = merger.scratch
    tree = scratch.tree(onto)
    for commit in [one for one in commits if len(one.parents) < 2][:_MAX_COPIED]:
        parent = commit.parents[0] if commit.parents else EMPTY_TREE
        picked, conflicts = merger.merge(onto, commit.oid, since=parent)
        if not picked:
            return onto, conflicts
        if picked != tree:
            people = dict(zip(_VARIABLES, commit.people, strict=True))
            people |= {name: f"@{value}" for name, value in people.items() if name.endswith("DATE")}
            git = replace(scratch.git, env={**scratch.git.env, **people})
            done = git.attempt("commit-tree", "-p", onto, picked, stdin=os.fsencode(commit.message))
            if done.returncode:  # git refuses the name or the date
                break
            onto, tree = done.stdout.decode().strip(), picked
    return onto, []


def rebuild(merger: TreeMerger, commits: Sequence[Commit], onto: str, tree: str, *, merged: Iterable[str] = ()) -> str:
    """Copy the commits, and add one for whatever then still differs from `tree`. That one also merges `merged`."""
    scratch = merger.scratch
    tip, _ = cherry_pick(merger, commits, onto)
    others = [oid for oid in merged if not scratch.git.is_ancestor(oid, tip)]
    if scratch.tree(tip) == tree and not others:
        return tip
    return scratch.commit(tree, [tip, *others], f"Add the rest of the task's work\n\n{MADE_BY_AGENTGUARD}.\n")
