"""Finds entries named `.git` below the top of a worktree. git adds none of them, and mentions only some."""

import os
from collections.abc import Collection, Iterable, Iterator

from agentguard.guest.copy_ignored import INSTALLED
from agentguard.guest.fsutil import read_text, walk
from agentguard.guest.git import GitError, GuestGit


def in_ignored(git: GuestGit, worktree: str, directories: Iterable[str]) -> Iterator[str]:
    """Yield the repositories with commits of their own. Ignored files are not work, but commits are."""
    for directory in directories:
        if set(directory.split("/")).intersection(INSTALLED):
            continue
        for folder, folders, files in walk(os.path.join(worktree, directory)):
            if ".git" in folders or ".git" in files:
                folders.clear()
                if _has_unpushed_commits(git, os.path.join(folder, ".git")):
                    yield os.path.relpath(folder, worktree)
            folders[:] = [name for name in folders if name not in INSTALLED]


def in_untracked(worktree: str, directories: Iterable[str], passed_over: Collection[str]) -> Iterator[str]:
    """Yield the directories that have a `.git`, whether or not git takes it for a repository."""
    for directory in directories:
        for folder, folders, files in walk(os.path.join(worktree, directory)):
            if (path := os.path.relpath(folder, worktree)) in passed_over:
                folders.clear()
            elif ".git" in folders or ".git" in files:
                folders[:] = [name for name in folders if name != ".git"]
                yield path


def _has_unpushed_commits(git: GuestGit, git_dir: str) -> bool:
    try:
        commits = git.run(f"--git-dir={git_dir}", "rev-list", "-n2", "--all", "--not", "--remotes").split()
        # A shallow clone of a tag has no remote branch, and one commit that it was given.
        return bool(set(commits).difference(read_text(os.path.join(git_dir, "shallow")).split()))
    except GitError:
        return False  # not a repository: some caches hold an empty .git
