"""Puts the project's hooks, filters and other untracked files into a new worktree."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from agentguard.guest import filters
from agentguard.guest.fsutil import write_files
from agentguard.guest.git import GuestGit


def install(git: GuestGit, workspace: dict[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Write the files, smudge the checkout and add to git's config. Return the filters that fail, which are dropped."""
    top = workspace["worktree"]
    for name, (kind, content) in wanted["files"].items():
        if not os.path.lexists(path := os.path.join(top, name)):
            with contextlib.suppress(FileExistsError, NotADirectoryError):  # the base has a file in the way
                os.makedirs(os.path.dirname(path), exist_ok=True)
                _write(top, name, kind, content)
    failed = filters.Filters(git, workspace).smudge(workspace["git_dir"]) if workspace["base"] else []
    workspace["filters"] = {name: one for name, one in workspace["filters"].items() if name not in failed}
    if text := wanted["config"] + filters.config(workspace["filters"]):
        with open(os.path.join(workspace["git_dir"], "config"), "ab") as file:
            file.write(os.fsencode(text))
    return failed


def _write(top: str, name: str, kind: str, content: str) -> None:
    if kind == "link":
        os.symlink(content, os.path.join(top, name))
        return
    write_files(top, {name: content})
    if kind == "executable":
        os.chmod(os.path.join(top, name), 0o755)
