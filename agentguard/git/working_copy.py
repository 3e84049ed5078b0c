"""Inspects a checkout of the user's for ignored files, uncommitted edits and unfinished operations."""

import itertools
import os
from collections.abc import Collection
from dataclasses import replace

from agentguard.git.command import USER_VARIABLES, Git, GitCommandError
from agentguard.util.shared_calls import SharedCalls

_STATE_FILES = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "sequencer": "cherry-pick or revert",
    "BISECT_LOG": "bisect",
}

_statuses = SharedCalls[bool]()


def unfinished_operation(user: Git) -> str | None:
    """Name the git operation that the checkout is in the middle of."""
    places = user.run("rev-parse", *(word for name in _STATE_FILES for word in ("--git-path", name))).split("\n")
    for operation, path in zip(_STATE_FILES.values(), places, strict=True):
        if os.path.exists(os.path.join(user.directory, path)):
            return operation
    return "conflict" if user.run("ls-files", "--unmerged") else None


def skipped_paths(user: Git) -> set[str]:
    """Return the tracked paths that a sparse checkout leaves out."""
    return {entry[2:] for entry in user.run("ls-files", "-t", "-z").split("\0") if entry.startswith("S ")}


def folders_of(path: str) -> list[str]:
    """List a path's parent directories: `a` and `a/b` for `a/b/c`."""
    return list(itertools.accumulate(path.split("/")[:-1], "{}/{}".format))


def first_link(root: str, path: str) -> str:
    """Return the first parent of `path` that is a symlink, or else `path`.

    git refuses to look beyond a symlink, and a merge would replace the link itself.
    """
    return next((folder for folder in folders_of(path) if os.path.islink(os.path.join(root, folder))), path)


def ignored(user: Git, paths: Collection[str]) -> list[str]:
    """Return the paths that git ignores, or that are directories with ignored files in the checkout."""
    asked = {path: "./" + first_link(user.directory, path) for path in paths}  # `./` keeps a colon literal
    names = b"".join(os.fsencode(name) + b"\0" for name in set(asked.values()))
    done = user.attempt("check-ignore", "--no-index", "-z", "--stdin", stdin=names)
    if done.returncode not in (0, 1):
        raise GitCommandError("check-ignore", os.fsdecode(done.stderr).strip())
    matched = set(os.fsdecode(done.stdout).split("\0"))
    return [path for path in paths if asked[path] in matched or _holds_ignored(user, path)]


def _holds_ignored(user: Git, path: str) -> bool:
    # Without --directory, with which git 2.31 does not look into untracked directories.
    listing = ("ls-files", "--others", "--ignored", "--exclude-standard", "--", f":(literal){path}")
    return os.path.isdir(os.path.join(user.directory, path)) and bool(user.run(*listing))


def ignored_roots(user: Git) -> list[str]:
    """List the checkout's ignored paths, naming a wholly ignored directory once."""
    listing = user.run("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return sorted(path.rstrip("/") for path in listing.split("\0") if path)


def has_edits(user: Git) -> bool:
    """Tell whether a checkout has uncommitted changes. Tasks that start together share the look at every file."""
    asked = ("status", "--porcelain", "--ignore-submodules", "--no-renames")
    key = user.program, user.directory, *map(user.env.get, USER_VARIABLES)
    return _statuses.call(key, lambda: bool(user.attempt(*asked).stdout))


def submodule_has(user: Git, path: str, commit: str) -> bool:
    """Tell whether the user's submodule at `path` has a commit."""
    directory = os.path.join(user.directory, path)
    # Only one that the user tracks: the path is the task's, and git would obey any repository there.
    if not os.path.isdir(directory) or not user.run("ls-files", "--stage", "--", f":(literal){path}").startswith(
        "160000"
    ):
        return False
    return os.path.lexists(os.path.join(directory, ".git")) and bool(replace(user, directory=directory).types([commit]))
