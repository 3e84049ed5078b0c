"""Works out what a merge brings into the user's branch.

That is what `diff` shows, and besides it only commits that the task built on and that the user still has on a branch.
git's own merge would also bring back whatever either side has since rewritten out of its history.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agentguard.gate.cherry_pick import list_commits, rebuild, without
from agentguard.gate.merge_tree import MergedTree, merge_bases, merge_trees
from agentguard.git.command import lines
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


class Incoming(NamedTuple):
    """The merged tree or its conflicts, and how the work may be committed."""

    tree: str | None  # None if it conflicts
    conflicts: list[str]
    copied: bool  # the branch's history must not be merged; only copies of its commits may land
    other_commits: int = 0  # the user's own, which come with it


@dataclass(frozen=True)
class Selector:
    """Selects the changes that a merge takes from a task's branch, leaving out history that was rewritten away."""

    scratch: TempRepo
    work: Work
    target: Repository
    started: Repository  # the same repository, with the branch on which the task began as its base

    def select(self, head: str | None, ours: str) -> Incoming:
        """Merge the work into `ours`, which is `head` or a commit of the checkout's files on top of it."""
        git, work = self.scratch.git, self.work
        since = self.taken_before(ours)
        if work.from_edits:
            return Incoming(*merge_trees(self.scratch, ours, work.tip, since or work.start), copied=True)
        merged_before = bool(since and head and work.taken and git.is_ancestor(work.taken, head))
        plain = merge_trees(self.scratch, ours, work.tip, None if merged_before else since)
        if not head or not work.base:
            return Incoming(*plain, copied=False)
        lacking = self._lacking(head)
        rewritten = self._is_rewritten(lacking, head)
        if not rewritten and (lacking or git.is_ancestor(work.base, work.tip)):
            others = int(git.run("rev-list", "--count", *lacking, f"^{head}")) if lacking else 0
            return Incoming(*plain, copied=not lacking and self._repeats(head), other_commits=others)
        own = merge_trees(self.scratch, ours, work.tip, since or work.start)
        if rewritten:
            return Incoming(*own, copied=plain != own or self._brings_back(work.tip, lacking, head))
        if self._is_part_of(plain, own, ours):
            return Incoming(*plain, copied=False)
        return Incoming(*own, copied=True)

    def copies(self, head: str, tree: str) -> str | None:
        """Copy the task's commits onto `head`, ending at `tree`. Return None if they hold what was rewritten away."""
        git, work, lacking = self.scratch.git, self.work, self._lacking(head)
        own = list_commits(git, [work.tip], [head, work.base, *work.trusted])
        # A rebase in the task copies the user's old commits along with its own.
        old = list_commits(git, [*lacking, head], [work.tip]) + (list_commits(git, lacking, [head]) if lacking else [])
        tip = rebuild(self.scratch, without(own, old), head, tree)
        return None if self._brings_back(tip, lacking, head) else tip

    def taken_before(self, ours: str) -> str | None:
        """Return the tree of the work that `ours` has already, moved onto what the task now builds on."""
        scratch, work = self.scratch, self.work
        if not work.taken or not scratch.git.types([work.taken]):
            return None
        then = work.taken_start or (work.base if work.from_edits else None)
        if merge_trees(scratch, ours, work.taken, then).tree != scratch.tree(ours):
            return None  # the user has undone it since
        moved = merge_trees(scratch, work.taken, work.start, then).tree if then and then != work.start else None
        return moved or scratch.tree(work.taken)

    def _lacking(self, head: str) -> list[str]:
        """List the user's commits under the work that `head` does not reach."""
        git, work = self.scratch.git, self.work
        beneath = {work.base or head, *merge_bases(git, work.tip, work.trusted)}
        return [oid for oid in sorted(beneath) if not git.is_ancestor(oid, head)]

    def _is_rewritten(self, lacking: Sequence[str], head: str) -> bool:
        """Tell whether the user has taken any of these commits off a branch of theirs."""
        if not lacking:
            return False
        git, user, work, started = self.scratch.git, self.target.git, self.work, self.started
        homes = [started.refs.get(work.base_ref)] if work.base_ref else list(started.refs.values())
        if work.base and work.base in lacking and not self._reach(homes, [work.base]):
            return True
        if not self._reach([*homes, *started.trusted, *self.target.trusted], lacking):
            return True
        # A remote ref or another branch may still have what the user has amended away.
        coming = set(git.run("rev-list", *lacking, f"^{head}").split())
        names = {name for name, oid in started.refs.items() if oid in started.trusted} | {self.target.base_ref}
        for name in (name for name in names if name and name.startswith("refs/heads/")):
            earlier = user.attempt("rev-list", "--walk-reflogs", f"-n{_MAX_REFLOG}", name, "--").stdout
            if coming.intersection(user.run("rev-list", "--stdin", f"^{name}", "--", stdin=earlier).split()):
                return True
        return False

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
        copied = {one.oid for one in theirs} - {one.oid for one in without(theirs, list_commits(git, [head], [tip]))}
        if not copied:
            return False
        marks = git.run("rev-list", "--cherry-mark", "--right-only", f"{head}...{tip}").split()
        return any(f"={oid}" in marks and self.scratch.tree(oid) != self.scratch.tree(f"{oid}^") for oid in copied)

    def _is_part_of(self, part: MergedTree, whole: MergedTree, ours: str) -> bool:
        """Tell whether `part` changes nothing that `diff` did not show."""
        if not part.tree:
            return not whole.tree
        if whole.tree:
            return merge_trees(self.scratch, whole.tree, part.tree, since=ours).tree == whole.tree

        def changed(old: str, new: str) -> set[str]:
            return set(self.scratch.git.run("diff-tree", "-r", "-z", "--name-only", old, new).split("\0"))

        return changed(ours, part.tree) <= changed(self.work.start, self.work.tip)
