"""Detects an operation that was begun in a worktree and neither finished nor aborted."""

import os
from typing import NamedTuple

from agentguard.guest.fsutil import read_text, remove, write_files

# Stands in for git's own state files where there are none: during a rewind, and after a rewind to a
# checkpoint from the middle of an operation. It holds the operation's name and the HEADs for which it is valid.
_MARKER = "AGENTGUARD_UNFINISHED"
_SINGLE_STEP = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}
_STATE_FILES = (
    *_SINGLE_STEP, "MERGE_MSG", "MERGE_MODE", "AUTO_MERGE", "REBASE_HEAD", "rebase-merge", "rebase-apply",
    "sequencer", "BISECT_START", "BISECT_LOG",
)  # fmt: skip


class Operation(NamedTuple):
    name: str
    start: str | None  # the revision that aborting it returns to; None if that is not known
    keeps_edits: bool = False  # aborting it leaves unstaged edits of tracked files alone


# Unmerged paths with no state file, as `git stash pop` and `git merge --squash` leave them.
CONFLICT = Operation("conflict", "HEAD", keeps_edits=True)


def find(git_dir: str, head: str | None) -> Operation | None:
    """Return the unfinished operation, if any, by reading git's state files as `git status` does."""

    def read(name: str) -> str:
        return read_text(os.path.join(git_dir, name)).strip()

    def exists(name: str) -> bool:
        return os.path.exists(os.path.join(git_dir, name))

    def unless_moved(folder: str, start: str) -> str:
        """Return HEAD if it has moved since the operation stopped: git's abort then leaves it there."""
        return start if start and read(f"{folder}/abort-safety") == head else "HEAD"

    name, *heads = read(_MARKER).split() or [""]
    if str(head) in heads:
        return Operation(name, None)
    detached = not read("HEAD").startswith("ref:")
    if exists("rebase-apply/applying"):
        return Operation("am", unless_moved("rebase-apply", read("ORIG_HEAD")))
    for folder in filter(exists, ("rebase-merge", "rebase-apply")):
        return Operation("rebase", (read(f"{folder}/orig-head") or None) if detached else "HEAD")
    if exists("sequencer/todo"):
        name = "revert" if read("sequencer/todo").startswith("revert") else "cherry-pick"
        return Operation(name, unless_moved("sequencer", read("sequencer/head")), keeps_edits=True)
    for state_file in filter(exists, _SINGLE_STEP):
        return Operation(_SINGLE_STEP[state_file], "HEAD", keeps_edits=True)
    return Operation("bisect", read("BISECT_START")) if detached and read("BISECT_START") else None


def mark(git_dir: str, name: str, *heads: str | None) -> None:
    """Record `name` as unfinished for as long as HEAD is one of `heads`, and so until the next commit."""
    write_files(git_dir, {f"{_MARKER}.lock": " ".join((name, *map(str, heads))) + "\n"})
    os.replace(os.path.join(git_dir, f"{_MARKER}.lock"), os.path.join(git_dir, _MARKER))


def unmark(git_dir: str) -> None:
    remove(os.path.join(git_dir, _MARKER))


def remove_state_files(git_dir: str) -> None:
    for name in _STATE_FILES:
        remove(os.path.join(git_dir, name))
