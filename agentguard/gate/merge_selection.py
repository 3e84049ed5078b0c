"""Works out what a merge brings into the user's branch.

That is what `diff` shows, and besides it only commits that the task built on and that the user still has on a branch.
git's own merge would also bring back whatever either side has since rewritten out of its history.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agentguard.gate.cherry_pick import list_commits, rebuild, without
from agentguard.gate.merge_tree import MergedTree, TreeMerger
from agentguard.git.command import lines
from agentguard.git.objects import TreeReader, changed_lines
from agentguard.git.repository import Repository
from agentguard.git.temp_repo import TempRepo

_MAX_REFLOG = 10_000


class Work(NamedTuple):
    """A task's branch, and what it builds on."""

    tip: str
    start: str  # the tree against which `diff` shows it
    base: str | None
    base_ref: str | None
    trusted: Sequence[str]
    from_edits: bool  # the base is a snapshot of the user's uncommitted changes
    taken: str | None  # the tip when it was last merged or applied
    taken_start: str | None
    began: int  # in seconds since the epoch
    refs_at_start: Mapping[str, str]  # the user's, if still known; a reflog's times are only to the second


class Incoming(NamedTuple):
    """The merged tree or its conflicts, and how the work may be committed."""

    tree: str | None  # None if it conflicts
    conflicts: list[str]
    copied: bool  # the branch's history must not be merged; only copies of its commits may land
    other_commits: int = 0  # the user's own, which come with it


@dataclass(frozen=True)
class Selector:
    """Selects the changes that a merge takes from a task's branch, leaving out history that was rewritten away."""

    merger: TreeMerger
    work: Work
    target: Repository
    started: Repository  # the same repository, with the branch on which the task began as its base

    @property
    def scratch(self) -> TempRepo:
        return self.merger.scratch

    def select(self, head: str | None, ours: str) -> Incoming:
        """Merge the work into `ours`, which is `head` or a commit of the checkout's files on top of it."""
        git, work = self.scratch.git, self.work
        since = self.taken_before(ours)
        if work.from_edits:
            return Incoming(*self.merger.merge(ours, work.tip, since or work.start), copied=True)
        merged_before = bool(since and head and work.taken and git.is_ancestor(work.taken, head))
        plain = self.merger.merge(ours, work.tip, None if merged_before else since)
        if not head or not work.base:
            return Incoming(*plain, copied=False)
        lacking = self._lacking(head)
        rewritten = self._is_rewritten(lacking, head)
        if not rewritten and (lacking or git.is_ancestor(work.base, work.tip)):
            others = int(git.run("rev-list", "--count", *lacking, f"^{head}")) if lacking else 0
            return Incoming(*plain, copied=not lacking and self._repeats(head), other_commits=others)
        own = self.merger.merge(ours, work.tip, since or work.start)
        if rewritten:
            own = own if own.tree else self._resolved(head, ours, since or work.start, own)
            return Incoming(*own, copied=plain != own or self._brings_back(work.tip, lacking, head))
        if self._is_part_of(plain, own, ours) and not self._has_amended_base(work.base):
            return Incoming(*plain, copied=False)
        return Incoming(*own, copied=True)

    def copies(self, head: str, tree: str) -> str | None:
        """Copy the task's commits onto `head`, ending at `tree`. Return None if they hold what was rewritten away."""
        git, work, lacking = self.scratch.git, self.work, self._lacking(head)
        own = list_commits(git, [work.tip], [head, work.base, *work.trusted])
        # A rebase in the task copies the user's old commits along with its own.
        old = list_commits(git, [*lacking, head], [work.tip]) + (list_commits(git, lacking, [head]) if lacking else [])
        tip = rebuild(self.merger, without(own, old), head, tree)
        return None if self._brings_back(tip, lacking, head) else tip

    def taken_before(self, ours: str) -> str | None:
        """Return the tree of the work that `ours` has already, moved onto what the task now builds on."""
        scratch, work = self.scratch, self.work
        if not work.taken or not scratch.git.types([work.taken]):
            return None
        then = work.taken_start or (work.base if work.from_edits else None)
        if self.merger.merge(ours, work.taken, then).tree != scratch.tree(ours):
            return None  # the user has undone it since
        moved = self.merger.merge(work.taken, work.start, then).tree if then and then != work.start else None
        return moved or scratch.tree(work.taken)

    def _resolved(self, head: str, ours: str, since: str, conflicted: MergedTree) -> MergedTree:
        """Merge again, if the branch has been rebased onto the rewritten history and these conflicts resolved there.

        The resolution must add no line that `diff` does not show as added: it would be one that the user took out.
        """
        git, work, trees = self.scratch.git, self.work, TreeReader(self.scratch.git)
        shared = [oid for oid in git.merge_bases(work.tip, [head]) if not git.is_ancestor(oid, work.base or head)]
        if not shared:
            return conflicted
        newer = {path: trees.file_at(shared[0], path) for path in conflicted.conflicts}
        again = self.merger.merge(ours, work.tip, trees.edited(since, newer))
        if again.tree and all(
            changed_lines(git, "+", ours, again.tree, path) <= changed_lines(git, "+", work.start, work.tip, path)
            for path in newer
        ):
            return again
        return conflicted

    def _has_amended_base(self, base: str) -> bool:
        """Tell whether the branch has another version of the base commit, whose every change is then meant."""
        git = self.scratch.git
        (original,) = list_commits(git, [base], [], "-n1")
        own = list_commits(git, [self.work.tip], [base])
        return any((one.parents, one.author) == (original.parents, original.author) for one in own)

    def _lacking(self, head: str) -> list[str]:
        """List the user's commits under the work that `head` does not reach."""
        git, work = self.scratch.git, self.work
        beneath = {work.base or head, *git.merge_bases(work.tip, work.trusted)}
        return [oid for oid in sorted(beneath) if not git.is_ancestor(oid, head)]

    def _is_rewritten(self, lacking: Sequence[str], head: str) -> bool:
        """Tell whether the user has taken any of these commits off a branch of theirs."""
        if not lacking:
            return False
        git, user, work, started = self.scratch.git, self.target.git, self.work, self.started
        homes = [user.commit(work.base_ref)] if work.base_ref else list(started.refs.values())
        if homes == [None]:  # that branch was renamed or deleted
            homes = [oid for name, oid in started.refs.items() if name.startswith("refs/heads/")]
        if work.base and work.base in lacking and not self._reach(homes, [work.base]):
            return True
        if not self._reach([*homes, *started.trusted, *self.target.trusted], lacking):
            return True
        # A remote ref or another branch may still have what the user has amended away.
        coming = set(git.run("rev-list", *lacking, f"^{head}").split())
        names = {name for name, oid in started.refs.items() if oid in started.trusted} | {self.target.base_ref}
        for name in (name for name in names if name and name.startswith("refs/heads/")):
            earlier = lines(self._tips_since_the_start(name))
            if coming.intersection(user.run("rev-list", "--stdin", f"^{name}", "--", stdin=earlier).split()):
                return True
        return False

    def _tips_since_the_start(self, branch: str) -> Iterator[str]:
        """Yield the commits that a branch has been at while the task has existed, from its reflog."""
        options = ("--walk-reflogs", f"-n{_MAX_REFLOG}", "--no-show-signature", "--date=unix", "--format=%H %gd")
        reflog = self.target.git.attempt("log", *options, branch, "--").stdout
        for oid, time in re.findall(rb"(?m)^(\w+) .*@\{(\d+)\}$", reflog):
            yield oid.decode()
            was_first = oid.decode() == self.work.refs_at_start.get(branch)
            if int(time) < self.work.began or (int(time) == self.work.began and was_first):
                return

    def _reach(self, tips: Sequence[str | None], commits: Sequence[str]) -> bool:
        """Tell whether all of `commits` are reachable from `tips`."""
        revisions = lines([*commits, *(f"^{oid}" for oid in tips if oid)])
        return not self.scratch.git.run("rev-list", "-n1", "--stdin", stdin=revisions)

    def _brings_back(self, tip: str, old: Sequence[str], head: str) -> bool:
        """Tell whether `tip` has an object that `head` lacks and the `old` commits have."""

        def objects(*tips: str) -> set[str]:
            options = ("--objects", "--no-object-names", "--missing=allow-any")
            return set(self.scratch.git.run("rev-list", *options, *tips, f"^{head}", f"^{head}^{{tree}}").split())

        return bool(old) and bool(objects(tip) & objects(*old))

    def _repeats(self, head: str) -> bool:
        """Tell whether `head` has copies of the task's commits, as after the user has rebased what they merged."""
        git, tip = self.scratch.git, self.work.tip
        theirs = list_commits(git, [tip], [head], "--no-merges")
        authors = {one.author for one in list_commits(git, [head], [tip])}
        if not (copied := [one.oid for one in theirs if one.author in authors and one.parents]):
            return False
        marks = git.run("rev-list", "--cherry-mark", "--right-only", f"{head}...{tip}").split()
        return any(f"={oid}" in marks and self.scratch.tree(oid) != self.scratch.tree(f"{oid}^") for oid in copied)

    def _is_part_of(self, part: MergedTree, whole: MergedTree, ours: str) -> bool:
        """Tell whether `part` changes nothing that `diff` did not show."""
        if not part.tree:
            return not whole.tree
        if whole.tree:
            return self.merger.merge(whole.tree, part.tree, since=ours).tree == whole.tree

        def changed(old: str, new: str) -> set[str]:
            return set(self.scratch.git.run("diff-tree", "-r", "-z", "--name-only", old, new).split("\0"))

        return changed(ours, part.tree) <= changed(self.work.start, self.work.tip)
