"""Finds entries named `.git` below the top of a worktree. git adds none of them, and mentions only some."""

import contextlib
import os
import stat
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


def untracked_directories(worktree: str, tracked: Collection[str], *, trust_link_counts: bool) -> Iterator[str]:
    """Yield the directories that are not `tracked`, and whose parent is. This includes empty and ignored ones.

    With `trust_link_counts`, a directory is not listed if its link count shows that it has no further subdirectory.
    """
    children: dict[str, list[str]] = {}
    for path in tracked:
        children.setdefault(path[: path.rfind("/") + 1], []).append(path)
    pending = [("", 0)]
    while pending:
        (prefix, links), before = pending.pop(), len(pending)
        for path in children.get(prefix, ()):
            with contextlib.suppress(OSError):
                if stat.S_ISDIR((status := os.lstat(f"{worktree}/{path}")).st_mode):
                    pending.append((f"{path}/", status.st_nlink))
        if not trust_link_counts or links != 2 + len(pending) - before:
            with contextlib.suppress(OSError), os.scandir(f"{worktree}/{prefix}") as entries:
                names = [one.name for one in entries if one.is_dir(follow_symlinks=False) and one.name != ".git"]
                yield from (prefix + name for name in names if prefix + name not in tracked)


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
