"""A task's branch in the user's repository, and the worktree that `open` makes of it."""

import glob
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from agentguard.git.command import Git, GitCommandError, lines
from agentguard.git.repository import BRANCH_PREFIX, read_optional
from agentguard.git.working_copy import unfinished_operation

USER_REMOTE = "user"  # in a task, `user/agentguard/TASK` is the branch as the user has it

# Ignored entries of an opened worktree that tools can regenerate.
_REMADE = re.compile(
    r"!! (.*/)?(node_modules|\.venv|__pycache__|\.\w+_cache|[^/]+\.egg-info|target|build|dist)/|!! \.coverage"
)


def refs_containing(user: Git, commit: str) -> list[str]:
    """List the refs from which a commit is reachable."""
    try:
        return list(filter(None, user.run("for-each-ref", "--format=%(refname)", f"--contains={commit}").split("\n")))
    except GitCommandError:
        return []  # the commit is gone, or the whole repository


def short_name(ref: str | None) -> str:
    """Return a branch's name as the user writes it, or HEAD if there is no branch."""
    return ref.split("/", 2)[-1] if ref else "HEAD"


def branch_tips(user: Git) -> dict[str, str]:
    """Return the tip of each local and remote-tracking branch, by its ref."""
    rows = user.run("for-each-ref", "--format=%(refname) %(objectname)", "refs/heads", "refs/remotes").split("\n")
    return dict(row.split(" ") for row in rows if row)


def own_among(tips: Mapping[str, str], pushed: Collection[str] = ()) -> dict[str, str]:
    """Select the user's own branches. A task's branch does not count, nor a copy: by its name, or in `pushed`."""
    return {ref: oid for ref, oid in tips.items() if f"/{BRANCH_PREFIX}" not in ref and ref not in pushed}


def own_branch_tips(user: Git, pushed: Collection[str] = ()) -> list[str]:
    """List the tips of the user's own branches."""
    return list(own_among(branch_tips(user), pushed).values())


def is_merged(user: Git, commit: str, tips: Sequence[str] | None = None) -> bool:
    """Tell whether one of the user's own branches contains a commit. `tips` saves listing them again."""
    revisions = lines([commit, *(f"^{oid}" for oid in (own_branch_tips(user) if tips is None else tips))])
    done = user.attempt("rev-list", "-n1", "--stdin", stdin=revisions)
    return not done.returncode and not done.stdout


def checkout_of(user: Git, branch: str) -> str | None:
    """Return the path of the worktree in which a branch is checked out, if there is one."""
    for record in user.run("worktree", "list", "--porcelain").split("\n\n"):
        first, *rest = record.split("\n")
        if f"branch refs/heads/{branch}" in rest and os.path.isdir(path := first.removeprefix("worktree ")):
            return path
    return None


def is_being_rebased(user: Git, branch: str) -> bool:
    """Tell whether a branch is being rebased in any worktree.

    git then lists that worktree as detached, and will set the branch when the rebase ends.
    """
    common_dir = user.common_dir()
    patterns = ("rebase-*/head-name", "worktrees/*/rebase-*/head-name")
    names = (name for pattern in patterns for name in glob.glob(pattern, root_dir=common_dir))
    return any(read_optional(os.path.join(common_dir, name)) == f"refs/heads/{branch}\n" for name in names)


def delete(user: Git, branch: str, tip: str) -> None:
    """Delete a branch, unless it has moved on from `tip` or is checked out."""
    if not checkout_of(user, branch):
        user.attempt("update-ref", "-d", f"refs/heads/{branch}", tip)


def open_worktree(user: Git, branch: str, path: str) -> str:
    """Return the branch's worktree, creating one at `path` if there is none."""
    records = (record.split("\n") for record in user.run("worktree", "list", "--porcelain").split("\n\n"))
    # git holds this lock until the checkout is complete, so a git that was killed has left only some of the files.
    if any({f"worktree {os.path.realpath(path)}", "locked initializing"} <= set(record) for record in records):
        user.run("worktree", "remove", "--force", "--force", path)
    if existing := checkout_of(user, branch):
        return existing
    if os.path.isdir(path):
        return path  # the user has switched it to another branch
    # --force: git may still remember one at this path that the user has deleted.
    user.run("worktree", "add", "--quiet", "--force", path, branch)
    return path


def has_own_work(user: Git, path: str) -> bool:
    """Tell whether a worktree has edits, the user's own files, an unfinished operation, or commits no ref reaches."""
    opened = replace(user, directory=path)
    try:
        entries = opened.run("status", "--porcelain", "-z", "--untracked-files=normal", "--ignored=matching")
        edited = not all(map(_REMADE.fullmatch, entries.split("\0")[:-1]))
        return edited or bool(unfinished_operation(opened)) or not refs_containing(opened, "HEAD")
    except GitCommandError:
        return True
