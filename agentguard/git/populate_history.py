"""Fills a new task's history with the repository, its submodules, LFS files and, if asked, uncommitted changes."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentguard.errors import AgentGuardError
from agentguard.git import gitconfig, lfs, mirror
from agentguard.git.command import Git, lines
from agentguard.git.repository import Repository, discover
from agentguard.git.temp_repo import temp_repo
from agentguard.git.working_copy import has_edits
from agentguard.protocol import frames
from agentguard.protocol.left_out import LeftOut

_EDITS_MESSAGE = "Uncommitted changes that the task started from\n\nagentguard made this commit.\n"


@dataclass
class PopulatedHistory:
    """The base commit and the submodules of a new history, with notices for the user."""

    base: str | None
    submodules: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def populate_history(
    mirrors: str, repository: Repository, history: str, env: Mapping[str, str], *, dirty: bool
) -> PopulatedHistory:
    """Create the bare repository `history`. With `dirty`, its base includes the user's uncommitted changes."""
    mirror.link_history(mirrors, repository, history)
    result = PopulatedHistory(_with_edits(repository, history) if dirty else repository.base)

    def complete(parent: Repository, history_dir: str, base: str, path: str, git_dir: str) -> None:
        own = parent.git.own(history_dir)
        result.left_out += lfs.link_large_files(parent, own, base)
        for name, inner_path, oid in _submodules(parent, own, base):
            full_path = os.path.join(path, inner_path)
            if not (inner := _local_clone(parent, inner_path, oid, env)):
                why = f"the submodule {full_path} is empty in the task, since you do not have its commit"
                result.left_out.append(LeftOut(f"{full_path}/", why, "git submodule update --init --recursive"))
                continue
            if has_edits(inner.git):
                result.notices.append(f"Your uncommitted changes in the submodule {full_path} are not in the task.")
            place = f"modules/{len(result.submodules)}"
            inner_git_dir = os.path.join(git_dir, "modules", name)
            git_files = gitconfig.git_files(inner, env)
            result.submodules.append(
                {"path": full_path, "git_dir": inner_git_dir, "history": place, "base": oid, "git_files": git_files}
            )
            mirror.link_history(mirrors, inner, os.path.join(history, place))
            complete(inner, os.path.join(history, place), oid, full_path, inner_git_dir)

    if result.base:
        complete(repository, history, result.base, "", ".git")
    if result.submodules:
        with open(os.path.join(history, frames.SUBMODULES), "w") as file:
            json.dump(result.submodules, file)
    return result


def _with_edits(repository: Repository, history: str) -> str | None:
    """Commit the checkout's current files, into this task's history only and not the mirror. Return the new base."""
    head = repository.base
    with temp_repo(repository.git, os.path.dirname(history)) as scratch:
        tree = scratch.snapshot()
        if head and tree == scratch.git.run("rev-parse", f"{head}^{{tree}}"):
            return head
        commit = scratch.commit(tree, [head], _EDITS_MESSAGE)
        revisions = lines([commit, *([f"^{head}"] if head else [])])
        mirror.write_pack(os.path.join(history, "objects/pack"), scratch.git, ("--revs",), revisions)
    return commit


def _submodules(repository: Repository, history: Git, base: str) -> Iterator[tuple[str, str, str]]:
    """Yield the name, path and commit of each submodule of `base`."""
    if not os.path.exists(os.path.join(repository.root, ".gitmodules")):
        return
    asked = ("config", "-z", "--blob", f"{base}:.gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    entries = (entry.partition("\n") for entry in os.fsdecode(history.attempt(*asked).stdout).split("\0")[:-1])
    names = {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in entries}
    for row in history.run("ls-tree", "-r", "-z", base).split("\0") if names else ():
        meta, _, path = row.partition("\t")
        if meta.startswith("160000 ") and path in names and not {"", ".."} & set(names[path].split("/")):
            yield names[path], path, meta.split()[2]


def _local_clone(parent: Repository, path: str, oid: str, env: Mapping[str, str]) -> Repository | None:
    directory = os.path.join(parent.root, path)
    try:
        found = discover(directory, env, parent.git.umask, oid)
    except AgentGuardError:
        return None
    # Otherwise git has found the parent, or a link has led it somewhere else.
    return found if found.root == directory else None
