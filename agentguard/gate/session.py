"""The gate as the daemon uses it for one job: a worker, the rules, and the answers to the worker's queries."""

import functools
from collections.abc import Iterable
from typing import IO, Any

from agentguard.errors import AgentGuardError
from agentguard.gate import clean_filters, recheck, vetted_store
from agentguard.gate import worker_messages as messages
from agentguard.gate.quarantine import MAX_LIST_BYTES
from agentguard.gate.rules import GateRules
from agentguard.gate.worker_client import Worker
from agentguard.git import working_copy
from agentguard.git.command import Git
from agentguard.git.mirror import history_refs


class Gate:
    """Has a worker check commits against `rules`, and tells it what it must know of the checkout `user`."""

    def __init__(self, worker: Worker, user: Git, rules: GateRules, history: str) -> None:
        self.worker = worker
        self.user = user
        self.rules = rules
        self._history = history
        self._has_commit = functools.cache(functools.partial(working_copy.submodule_has, user))

    def answer(self, query: messages.Query) -> object:
        """Answer a query that changes nothing, and runs no program but git."""
        match query:
            case messages.Ignored(paths) if self.rules.hold_ignored:
                return working_copy.ignored(self.user, paths)
            case messages.HasCommit(path, oid):
                return self._has_commit(path, oid)
            case messages.FilterNames(paths):
                return clean_filters.filter_attributes(self.user, paths)
        raise AgentGuardError("the gate's worker has asked what it may not")

    def call(self, request: messages.Message, kind: object, out: IO[bytes] | None = None) -> Any:
        """Make a request that may lead to queries, and to a path list for `out`."""
        return self.worker.call(request, kind, out=out, most=MAX_LIST_BYTES, answer=self.answer)

    def check(self, tip: str, held_list: IO[bytes] | None = None) -> messages.Verdict:
        """Check the new commits up to `tip`. If the verdict folds the held paths, their list goes to `held_list`."""
        request = messages.Check(tip, self.rules, wants_list=held_list is not None)
        verdict: messages.Verdict = self.call(request, messages.Verdict, held_list)
        return verdict

    def send(self, git: Git, tips: Iterable[str | None]) -> None:
        """Give the worker commits from a temporary repository that has the task's history as an alternate."""
        known = [self.rules.base, *self.rules.trusted, *history_refs(self._history).values()]
        vetted_store.send(self.worker, git, tips, known)

    def held_after_merge(self, git: Git, ours: str | None, result: str, theirs: str, vetted: str) -> dict[str, str]:
        """Return the paths that the gate holds in a merge's result: a rename of ours can carry their edit into a hook.

        `theirs` is the branch: `vetted`, with any commits of the user's on top.
        """
        self.send(git, [ours, result, theirs, vetted])
        held: dict[str, str] = self.call(
            messages.CheckMerge(ours, result, theirs, vetted, self.rules), messages.Reasons
        )
        if not held:
            recheck.check_merge(git, ours, result, theirs, self.rules)
        return held

    def merge_with_libgit2(self, git: Git, ours: str, theirs: str) -> tuple[str | None, list[str]]:
        """Have the worker merge two commits of `git`, which gets the tree. Return that, or the paths that conflict."""
        self.send(git, [ours, theirs])
        tree, conflicts = self.call(messages.MergeTrees(ours, theirs), tuple[messages.Oid | None, list[messages.Text]])
        if tree:
            vetted_store.fetch(self.worker, git, [tree], [ours, theirs])
        return tree, conflicts
