"""Handles the requests that concern a worktree's commits only: exporting them, fast-forwarding and rebasing."""

import contextlib
import os
import shutil
from typing import Any

from agentguard.guest import unexported_work, unfinished_operations
from agentguard.guest.checkout import git_in
from agentguard.guest.export import Export
from agentguard.guest.fsutil import write_files
from agentguard.guest.git import GitError, GuestGit
from agentguard.guest.worktree_snapshot import Uncommitted
from agentguard.protocol.frames import BlockingChannel

_NO_MAINTENANCE = ("-c", "maintenance.auto=false", "-c", "gc.auto=0")
_MAX_CONFLICTS = 100


def export(link: BlockingChannel, request: dict[str, Any]) -> None:
    """Send the running command's commits beyond `request["have"]`, and say whether it has uncommitted changes."""
    os.umask(0o077)
    _Commits(link, request["workspace"]).send_since(request["have"])


class _Commits(Export):
    def send_since(self, have: str | None) -> None:
        try:
            self._make_git_dir()
            tip = self._committed_tip()
            if have and self._commit(have):
                self._known.add(have)
            self._send_work(tip)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._say_done(tip)

    def _committed_tip(self) -> str | None:
        refs, workspace = self._refs(), self._workspace
        branch: str | None = refs.get(workspace["branch"], workspace["base"])
        head = self._head(refs) or branch
        self._unfinished = unfinished_operations.find(workspace["git_dir"], head)
        if self._unfinished or not head:
            return None
        write_files(self._scratch, {"HEAD": f"{head}\n"})
        with contextlib.suppress(GitError):  # a file may vanish as git reads it
            if self._has_uncommitted_changes(head):
                self._left.append("uncommitted changes")
        is_only_looking = branch and not unexported_work.has_commits(self._git, [head], [branch, *self._known])
        return branch if is_only_looking else head

    def _has_uncommitted_changes(self, head: str) -> bool:
        if not self._git.run("status", "--porcelain", "--ignore-submodules", "-unormal"):
            return False
        if not self._workspace.get("filters"):
            return True
        # This git has no filters, so it may take a file for changed that only differs by one.
        uncommitted = Uncommitted(self._git, self._workspace, self._scratch, ())
        tree = uncommitted.tree(uncommitted.changes(head))
        return bool(uncommitted.unsaved) or tree not in (None, self._git.run("rev-parse", f"{head}^{{tree}}"))


def _git_at_rest(request: dict[str, Any]) -> GuestGit:
    """Return git in the worktree. Raise GitError if that is in the middle of an operation."""
    os.umask(request["umask"])
    git = git_in(workspace := request["workspace"], GIT_EDITOR="true")
    if operation := unfinished_operations.find(workspace["git_dir"], git.run("rev-parse", "HEAD")):
        raise GitError(f"it has an unfinished {operation.name}")
    return git


def fast_forward(link: BlockingChannel, request: dict[str, Any]) -> None:
    """Move the task's own branch and its files forward to `request["tip"]`. git refuses to overwrite an edit."""
    git = _git_at_rest(request)
    if git.run("symbolic-ref", "HEAD") != request["workspace"]["branch"]:
        raise GitError("it is on another branch")
    git.run(
        *_NO_MAINTENANCE, "merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", request["tip"]
    )
    link.send_message(event="prepared")


def rebase(link: BlockingChannel, request: dict[str, Any]) -> None:
    """Rebase HEAD and any uncommitted changes onto `request["onto"]`. On a conflict, put all back as it was."""
    git, onto = _git_at_rest(request), request["onto"]

    def stash() -> str:
        return git.run("for-each-ref", "refs/stash")

    def unmerged() -> list[str]:
        return git.run("diff", "--name-only", "-z", "--diff-filter=U").split("\0")[:-1]

    before, stashed, conflicts = git.run("rev-parse", "HEAD"), stash(), []
    fork = git.run("merge-base", before, onto, *request["beneath"])
    try:
        if fork != onto:
            git.run(*_NO_MAINTENANCE, "rebase", "--quiet", "--autostash", "--no-autosquash", "--onto", onto, fork)
    except GitError:
        conflicts = unmerged()
        if unfinished_operations.find(request["workspace"]["git_dir"], None):
            git.run(*_NO_MAINTENANCE, "rebase", "--abort")
        if not conflicts:
            raise
    else:
        if stash() != stashed:  # the uncommitted changes conflict, and git has kept them there
            conflicts = unmerged() or ["its uncommitted changes"]
            git.run(*_NO_MAINTENANCE, "reset", "--quiet", "--hard", before)
            git.run(*_NO_MAINTENANCE, "stash", "pop", "--quiet", "--index")
    link.send_message(event="rebased", conflicts=[path[:500] for path in conflicts[:_MAX_CONFLICTS]])
