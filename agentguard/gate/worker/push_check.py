"""Runs the gate on one ref update of a task's `git push`."""

from collections.abc import Sequence

from msgspec.structs import replace

from agentguard.errors import AgentGuardError
from agentguard.gate import path_lists
from agentguard.gate import worker_messages as messages
from agentguard.gate.worker import check
from agentguard.gate.worker.link import Link
from agentguard.git.command import Git, lines


def check_push(link: Link, request: messages.CheckPush) -> tuple[str, dict[str, str]]:
    change = _change(link.git, request.old, request.new)
    return change, path_lists.fold(_held(link, request, request.new)) if request.new else {}


def list_subjects(link: Link, request: messages.ListSubjects) -> list[str]:
    revisions = lines([request.tip, *(f"^{oid}" for oid in link.git.types(request.known))])
    rows = link.git.run("log", f"-n{request.most}", "--format=%h %<(100,trunc)%s", "--stdin", stdin=revisions)
    return [row.strip()[:200] for row in rows.split("\n") if row]


def _change(git: Git, old: str | None, new: str | None) -> str:
    """Classify a ref update as a creation, a deletion, a fast-forward update or an overwrite."""
    if not new or not old:
        return "create" if new else "delete"
    is_commit = git.types([old, new]) == {old: "commit", new: "commit"}
    return "update" if is_commit and git.is_ancestor(old, new) else "overwrite"


def _held(link: Link, request: messages.CheckPush, new: str) -> dict[str, str]:
    """Return the paths that the gate holds in the commits up to `new`, with reasons."""
    git, accepted = link.git, request.accepted
    if not (tip := git.commit(new)):
        raise AgentGuardError("a ref does not lead to a commit that is known here")
    rules = replace(link.with_all_releases(request.rules), trusted=[*request.rules.trusted, *accepted])
    if not rules.base or not _fork(git, tip, [rules.base]):
        # The push is of a repository other than the task's own.
        rules = replace(rules, base=_fork(git, tip, accepted), trusted=accepted, hold_ignored=False)
    verdict = check.check_commits(git, tip, rules, link.checkout)
    if verdict.tip != tip and not verdict.held:
        return {"an earlier commit": "it has a protected or filtered path otherwise than as it was released"}
    return verdict.held


def _fork(git: Git, tip: str, others: Sequence[str]) -> str | None:
    """Return the merge base of `tip` and `others`, if there is one."""
    return git.attempt("merge-base", tip, *others).stdout.decode().strip() or None if others else None
