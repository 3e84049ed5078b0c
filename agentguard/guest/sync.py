"""Updates the worktree's refs to match the user's, except those that the task has moved."""

import os
from typing import Any

from agentguard.guest.checkout import git_in
from agentguard.guest.fsutil import read_text, write_files
from agentguard.protocol.frames import BlockingChannel


def sync(link: BlockingChannel, request: dict[str, Any]) -> None:
    workspace = request["workspace"]
    git, git_dir = git_in(workspace), workspace["git_dir"]
    if boundaries := read_text(os.path.join(workspace["history"], "shallow")).split():
        merged = {*boundaries, *read_text(os.path.join(git_dir, "shallow")).split()}
        write_files(git_dir, {"shallow": "".join(f"{oid}\n" for oid in sorted(merged))})
    rows = git.run("for-each-ref", "--format=%(refname) %(objectname) %(HEAD)").split("\n")
    own = {name: (oid, mark == "*") for name, oid, mark in (row.split(" ", 2) for row in rows if row)}
    kept, commands = [], ""
    for name, (old, new) in request["refs"].items():
        current, checked_out = own.get(name, (None, False))
        if current == new:
            continue
        # git cannot have both a branch `a` and a branch `a/b`.
        clashes = not current and any(other.startswith(f"{name}/") or name.startswith(f"{other}/") for other in own)
        if checked_out or clashes or (old != "*" and current not in (old, None)):
            kept.append(name)
        else:
            commands += f"update {name} {new} {current}\n" if current else f"create {name} {new}\n"
    git.run(
        "-c",
        f"core.hooksPath={os.devnull}",
        "update-ref",
        "-m",
        "agentguard sync",
        "--stdin",
        stdin=os.fsencode(commands),
    )
    link.send_message(event="synced", kept=[name[:500] for name in kept[:100]])
