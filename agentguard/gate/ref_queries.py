"""Answers what `rm` and `gc` ask of the user's refs. Each task has a branch, so `gc` cannot list them all for each."""

from collections.abc import Collection

from agentguard.gate import branch
from agentguard.git.command import Git, lines


class Refs:
    """Asks git each time. `own` names the user's own branches, which saves listing all."""

    def __init__(self, user: Git, own: Collection[str] | None = None) -> None:
        self.user, self._own = user, own

    def tip(self, name: str) -> str | None:
        return self.user.commit(f"refs/heads/{name}")

    def is_merged(self, commit: str, pushed: Collection[str]) -> bool:
        """Tell whether one of the user's own branches contains a commit. Those in `pushed` are copies of a task's."""
        if self._own is None:
            return branch.is_merged(self.user, commit, branch.own_branch_tips(self.user, pushed))
        tips = self.user.resolve(ref for ref in self._own if ref not in pushed)
        return branch.is_merged(self.user, commit, list(filter(None, tips)))

    def reach(self, commit: str) -> bool:
        """Tell whether any ref contains a commit."""
        return bool(branch.refs_containing(self.user, commit))

    def current(self) -> "Refs":
        """Return a Refs whose answers are not out of date."""
        return self


class RefSnapshot(Refs):
    """Answers for many commits at once, as of its making. Of any other commit it asks git."""

    def __init__(self, user: Git, commits: Collection[str], pushed: Collection[str]) -> None:
        self._tips = branch.branch_tips(user)
        own = branch.own_among(self._tips, pushed)
        super().__init__(user, own)
        self._asked = {*commits, *self._tips.values()}
        present = user.types(self._asked).keys()

        def contained_in(*others: str, tips: Collection[str] = ()) -> set[str]:
            revisions = lines([*present, *(f"^{oid}" for oid in tips)])
            return present - user.run("rev-list", "--stdin", *others, stdin=revisions).split()

        self._merged, self._reached = contained_in(tips=own.values()), contained_in("--not", "--glob=refs/*")

    def tip(self, name: str) -> str | None:
        return self._tips.get(f"refs/heads/{name}")

    def is_merged(self, commit: str, pushed: Collection[str]) -> bool:
        return commit in self._merged if commit in self._asked else super().is_merged(commit, pushed)

    def reach(self, commit: str) -> bool:
        return commit in self._reached if commit in self._asked else super().reach(commit)

    def current(self) -> Refs:
        return Refs(self.user, self._own)
