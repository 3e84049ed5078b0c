"""Runs the gate on a task's `git push`, in a quarantine of its own. All calls block."""

import os
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import IO

from agentguard.errors import AgentGuardError
from agentguard.gate import check
from agentguard.gate.quarantine import CHECK_SECONDS, Quarantine
from agentguard.git.command import GitCommandError
from agentguard.git.mirror import history_refs
from agentguard.policy.pushes import Change

_MAX_HAVES = 256


class PushCheck:
    """Holds the objects of one push, and tells how it changes each ref and which paths the gate would hold."""

    def __init__(self, quarantine: Quarantine, gate_rules: check.GateRules) -> None:
        self._quarantine = quarantine
        self._git = quarantine.git
        self._gate_rules = gate_rules

    def _cut(self, file: IO[bytes], start: int) -> str:
        """Copy `file` from the offset `start` into the quarantine, and return the copy's path."""
        file.seek(start)
        with open(os.path.join(self._quarantine.directory, "incoming"), "wb") as pack:
            shutil.copyfileobj(file, pack)
        return pack.name

    def take(self, body: IO[bytes], start: int) -> None:
        """Check and index the task's pack. It is thin: it omits what the remote has, which may be more than we have."""
        self._quarantine.take(self._cut(body, start), thin=True)

    def lacks(self, oids: Collection[str]) -> set[str]:
        """Return those of `oids` that are missing here."""
        return set(oids) - self._git.types(oids).keys()

    def haves(self) -> list[str]:
        """List the commits to send as `have` lines in a fetch, those of remote-tracking refs first."""
        refs = history_refs(self._quarantine.history)
        remote_first = sorted(refs, key=lambda ref: not ref.startswith("refs/remotes/"))
        return list(dict.fromkeys(refs[ref] for ref in remote_first))[:_MAX_HAVES]

    def learn(self, answer: IO[bytes], start: int) -> None:
        """Index a pack that was fetched from the remote.

        There is no strict check: old history often fails it, and none of this is passed on.
        """
        with open(self._cut(answer, start), "rb") as pack:
            try:
                self._git.run("index-pack", "--stdin", "--fix-thin", stdin=pack, timeout=CHECK_SECONDS)
            except GitCommandError:
                raise AgentGuardError("what the remote repository has cannot be read") from None

    def change(self, old: str | None, new: str | None) -> Change:
        """Classify a ref update as a creation, a deletion, a fast-forward update or an overwrite."""
        if not new or not old:
            return "create" if new else "delete"
        is_commit = self._git.types([old, new]) == {old: "commit", new: "commit"}
        return "update" if is_commit and self._git.is_ancestor(old, new) else "overwrite"

    def held(self, new: str, accepted: Sequence[str]) -> dict[str, str]:
        """Return the paths that the gate holds in the commits up to `new`, with reasons.

        `accepted` are commits of the remote that may be built on, besides the user's own.
        """
        if not (tip := self._git.commit(new)):
            raise AgentGuardError("a ref does not lead to a commit that is known here")
        gate_rules = replace(self._gate_rules, trusted=[*self._gate_rules.trusted, *accepted])
        if not gate_rules.base or not self._fork(tip, [gate_rules.base]):
            # The push is of a repository other than the task's own.
            gate_rules = replace(gate_rules, base=self._fork(tip, accepted), trusted=accepted, ignored=lambda paths: ())
        verdict = check.check_commits(self._git, tip, gate_rules)
        if verdict.tip != tip and not verdict.held:
            return {"an earlier commit": "it has a protected or filtered path otherwise than as it was released"}
        return verdict.held

    def _fork(self, tip: str, others: Sequence[str]) -> str | None:
        """Return the merge base of `tip` and `others`, if there is one."""
        return self._git.attempt("merge-base", tip, *others).stdout.decode().strip() or None if others else None
