"""Making a task's worktree and seeding its HOME."""

import os
from collections.abc import Mapping
from typing import Any

from agentguard.guest.git import Git
from agentguard.wire import Link


def write_files(root: str, files: Mapping[str, str]) -> None:
    for name, content in files.items():
        path = os.path.join(root, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(os.fsencode(content))


def read_text(path: str) -> str:
    """A regular file's content; nothing for anything else, such as a FIFO that would block."""
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def prepare(link: Link, request: dict[str, Any]) -> None:
    workspace = request["workspace"]
    worktree, history = workspace["worktree"], workspace["history"]
    os.umask(request["umask"])
    write_files(request["home"], request["home_files"])

    git_dir = os.path.join(worktree, ".git")
    for folder in ("hooks", "objects/pack", "refs/heads", "refs/tags"):
        os.makedirs(os.path.join(git_dir, folder))
    files = {
        "HEAD": f"ref: {workspace['branch']}\n",
        "objects/info/alternates": f"{history}/objects\n",
        **workspace["git_files"],
    }
    for name in ("packed-refs", "shallow"):
        if content := read_text(os.path.join(history, name)):
            files[name] = content
    if workspace["base"]:
        files[workspace["branch"]] = workspace["base"] + "\n"
    write_files(git_dir, files)
    if workspace["base"]:
        git = Git(workspace["git"], worktree, git_dir, workspace["env"])
        git.run("-c", "checkout.workers=0", "read-tree", "--reset", "-u", "HEAD")
    link.say(event="prepared")
