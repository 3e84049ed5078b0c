"""A task's branch in the user's repository, after its delivery."""

from agentguard.workspace.git import Git, GitFailure


def holders(user: Git, tip: str) -> list[str]:
    """The refs from which the task's work can be reached."""
    try:
        return user.run("for-each-ref", "--format=%(refname)", f"--contains={tip}").splitlines()
    except GitFailure:
        return []  # the commit is gone, or the whole repository


def delete_if_merged(user: Git, branch: str, tip: str) -> None:
    """Only if it is as we left it, another of the user's branches has it, and no checkout is on it."""
    ref = f"refs/heads/{branch}"
    own_kind = ref.rpartition("/")[0] + "/"
    merged = any(name.startswith("refs/heads/") and not name.startswith(own_kind) for name in holders(user, tip))
    if merged and f"branch {ref}" not in user.run("worktree", "list", "--porcelain").splitlines():
        user.attempt("update-ref", "-d", ref, tip)
