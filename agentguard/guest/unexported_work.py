"""Describes, for the user, the work in a worktree that an export cannot include."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from agentguard.guest.checkout import git_in, known_commits, submodules
from agentguard.guest.fsutil import read_text
from agentguard.guest.git import GitError, GuestGit

_KINDS = {"heads": "branch", "tags": "tag", "stash": "stash", "notes": "notes"}
# These hold what a remote has, or commits that an operation has only noted.
_NOT_WORK = ("remotes", "prefetch", "bisect", "rewritten")
_LEFT_DETACHED = re.compile(r"^([0-9a-f]{40}) .*\tcheckout: moving from \1 to ", re.MULTILINE)
_MAX_DETACHED = 100
_AUTOSTASHES = ("MERGE_AUTOSTASH", "rebase-merge/autostash", "rebase-apply/autostash")


def has_commits(git: GuestGit, tips: Iterable[str], known: Iterable[str], *options: str) -> bool:
    """Tell whether `tips` reach any commit that `known` does not."""
    revisions = "".join((*(f"{tip}\n" for tip in tips), *(f"^{oid}\n" for oid in known)))
    return bool(git.run("rev-list", "-n1", "--stdin", *options, stdin=revisions.encode()))


def refs(git: GuestGit, own: Mapping[str, str], carried: set[str]) -> Iterator[str]:
    """Describe each ref in `own` that has work which is not reachable from `carried`."""
    for name, oid in own.items():
        if (namespace := name.split("/")[1]) in _NOT_WORK or oid in carried:
            continue
        if has_commits(git, [oid], carried) or git.run("cat-file", "-t", oid) != "commit":
            yield " ".join((_KINDS[namespace], *name.split("/", 2)[2:])) if namespace in _KINDS else f"ref {name}"


def on_detached_head(git: GuestGit, git_dir: str, carried: Iterable[str]) -> Iterator[str]:
    """Name the commits that were made on a detached HEAD and left behind by a checkout."""
    left = set(_LEFT_DETACHED.findall(read_text(os.path.join(git_dir, "logs/HEAD"))))
    for oid in sorted(left)[:_MAX_DETACHED]:
        with contextlib.suppress(GitError):  # it has been pruned
            if has_commits(git, [oid], carried):
                yield f"commit {oid[:12]}, left on a detached HEAD"


def has_autostash(git_dir: str) -> bool:
    return any(os.path.exists(os.path.join(git_dir, name)) for name in _AUTOSTASHES)


def in_git_dir(git_dir: str) -> Iterator[str]:
    """Describe the autostash and the linked worktrees in a git directory."""
    if has_autostash(git_dir):
        yield "the stash of an unfinished merge or rebase"
    if os.path.isdir(folder := os.path.join(git_dir, "worktrees")):
        yield from (f"linked worktree {name}" for name in sorted(os.listdir(folder)))


def in_submodules(workspace: Mapping[str, Any]) -> Iterator[str]:
    """Describe the new commits and the edits in each submodule."""
    for inner in submodules(workspace):
        # Its git directory outlives `git submodule deinit`, and so do the commits in it.
        present = os.path.lexists(os.path.join(inner["worktree"], ".git"))
        git = git_in(inner if present else {**inner, "worktree": inner["git_dir"]})
        try:
            known = known_commits(inner["history"], inner["base"])
            if has_commits(git, (), known, "--all", "--not", "--remotes"):
                yield f"commits in the submodule {inner['path']}"
            if present and git.run("-c", "core.fsmonitor=false", "status", "--porcelain", "--ignore-submodules"):
                yield f"edits in the submodule {inner['path']}"
        except OSError:
            if present or os.path.lexists(inner["git_dir"]):
                yield f"the submodule {inner['path']}, which git cannot read"
