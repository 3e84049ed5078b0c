"""`merge` and `apply`: the result is worked out and gated in full before a file of the user's is touched."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from agentguard.errors import Failure
from agentguard.workspace import branch, gate
from agentguard.workspace.checkout import folders_of
from agentguard.workspace.combine import combine
from agentguard.workspace.delivery import planted, send
from agentguard.workspace.git import Git
from agentguard.workspace.scratch import Scratch
from agentguard.workspace.trees import Node, Trees

_UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
_MAX_NAMED = 20


def _refusal(what: str, items: Iterable[str], fix: str) -> Failure:
    named = sorted(items)
    more = f" and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
    return Failure(f"{what}: {', '.join(named[:_MAX_NAMED])}{more}. Nothing was changed.", fix)


@dataclass(frozen=True)
class Merger:
    user: Git  # in the checkout that receives the work
    bench: Scratch
    task: str
    branch: str
    theirs: str  # the branch's tip
    vetted: str
    terms: gate.Terms
    from_edits: bool  # the base is a snapshot of the user's uncommitted changes
    taken: str | None  # the branch's tip when it was last applied or squashed

    def merge(self, *, squash: bool) -> tuple[str | None, int]:
        """The new HEAD and the number of files changed; None if there was nothing to merge."""
        user, bench, theirs = self.user, self.bench, self.theirs
        head = self._head()
        if head and user.is_ancestor(theirs, head):
            return None, 0
        trees = Trees(bench.git.directory)
        before = trees.of_commit(head)
        edited = {path for path, _ in trees.changes(before, trees.of_tree(bench.snapshot()))}
        if not squash and (head is None or user.is_ancestor(head, theirs)):
            changed = self._check(trees, head, theirs, edited)
            branch.fast_forward(user, theirs)
            return theirs, changed
        ours = head or bench.commit(str(before.oid), [], "no commit yet")
        tree = self._combine(ours, self._taken_before(trees, ours), edited)
        if squash and tree == str(before.oid):
            return None, 0
        parents = [head] if squash else [head, theirs]
        changed = self._check(trees, head, bench.commit(tree, parents, "unchecked"), edited)
        sign = user.attempt("config", "--type=bool", "commit.gpgsign").stdout.strip() == b"true"
        result = bench.commit(tree, parents, self._message(head, squash=squash), sign=sign)
        send(bench.git, user, result, [head, theirs])
        branch.fast_forward(user, result)
        return result, changed

    def apply(self) -> int:
        """Change the files alone, and not HEAD or the index. Returns how many."""
        bench, head = self.bench, self._head()
        trees = Trees(bench.git.directory)
        ours = bench.commit(bench.snapshot(), [head], "the checkout")
        since = self._taken_before(trees, ours)
        edited = {
            path
            for path, node in trees.changes(trees.of_commit(head), trees.of_commit(ours))
            if not since or trees.file_at(trees.of_commit(since), path) != node
        }
        result = bench.commit(self._combine(ours, since, edited), [ours], "the result")
        changed = self._check(trees, ours, result, edited)
        bench.user.run("read-tree", "-m", "-u", ours, result)
        return changed

    def _taken_before(self, trees: Trees, ours: str) -> str | None:
        """The commit of the branch whose content the user has, though no history of theirs says so."""
        brought = self.terms.base if self.from_edits else None
        if self.taken and self.bench.git.types([self.taken]):
            again = combine(self.bench, ours, self.taken, brought).tree
            if again == str(trees.of_commit(ours).oid):  # else they have undone it since
                return self.taken
        return brought

    def _head(self) -> str | None:
        places = self.user.run("rev-parse", *(word for name in _UNFINISHED for word in ("--git-path", name)))
        if any(os.path.exists(os.path.join(self.user.directory, path)) for path in places.split("\n")):
            raise Failure("your checkout is in the middle of a merge or rebase.", "Finish or abort that first.")
        return self.user.commit("HEAD")

    def _combine(self, ours: str, since: str | None, edited: Iterable[str]) -> str:
        tree, conflicts = combine(self.bench, ours, self.theirs, since)
        if tree:
            return tree
        if local := set(conflicts).intersection(edited):
            raise self._in_the_way(local)
        raise _refusal(
            f"{self.branch} conflicts with your checkout in",
            conflicts,
            f"Have the agent rebase (agentguard sync {self.task}; agentguard resume {self.task}), "
            f"or resolve it yourself: git merge {self.branch}",
        )

    def _check(self, trees: Trees, ours: str | None, result: str, edited: set[str]) -> int:
        if held := planted(self.bench.git, ours, result, self.theirs, self.vetted, self.terms):
            raise _refusal(
                "the result would change protected paths",
                (f"{path} ({why})" for path, why in held.items()),
                f"Read the change with `agentguard diff {self.task}`. If you want it: git merge {self.branch}",
            )
        before = trees.of_commit(ours)
        changed = dict(trees.changes(before, trees.of_commit(result)))
        blocked = {path for path in edited if changed.keys() & {path, *folders_of(path)}}
        blocked |= {found for path, node in changed.items() if node for found in self._untracked(trees, before, path)}
        if blocked:
            raise self._in_the_way(blocked)
        return len(changed)

    def _untracked(self, trees: Trees, tracked: Node, path: str) -> list[str]:
        """What stands where a new file or its directories would go. git would overwrite it if it is ignored."""
        for step in (*folders_of(path), path):
            full = os.path.join(self.user.directory, step)
            is_folder = step != path and os.path.isdir(full) and not os.path.islink(full)
            if not is_folder:
                return [step] if os.path.lexists(full) and not trees.at(tracked, step) else []
        return []

    def _in_the_way(self, paths: Iterable[str]) -> Failure:
        other = f", or leave them uncommitted: agentguard apply {self.task}" if self.from_edits else "."
        return _refusal("your local edits are in the way", paths, f"Commit, stash or move them{other}")

    def _message(self, head: str | None, *, squash: bool) -> str:
        if not squash:
            return f"Merge branch '{self.branch}'\n"
        span = (self.theirs, *(f"^{oid}" for oid in (head, self.terms.base if self.from_edits else None) if oid))
        subjects = self.bench.git.run("log", "--reverse", "--no-merges", "--format=* %s", *span)
        return f"Squash branch '{self.branch}'\n\n{subjects}\n"
