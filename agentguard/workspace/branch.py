"""A task's branch in the user's repository, and the worktree that `open` makes of it."""

import glob
import os
import re
from dataclasses import replace

from agentguard.errors import Failure
from agentguard.workspace.git import Git, GitFailure
from agentguard.workspace.repository import BRANCH_PREFIX, read_optional

# Ignored entries of an opened worktree that tools make again.
_REMADE = re.compile(r"!! (.*/)?(node_modules|\.venv|__pycache__|\.\w+_cache|target|build|dist)/")


def holders(user: Git, commit: str) -> list[str]:
    """The refs from which a commit can be reached."""
    try:
        return list(filter(None, user.run("for-each-ref", "--format=%(refname)", f"--contains={commit}").split("\n")))
    except GitFailure:
        return []  # the commit is gone, or the whole repository


def is_merged(user: Git, commit: str) -> bool:
    """Whether a branch of the user's own has it. A pushed copy of the task's branch does not count."""
    return any(
        name.startswith(("refs/heads/", "refs/remotes/")) and f"/{BRANCH_PREFIX}" not in name
        for name in holders(user, commit)
    )


def checkout_of(user: Git, branch: str) -> str | None:
    for record in user.run("worktree", "list", "--porcelain").split("\n\n"):
        first, *rest = record.split("\n")
        if f"branch refs/heads/{branch}" in rest and os.path.isdir(path := first.removeprefix("worktree ")):
            return path
    return None


def _is_being_rebased(user: Git, branch: str) -> bool:
    """git then lists its worktree as detached, and will set the branch when the rebase ends."""
    common_dir = user.common_dir()
    patterns = ("rebase-*/head-name", "worktrees/*/rebase-*/head-name")
    names = (name for pattern in patterns for name in glob.glob(pattern, root_dir=common_dir))
    return any(read_optional(os.path.join(common_dir, name)) == f"refs/heads/{branch}\n" for name in names)


def move(user: Git, branch: str, old: str | None, new: str) -> None:
    """Fails if the branch is no longer at `old`. Where it is checked out, the files follow, and `new`
    must descend from `old`."""
    if old and _is_being_rebased(user, branch):
        raise Failure(f"{branch} is in the middle of a rebase", "Finish or abort that")
    if not (path := checkout_of(user, branch) if old else None):
        user.run("update-ref", "-m", "agentguard: the task's work", f"refs/heads/{branch}", new, old or "")
        return
    try:
        fast_forward(replace(user, directory=path), new)
    except GitFailure as failure:
        raise Failure(
            f"{branch} is checked out in {path}, where git cannot update it: {failure.said}",
            "Commit or stash the edits there",
        ) from None


def fast_forward(checkout: Git, commit: str) -> None:
    checkout.run("merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", commit)


def delete(user: Git, branch: str, tip: str) -> None:
    """Unless it has moved on from `tip`, or is checked out."""
    if not checkout_of(user, branch):
        user.attempt("update-ref", "-d", f"refs/heads/{branch}", tip)


def open_worktree(user: Git, branch: str, path: str) -> str:
    if existing := checkout_of(user, branch):
        return existing
    if os.path.isdir(path):
        return path  # the user has switched it to another branch
    # --force: git may still remember one at this path that the user has deleted.
    user.run("worktree", "add", "--quiet", "--force", path, branch)
    return path


def has_own_work(user: Git, path: str) -> bool:
    """Whether an opened worktree has edits, files of the user's own, or commits that no ref reaches."""
    opened = replace(user, directory=path)
    try:
        entries = opened.run("status", "--porcelain", "-z", "--untracked-files=normal", "--ignored=matching")
        return not all(map(_REMADE.fullmatch, entries.split("\0")[:-1])) or not holders(opened, "HEAD")
    except GitFailure:
        return True
