"""Implements `merge` and `apply`. The result is computed and gated in full before any of the user's files changes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.gate import checkout_update
from agentguard.gate.merge_selection import Incoming, Selector
from agentguard.gate.session import Gate
from agentguard.gate.update_branch import send
from agentguard.git.command import Git
from agentguard.git.objects import TreeReader
from agentguard.git.temp_repo import TempRepo
from agentguard.git.working_copy import skipped_paths, unfinished_operation
from agentguard.protocol.frames import EMPTY_TREE
from agentguard.util import wording

_MAX_NAMED = 20
_FAST_FORWARD = ("merge", "--quiet", "--ff-only", "--no-squash", "--no-autostash", "--no-overwrite-ignore")


class Merged(NamedTuple):
    """The outcome of a merge, squash or apply."""

    how: Literal["merge", "squash", "apply"]
    head: str | None = None  # the new HEAD; None if it has not moved
    files: int = 0
    copied: bool = False  # `head` has the work, but not the branch's own commits
    notices: Sequence[str] = ()


def _refusal(what: str, items: Iterable[str], fix: str) -> AgentGuardError:
    return AgentGuardError(f"{what}: {wording.first_few(sorted(items), _MAX_NAMED)}. Nothing was changed.", fix)


@dataclass(frozen=True)
class Merger:
    """Brings a task's branch into the user's checkout."""

    selector: Selector
    task: str
    branch: str
    vetted: str
    gate: Gate

    @property
    def _scratch(self) -> TempRepo:
        return self.selector.scratch

    @property
    def _user(self) -> Git:
        """Return git for the checkout that receives the work."""
        return self.selector.target.git

    def preview(self, onto: str | None = None) -> tuple[str | None, Incoming]:
        """Return `onto` or else HEAD, and the tree that a merge into it would commit, or its conflicts."""
        head = onto or self._head()
        if head and (self._user.is_ancestor(self.selector.work.tip, onto) if onto else self._is_merged(head)):
            return head, Incoming(self._scratch.tree(head), [], copied=False)
        return head, self.selector.select(head, head or self._scratch.temporary_commit(EMPTY_TREE))

    def _is_merged(self, head: str) -> bool:
        user, work = self._user, self.selector.work
        # After a squash, a task that takes everything back has a tip that HEAD reaches, and still a change to bring.
        is_squashed = work.taken and not user.is_ancestor(work.taken, "HEAD")
        return user.is_ancestor(work.tip, head) and not (is_squashed and self.selector.taken_before(head))

    def merge(self, *, squash: bool, message: str | None = None, checked: str | None = None) -> Merged:
        """Commit the work to the user's current branch, by a fast-forward, a merge commit, copies or a squash.

        With a `message` there is always a commit to carry it. With `checked`, any other resulting tree is refused.
        """
        user, scratch, work = self._user, self._scratch, self.selector.work
        squash |= work.from_edits  # or the user's own uncommitted files would be committed with the work
        head = self._head()
        if head and self._is_merged(head):
            return Merged("squash" if squash else "merge")
        trees = TreeReader(scratch.git)
        edited = set(trees.changes(head, scratch.snapshot()))
        incoming = self.selector.select(head, head or scratch.temporary_commit(EMPTY_TREE))
        tree = self._tree(incoming, edited)
        if checked and tree != checked:
            raise AgentGuardError(
                "your branch has moved since the check began. Nothing was changed.",
                f"Check again: agentguard merge --check {self.task}",
            )
        if (squash or incoming.copied or user.is_ancestor(work.tip, "HEAD")) and tree == scratch.tree(
            head or EMPTY_TREE
        ):
            return Merged("squash" if squash else "merge", copied=True)
        files = len(self._check(trees, head, scratch.temporary_commit(tree, *filter(None, [head])), edited))

        result = None
        if incoming.copied and not squash and head:
            result = self.selector.copies(head, tree)
            squash = result is None
        elif not squash and (not head or (user.is_ancestor(head, work.tip) and self._setting("merge.ff") != "false")):
            result = work.tip if scratch.tree(work.tip) == tree else None
        sign = self._setting("commit.gpgsign") == "true"
        if message or not result:
            parents = [head] if squash else [head, result or work.tip]
            text = f"{message.strip()}\n" if message else self._message(head, squash=squash)
            result = scratch.commit(tree, parents, text, sign=sign)
        notices = [*self._notices(incoming), *(self._unsigned(head, result) if sign else ())]
        merged = Merged("squash" if squash else "merge", result, files, squash or incoming.copied, notices)
        if result != work.tip:
            send(scratch.git, user, result, [head, work.tip])
        self._update(user, (*_FAST_FORWARD, result), head, result, merged)
        return merged

    def apply(self) -> Merged:
        """Apply the work to the checkout's files, leaving HEAD and the index alone."""
        scratch, head = self._scratch, self._head()
        trees = TreeReader(scratch.git)
        ours = scratch.temporary_commit(scratch.snapshot(), *filter(None, [head]))
        work = self.selector.work
        since = self.selector.taken_before(ours) or (scratch.tree(work.start) if work.from_edits else None)
        edited = {
            path for path, node in trees.changes(head, ours).items() if not since or trees.file_at(since, path) != node
        }
        incoming = self.selector.select(head, ours)
        result = scratch.temporary_commit(self._tree(incoming, edited), ours)
        changed = self._check(trees, ours, result, edited)
        if outside := changed & skipped_paths(scratch.user):
            raise _refusal(
                "your sparse checkout leaves out files that the task has changed",
                outside,
                f"Add them (git sparse-checkout add DIRECTORY), or commit the work: agentguard merge {self.task}",
            )
        merged = Merged("apply", files=len(changed), notices=self._notices(incoming))
        # Without this setting git would not write a new file outside the cone.
        command = ("-c", "core.sparseCheckout=false", "read-tree", "-m", "-u", ours, result)
        self._update(scratch.user, command, ours, result, merged)
        return merged

    def _update(self, git: Git, command: Sequence[str], before: str | None, after: str, merged: Merged) -> None:
        work, target = self.selector.work, self.selector.target
        record = {**merged._asdict(), "into": target.base_ref, "tip": work.tip, "start": work.start}
        checkout_update.run(self._scratch, git, command, before=before, after=after, record=record)

    def _head(self) -> str | None:
        if operation := unfinished_operation(self._user):
            raise AgentGuardError(f"your checkout is in the middle of a {operation}.", "Finish or abort that first.")
        return self._user.commit("HEAD")

    def _setting(self, key: str) -> str:
        return self._user.attempt("config", "--type=bool", key).stdout.decode().strip()

    def _tree(self, incoming: Incoming, edited: Iterable[str]) -> str:
        """Return the merged tree, or raise an error that names the conflicts."""
        if incoming.tree:
            return incoming.tree
        if local := set(incoming.conflicts).intersection(edited):
            raise self._in_the_way(local)
        agent = f"agentguard rebase --fix 1 {self.task}"
        fix = f"Have the agent rebase ({agent}), or resolve it yourself: git merge {self.branch}"
        if incoming.copied and (base := self.selector.work.base):
            # `git merge` would bring back what was rewritten away.
            fix = f"Have the agent rebase ({agent}), or resolve it yourself: git cherry-pick {base[:12]}..{self.branch}"
        raise _refusal(f"{self.branch} conflicts with your checkout in", incoming.conflicts, fix)

    def _notices(self, incoming: Incoming) -> list[str]:
        if incoming.other_commits:
            commits = wording.count(incoming.other_commits, "commit")
            return [f"The task built on {commits} of yours that this checkout lacked, whose changes came with it."]
        if incoming.copied and not self.selector.work.from_edits:
            return ["History was rewritten since the task began, so only the task's own changes were taken."]
        return []

    def _unsigned(self, head: str | None, result: str) -> list[str]:
        """Return a notice if any of the new commits is unsigned."""
        span = (result, *([f"^{head}"] if head else []))
        commits = self._scratch.git.run("rev-list", "--header", *span).split("\0")[:-1]
        if not (count := sum("\ngpgsig" not in commit.partition("\n\n")[0] for commit in commits)):
            return []
        return [
            f"commit.gpgSign is set, but {count} of the new commits {'is' if count == 1 else 'are'} not signed: "
            "a task has no key. `merge --squash` makes one signed commit."
        ]

    def _check(self, trees: TreeReader, ours: str | None, result: str, edited: set[str]) -> set[str]:
        """Return the paths that change. Raise AgentGuardError if one is protected or has local edits."""
        if held := self.gate.held_after_merge(self._scratch.git, ours, result, self.selector.work.tip, self.vetted):
            raise _refusal(
                "the result would change protected paths",
                (f"{path} ({why})" for path, why in held.items()),
                f"Read the change with `agentguard diff {self.task}`. If you want it: git merge {self.branch}",
            )
        if blocked := checkout_update.in_the_way(self._user, trees, ours, result, edited):
            raise self._in_the_way(blocked)
        return set(trees.changes(ours, result))

    def _in_the_way(self, paths: Iterable[str]) -> AgentGuardError:
        other = f", or leave them uncommitted: agentguard apply {self.task}" if self.selector.work.from_edits else "."
        return _refusal("your local edits are in the way", paths, f"Commit, stash or move them{other}")

    def _message(self, head: str | None, *, squash: bool) -> str:
        if not squash:
            return f"Merge branch '{self.branch}'\n"
        work = self.selector.work
        span = (work.tip, *(f"^{oid}" for oid in (head, work.base, *work.trusted) if oid))
        subjects = self._scratch.git.run("log", "--reverse", "--no-merges", "--format=* %s", *span)
        return f"Squash branch '{self.branch}'\n\n{subjects}\n"
