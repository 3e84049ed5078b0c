"""Creates a task's worktree and seeds its HOME, or makes an existing worktree ready for another run."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from agentguard.guest import project_files, uv_records
from agentguard.guest.copy_ignored import IgnoredFileCopier
from agentguard.guest.fsutil import read_text, remove, walk, write_files
from agentguard.guest.git import GuestGit
from agentguard.guest.remote_urls import clean_git_dirs
from agentguard.protocol.frames import EMPTY_TREE, SUBMODULES, BlockingChannel

_ATTRIBUTES = ":(glob)**/.gitattributes"


def known_commits(history: str, base: str | None) -> set[str]:
    """Return the commits that the user already has: the base, and the tips of the refs in `history`."""
    refs = read_text(os.path.join(history, "packed-refs")).split("\n")[:-1]
    return {line.partition(" ")[0] for line in refs} | ({base} if base else set())


def submodules(workspace: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a workspace description for each submodule, with its `path` added."""
    listed = json.loads(read_text(os.path.join(workspace["history"], SUBMODULES)) or "[]")
    return [
        {
            **workspace,
            **one,
            "worktree": os.path.join(workspace["worktree"], one["path"]),
            "git_dir": os.path.join(workspace["worktree"], one["git_dir"]),
            "history": os.path.join(workspace["history"], one["history"]),
        }
        for one in listed
    ]


def git_in(workspace: Mapping[str, Any], **env: str) -> GuestGit:
    return GuestGit(workspace["git"], workspace["worktree"], workspace["git_dir"], workspace["env"] | env)


def prepare(request: dict[str, Any]) -> list[str]:
    """Seed HOME, check out the worktree and its submodules, and add untracked files. Return the filters that fail."""
    workspace = request["workspace"]
    os.umask(request["umask"])
    _seed_home(request["home"], request["home_files"], request["executable"])
    if not workspace:  # there is no repository
        return []
    branch = {workspace["branch"]: workspace["base"] + "\n"} if workspace["base"] else {}
    carrier, (spare, made) = IgnoredFileCopier(workspace, request["carry"]), request["spare"] or (None, 0)
    too_old = bool(spare) and carrier.has_output_since(made)
    _check_out(workspace, {"HEAD": f"ref: {workspace['branch']}\n", **branch}, spare, afresh=too_old)
    check_out_submodules(workspace)
    carrier.carry()
    if request.get("unchanged") and carrier.keep_output_fresh(*request["unchanged"]):
        git_in(workspace).run("update-index", "-q", "--refresh")  # or each `git status` would read every file
    uv_records.update(request.get("uv_installs", ()), workspace["env"])
    return project_files.install(git_in(workspace), workspace, request["project"])


def check_out_submodules(workspace: Mapping[str, Any]) -> None:
    """Check out each submodule whose directory exists and is empty."""
    for inner in submodules(workspace):
        if not os.path.isdir(inner["worktree"]) or os.listdir(inner["worktree"]):
            continue
        write_files(inner["worktree"], {".git": f"gitdir: {os.path.relpath(inner['git_dir'], inner['worktree'])}\n"})
        if os.path.isdir(inner["git_dir"]):  # only its files were deleted
            git_in(inner).run("read-tree", "--reset", "-u", "HEAD")
            continue
        _check_out(inner, {"HEAD": inner["base"] + "\n"})
        git_in(inner).run("config", "core.worktree", os.path.relpath(inner["worktree"], inner["git_dir"]))


def make_spare(link: BlockingChannel, request: dict[str, Any]) -> None:
    """Make a spare worktree: the files, their index and copies of the carried directories, but no other git state."""
    workspace = request["workspace"]
    os.nice(19)
    os.umask(request["umask"])
    _check_out(workspace, {"HEAD": workspace["base"] + "\n"})
    for entry in os.scandir(workspace["git_dir"]):
        if entry.name != "index":
            remove(entry.path)
    carrier = IgnoredFileCopier(workspace, request["carry"])
    listings = carrier.listings()
    # git reads again, at every status, each file that is no older than the index.
    time.sleep(1)
    os.utime(os.path.join(workspace["git_dir"], "index"))
    carrier.cache(listings, request["keep_free"])
    link.send_message(event="prepared")


def _seed_home(home: str, files: Mapping[str, str], executable: list[str]) -> None:
    for name, content in files.items():
        try:
            write_files(home, {name: content})
            if name in executable:
                os.chmod(os.path.join(home, name), 0o700)
        except OSError as error:
            if error.errno != errno.EROFS:  # the host's file is mounted read-only there
                raise


def make_git_dir(workspace: Mapping[str, Any], refs: dict[str, str]) -> None:
    """Create a git directory with `refs`, which reads the history's objects through alternates."""
    git_dir, history = workspace["git_dir"], workspace["history"]
    for folder in ("hooks", "objects/pack", "refs/heads", "refs/tags"):
        os.makedirs(os.path.join(git_dir, folder))
    files = {"objects/info/alternates": f"{history}/objects\n", **workspace["git_files"], **refs}
    for name in ("packed-refs", "shallow"):
        if content := read_text(os.path.join(history, name)):
            files[name] = content
    write_files(git_dir, files)


def _check_out(
    workspace: Mapping[str, Any], refs: dict[str, str], spare: str | None = None, *, afresh: bool = False
) -> None:
    """Create the git directory and check out the base.

    `spare` is the commit whose files and index are there already.
    """
    make_git_dir(workspace, refs)
    if not workspace["base"]:
        return
    if afresh or spare != workspace["base"]:
        # Smudging would try the network for each large file that is missing. `lfs checkout` never does.
        git = git_in(workspace, GIT_LFS_SKIP_SMUDGE="1")
        # If .gitattributes differs, unchanged blobs may have to be checked out differently.
        if spare and (afresh or git.run("diff-index", "--cached", "--name-only", "HEAD", "--", _ATTRIBUTES)):
            git.run("read-tree", "--reset", "-u", EMPTY_TREE)
        # Workers cost a quarter more in all, so they pay only where processors are idle.
        workers = max(len(os.sched_getaffinity(0)) // (workspace.get("checkouts") or 1), 1)
        git.run("-c", f"checkout.workers={workers}", "read-tree", "--reset", "-u", "HEAD")
    if os.path.isdir(os.path.join(workspace["history"], "lfs")):
        git_in(workspace).run("lfs", "checkout")
        if "info/sparse-checkout" in workspace["git_files"]:  # git-lfs writes the files that are left out, too
            git_in(workspace).run("sparse-checkout", "reapply")


def remove_locks(git_dir: str) -> None:
    """Delete git's lock files. Call it only when no process runs, so that each lock is a stale one."""
    for folder, folders, names in walk(git_dir):
        folders[:] = [name for name in folders if name != "objects"]
        for name in names:
            if name.endswith(".lock"):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, name))


def reopen(link: BlockingChannel, request: dict[str, Any]) -> None:
    """Make an existing worktree ready: remove stale locks, and credentials in remote URLs."""
    remove_locks(request["workspace"]["git_dir"])
    clean_git_dirs(one["git_dir"] for one in (request["workspace"], *submodules(request["workspace"])))
    if home := request.get("home"):  # it has gained a preset
        files = {**request["home_files"], ".gitconfig": f"{read_text(f'{home}/.gitconfig')}\n{request['gitconfig']}"}
        for name in files:
            with contextlib.suppress(OSError):  # a FIFO in its place would block
                os.unlink(os.path.join(home, name))
        _seed_home(home, files, [])
    link.send_message(event="prepared")
