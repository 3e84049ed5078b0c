"""Takes a checkpoint of the worktree, and restores the worktree to one.

Both work in an export's scratch git directory, so that neither obeys the command's git configuration.
"""

import contextlib
import os
import re
import shutil
from typing import Any

from agentguard.guest import checkout, unexported_work, unfinished_operations
from agentguard.guest.export import Export, date
from agentguard.guest.filters import Filters
from agentguard.guest.fsutil import read_text, remove, walk, write_files
from agentguard.guest.git import GitError
from agentguard.protocol import frames
from agentguard.protocol.frames import EMPTY_TREE


class RestoreRefusedError(OSError):
    """A restore is refused, and nothing was changed."""


def take(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """Send the worktree's state as a pack, unless its commit is `request["unless"]`."""
    os.umask(0o077)
    with contextlib.closing(_Worktree(link, request)) as worktree:
        worktree.send_unless(request["unless"], request["most"])


def restore(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """Restore the worktree to a checkpoint, and report success to the daemon."""
    restore_worktree(link, request)
    link.send_message(event="prepared")


def restore_worktree(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """Restore the worktree to a checkpoint, without reporting success."""
    os.umask(request["umask"])
    if not request["running"]:
        checkout.remove_locks(request["workspace"]["git_dir"])
    with contextlib.closing(_Worktree(link, request)) as worktree:
        worktree.restore(request["restore"])


class _Worktree(Export):
    def __init__(self, link: frames.BlockingChannel, request: dict[str, Any]) -> None:
        date(request)
        super().__init__(link, request["workspace"])

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _look(self) -> tuple[str | None, dict[str, str]]:
        """Update the scratch index to match the worktree, and return the tip and the refs."""
        try:
            self._make_git_dir()
            refs = self._refs()
            git_dir = self._workspace["git_dir"]
            if not all(os.path.exists(os.path.join(git_dir, name)) for name in ("HEAD", "objects", "refs")):
                raise GitError("the git directory is damaged")
            if head := self._head(refs) or refs.get(self._workspace["branch"]):
                self._git.run("rev-list", "--objects", "--quiet", "--no-walk", head)
        except OSError:
            self.close()
            self._own, refs = None, {}
            self._make_git_dir()
        return self._tip(refs, uncommitted_may_fail=False), refs

    def send_unless(self, unchanged: str | None, most: int) -> None:
        tip, _ = self._look()
        self._send_work(None if tip == unchanged else tip, most)
        self._say_done(tip)

    def restore(self, wanted: dict[str, Any]) -> None:
        """Set HEAD to `head` and the files to `tip`. The objects are in the history, or in a pack in its `folder`."""
        workspace, git_dir = self._workspace, self._workspace["git_dir"]
        self._needs_index = True
        tip, refs = self._look()
        if tip != wanted.get("expected", tip):
            raise RestoreRefusedError("it has changed its files meanwhile")
        if self._own and unexported_work.has_autostash(self._own):
            raise RestoreRefusedError("an unfinished merge or rebase has stashed changes, which would be lost")
        folder = os.path.join(workspace["history"], wanted.get("folder", "none"))
        self._take_objects(os.path.join(self._scratch, "objects"), folder)
        target, head = wanted["tip"] or EMPTY_TREE, wanted["head"]
        self._check_the_way(target)
        if not self._own:
            if os.path.lexists(git_dir):
                shutil.move(git_dir, os.path.join(workspace["env"]["HOME"], f"damaged-git-{os.urandom(4).hex()}"))
            checkout.make_git_dir(workspace, {"HEAD": f"ref: {workspace['branch']}\n"})
        lock = os.path.join(git_dir, "index.lock")
        try:
            os.close(os.open(lock, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
        except FileExistsError:
            raise RestoreRefusedError("its git is at work, or has left .git/index.lock behind") from None
        try:
            self._take_objects(os.path.join(git_dir, "objects"), folder)
            ignored = self._ignored()
            self._keep(*wanted.get("keep", ()), *([self._commit_index()] if self._only_staged else []))
            unfinished_operations.mark(
                git_dir, wanted["operation"], self._head(refs) or refs.get(workspace["branch"]), head
            )
            self._write_files(target, os.path.join(folder, "large-files"))
            self._go_on_ignoring(ignored - self._ignored())
            self._write_index(head, lock)
            self._write_refs(
                head, refs.get(workspace["branch"]), {*filter(None, (tip, head)), *wanted.get("replaces", ())}
            )
        except OSError:
            os.unlink(lock)
            raise
        os.replace(lock, os.path.join(git_dir, "index"))
        checkout.check_out_submodules(workspace)
        if wanted.get("unfinished"):
            unfinished_operations.mark(git_dir, wanted["unfinished"], head)
        else:
            unfinished_operations.unmark(git_dir)

    def _keep(self, *commits: str) -> None:
        """Give each commit a branch, which exports then report."""
        write_files(self._workspace["git_dir"], {f"refs/heads/before-rewind-{oid[:8]}": f"{oid}\n" for oid in commits})

    def _commit_index(self) -> str:
        """Commit what the command has staged, which a checkpoint lacks."""
        git_dir = self._workspace["git_dir"]
        index = shutil.copy(os.path.join(git_dir, "index"), os.path.join(self._scratch, "staged"))
        places = {"GIT_INDEX_FILE": index, "GIT_OBJECT_DIRECTORY": os.path.join(git_dir, "objects")}
        git = checkout.git_in({**self._workspace, "git_dir": self._scratch}, **places)
        return git.run("commit-tree", "-m", "What was staged before a rewind", git.run("write-tree"))

    def _take_objects(self, objects: str, folder: str) -> None:
        if os.path.exists(source := os.path.join(folder, "pack")):
            os.makedirs(os.path.join(objects, "pack"), exist_ok=True)
            pack = os.path.join(objects, "pack", f"pack-{os.path.basename(folder)}.pack")
            self._git.run("index-pack", shutil.copyfile(source, pack))

    def _check_the_way(self, target: str) -> None:
        """Refuse a restore that would overwrite an ignored or oversized file, since no checkpoint has those."""
        top = self._workspace["worktree"]
        saved = set(self._git.run("ls-files", "-z").split("\0"))
        if unsaved := self._unsaved.keys() & saved:
            raise RestoreRefusedError(f"it would overwrite {min(unsaved)}, {self._unsaved[min(unsaved)]}")
        listing = self._git.run("diff-index", "--cached", "-z", "--diff-filter=D", target).split("\0")
        for meta, added in zip(listing[:-1:2], listing[1::2], strict=True):
            path = added
            while path and not os.path.lexists(os.path.join(top, path)):
                path = os.path.dirname(path)
            found = [path]
            if os.path.isdir(full := os.path.join(top, path)) and not os.path.islink(full):
                in_its_place = walk(full) if path == added and not meta.startswith(":160000") else ()
                found = [
                    os.path.relpath(f"{folder}/{name}", top) for folder, _, names in in_its_place for name in names
                ]
            if unsaved := set(found) - saved:
                raise RestoreRefusedError(f"it would overwrite {min(unsaved)}, which git ignores and no checkpoint has")

    def _write_files(self, target: str, large_files: str) -> None:
        offline = checkout.git_in({**self._workspace, "git_dir": self._scratch}, GIT_LFS_SKIP_SMUDGE="1")
        offline.run("read-tree", "--reset", "-u", target)
        if failed := Filters(offline, self._workspace).smudge(self._scratch):
            raise GitError(f"the git filter {failed[0]} fails")
        own = os.path.join(self._workspace["git_dir"], "lfs")
        for oid in os.listdir(large_files) if os.path.isdir(large_files) else ():
            os.makedirs(folder := os.path.join(own, "objects", oid[:2], oid[2:4]), exist_ok=True)
            shutil.copyfile(os.path.join(large_files, oid), os.path.join(folder, oid))
        uses_lfs = os.path.isdir(own) or os.path.isdir(os.path.join(self._workspace["history"], "lfs"))
        if uses_lfs and target != EMPTY_TREE and "git-lfs" in self._workspace["git_files"]["config"]:
            write_files(self._scratch, {"HEAD": f"{target}\n"})
            self._git.run("-c", f"lfs.storage={own}", "lfs", "checkout")

    def _ignored(self) -> set[str]:
        listing = self._git.run("status", "--porcelain", "-z", "--no-renames", "--ignored=matching", "-unormal")
        return {row[3:] for row in listing.split("\0") if row.startswith("!! ")}

    def _go_on_ignoring(self, paths: set[str]) -> None:
        """Add `paths` to info/exclude.

        Otherwise an older .gitignore would make them untracked files, which the next export would take and an undo
        would delete.
        """
        if paths:
            exclude = read_text(os.path.join(self._workspace["git_dir"], "info/exclude"))
            lines = ("/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path).replace("\n", "?") for path in sorted(paths))
            text = "\n".join((exclude, "# Ignored before a rewind", *lines, ""))
            write_files(self._workspace["git_dir"], {"info/exclude": text})

    def _write_index(self, head: str | None, destination: str) -> None:
        """Write an index that matches `head`, so that uncommitted changes come back unstaged.

        A force-added ignored file stays staged, since it counts as work only while it is.
        """
        forced = self._git.run("ls-files", "-z", "--stage", "--cached", "--ignored", "--exclude-standard")
        self._git.run("read-tree", "--reset", head or EMPTY_TREE)
        self._git.run("update-index", "--no-split-index", "--replace", "-z", "--index-info", stdin=os.fsencode(forced))
        shutil.copyfile(index := os.path.join(self._scratch, "index"), destination)
        os.utime(destination, ns=(os.stat(index).st_atime_ns, os.stat(index).st_mtime_ns))

    def _write_refs(self, head: str | None, old: str | None, saved: set[str]) -> None:
        git_dir, branch = self._workspace["git_dir"], self._workspace["branch"]
        files = {"HEAD": f"ref: {branch}\n", **({branch: f"{head}\n"} if head else {})}
        # The command was on another branch, so the checkpoint before this lacks the task's own.
        if old and unexported_work.has_commits(self._git, [old], saved | self._known):
            self._keep(old)
        unfinished_operations.remove_state_files(git_dir)
        if not head:
            remove(os.path.join(git_dir, branch))
        write_files(git_dir, {f"{name}.lock": content for name, content in files.items()})
        for name in files:
            os.replace(os.path.join(git_dir, f"{name}.lock"), os.path.join(git_dir, name))
