"""Sends a task's work out as a git pack, in whatever state the command left git.

Git runs here with a scratch git directory that only borrows the worktree's objects, refs and index. Stale locks, broken
configuration, hooks and a half-done rebase thus have no effect, and the worktree's own git directory stays exactly as
the command left it.
"""

import contextlib
import os
import shutil
import stat
from typing import Any

from agentguard.guest import unexported_work, unfinished_operations
from agentguard.guest.checkout import known_commits, submodules
from agentguard.guest.fsutil import read_text, walk, write_files
from agentguard.guest.git import GitError, GuestGit
from agentguard.guest.refs import refs_without_git
from agentguard.guest.worktree_snapshot import Changes, Uncommitted
from agentguard.protocol import frames

_LEFTOVER_MESSAGE = f"{frames.LEFTOVER_SUBJECT}\n\nagentguard made this commit when the task ended.\n"
_MAX_LEFT = 100


def date(request: dict[str, Any]) -> None:
    """Fix git's author and committer dates, so that exporting the same work again gives the same commit."""
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"@{request['time']} +0000")
    request["workspace"]["env"] |= dates


def export(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """Send the task's work, retrying with fewer demands on its git state after each failure."""
    os.umask(0o077)
    workspace = request["workspace"]
    date(request)
    if request["running"]:
        # The command is running, so repair nothing. A file may vanish as git reads it.
        with contextlib.suppress(GitError):
            return Export(link, workspace).send()
        return Export(link, workspace).send(uncommitted_may_fail=True)
    with contextlib.suppress(OSError):
        return Export(link, workspace, mend=True).send()
    _clear_the_way(workspace["worktree"])
    with contextlib.suppress(GitError):
        return Export(link, workspace).send(uncommitted_may_fail=True)
    return Export(link, workspace, use_git_dir=False).send()


def _clear_the_way(top: str) -> None:
    """Undo what keeps git from reading: add missing permissions, and delete FIFOs."""
    pending = [top]
    while pending:
        path = pending.pop()
        try:
            mode = os.lstat(path).st_mode
            needed = 0o700 if stat.S_ISDIR(mode) else 0o600 if stat.S_ISFIFO(mode) else 0o400
            if mode & needed != needed:
                os.chmod(path, stat.S_IMODE(mode) | needed)
            if stat.S_ISDIR(mode):
                pending += (os.path.join(path, name) for name in os.listdir(path))
            elif stat.S_ISFIFO(mode):
                # Opening and closing the write end unblocks a git that is waiting on the FIFO.
                with open(os.open(path, os.O_RDWR), "rb"):
                    os.unlink(path)
        except OSError:
            continue  # git will report it


class Export:
    """One attempt to export a worktree, through a scratch git directory."""

    _needs_index = False  # whether `_tip` must leave the scratch index matching the worktree

    def __init__(
        self, link: frames.BlockingChannel, workspace: dict[str, Any], *, use_git_dir: bool = True, mend: bool = False
    ) -> None:
        self._link = link
        self._workspace = workspace
        self._own: str | None = workspace["git_dir"] if use_git_dir else None
        self._scratch = os.path.join(workspace["scratch"], f"export-{os.urandom(8).hex()}")
        self._git = GuestGit(workspace["git"], workspace["worktree"], self._scratch, workspace["env"])
        if mend:
            self._git.on_stall = lambda: _clear_the_way(workspace["worktree"])
        self._known = known_commits(workspace["history"], workspace["base"])
        self._left: list[str] = []
        self._unsaved: dict[str, str] = {}
        self._only_staged: list[str] = []
        self._unfinished: unfinished_operations.Operation | None = None

    def send(self, *, uncommitted_may_fail: bool = False) -> None:
        """Send the pack and the LFS files, then the tip and a list of what could not be exported."""
        left = self._left
        try:
            self._make_git_dir()
            refs = self._refs()
            tip = self._tip(refs, uncommitted_may_fail, whole=True)
            left += unexported_work.refs(self._git, refs, self._known | {tip} if tip else self._known)
            if self._own:
                reached = {*self._known, *refs.values(), *filter(None, [tip])}
                left += [
                    *unexported_work.on_detached_head(self._git, self._own, reached),
                    *unexported_work.in_git_dir(self._own),
                ]
            left += unexported_work.in_submodules(self._workspace)
            self._send_work(tip)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._say_done(tip)

    def _send_work(self, tip: str | None, most: int | None = None) -> None:
        self._link.send_message(event="pack")
        if tip and tip not in self._known:
            revisions = "".join(f"{line}\n" for line in (tip, *(f"^{oid}" for oid in self._known)))
            command, size = ("pack-objects", "--revs", "--stdout", "--delta-base-offset", "--quiet"), 0
            for data in self._git.stream(*command, stdin=revisions.encode()):
                if most is not None and (size := size + len(data)) > most:
                    raise OSError("its changes are larger than checkpoints.disk")
                self._link.send(frames.PACK, data)
            self._send_large_files()

    def _say_done(self, tip: str | None) -> None:
        if len(left := self._left) > _MAX_LEFT:
            left[_MAX_LEFT:] = [f"{len(left) - _MAX_LEFT} more"]
        operation = self._unfinished.name if self._unfinished else None
        self._link.send_message(event="exported", tip=tip, left=[item[:500] for item in left], unfinished=operation)

    def _make_git_dir(self) -> None:
        workspace, own = self._workspace, self._own
        stores = [f"{workspace['history']}/objects"]
        files = {
            "HEAD": f"ref: {workspace['branch']}\n",
            # The index says which files a sparse checkout leaves out.
            "config": workspace["git_files"]["config"] + "[core]\n\tsparseCheckout = false\n",
            "info/attributes": workspace["git_files"].get("info/attributes", ""),
            "info/exclude": workspace["git_files"]["info/exclude"],
        }
        write_files(self._scratch, files)
        if own is None:
            os.mkdir(os.path.join(self._scratch, "refs"))
            self._left.append(frames.DAMAGED)
        elif not os.path.isdir(own):
            raise GitError("the git directory is gone")
        else:
            os.symlink(os.path.join(own, "objects"), os.path.join(self._scratch, "own-objects"))
            stores.append(os.path.join(self._scratch, "own-objects"))
            os.symlink(os.path.join(own, "refs"), os.path.join(self._scratch, "refs"))
            for name in os.listdir(own):
                path = os.path.join(own, name)
                if (name in ("packed-refs", "index") or name.startswith("sharedindex.")) and os.path.isfile(path):
                    # Keep the mtime, by which git tells which index entries it must check again.
                    shutil.copy2(path, self._scratch)
            if exclude := read_text(os.path.join(own, "info/exclude")):
                write_files(self._scratch, {"info/exclude": exclude})
        write_files(self._scratch, {"objects/info/alternates": "".join(f"{path}\n" for path in stores)})
        if shallow := read_text(os.path.join(own or workspace["history"], "shallow")):
            write_files(self._scratch, {"shallow": shallow})

    def _refs(self) -> dict[str, str]:
        if self._own and (unmoved := refs_without_git(self._own, self._workspace, self._known)):
            return unmoved
        lines = self._git.run("for-each-ref", "--format=%(refname) %(objectname)").split("\n")
        return dict(line.split(" ") for line in lines if line)

    def _tip(self, refs: dict[str, str], uncommitted_may_fail: bool, *, whole: bool = False) -> str | None:
        """Return the command's last commit, with one more on top for whatever it left uncommitted.

        With `whole`, an unfinished operation counts as aborted. If that state is not known, return None.
        """
        workspace = self._workspace
        branch: str | None = refs.get(workspace["branch"], workspace["base"])
        head = self._head(refs) or branch
        if head:
            write_files(self._scratch, {"HEAD": f"{head}\n"})
        self._unfinished = unfinished_operations.find(self._own, head) if self._own else None
        start = head
        if whole and self._unfinished and not (start := self._commit(self._unfinished.start or "")):
            return None
        filled = {inner["path"] for inner in submodules(workspace)}
        uncommitted = Uncommitted(self._git, workspace, self._scratch, filled)
        try:
            changes = uncommitted.changes(head)
            if whole and (changes.gone or changes.present or head != workspace["base"]):
                self._link.send_message(event="changed")
            self._unfinished = self._unfinished or (unfinished_operations.CONFLICT if changes.unmerged else None)
            if not self._unfinished:
                self._only_staged = uncommitted.only_staged(changes)
            elif whole and start:
                changes = uncommitted.abort(changes, start, keep_edits=self._unfinished.keeps_edits)
            tree = self._new_tree(uncommitted, changes, start)
        except GitError as error:
            # The commits are still exported if they are intact. If not, this raises and only the files are exported. On
            # a full disk, an export with no new commit fails, so that it can be retried.
            if not uncommitted_may_fail or not start or (start in self._known and "No space left" in str(error)):
                raise
            self._git.run("rev-list", "--objects", "--quiet", "--no-walk", start)
            tree = None
            self._left.append(f"uncommitted changes: {error}")
        self._left += [*uncommitted.left, *(f"the staged version of {path}" for path in self._only_staged)]
        self._unsaved = uncommitted.unsaved
        if tree:
            parents = ("-p", start) if start else ()
            title = workspace.get("title")
            message = f"{title}\n\n{frames.TITLED_LEFTOVER_BODY}\n" if title else _LEFTOVER_MESSAGE
            return self._git.run("commit-tree", *parents, tree, stdin=message.encode())
        # It may have ended on an older commit or another of the user's branches, having only looked at it. Or
        # `git rebase --quit` has left it, in a conflict, on a copy of only some of its commits.
        if start and branch and branch not in (start, head):
            is_partial = (
                whole and self._unfinished and unexported_work.has_commits(self._git, [branch], [start, *self._known])
            )
            if is_partial or not unexported_work.has_commits(self._git, [start], [branch, *self._known]):
                return branch
        return start

    def _new_tree(self, uncommitted: Uncommitted, changes: Changes, start: str | None) -> str | None:
        """Write the tree with the changes. Return None if there are none, or if it is the tree of `start`."""
        if not (start and (changes.gone or changes.present)):
            return uncommitted.tree(changes)
        with contextlib.closing(self._git.begin("rev-parse", f"{start}^{{tree}}")) as old:
            tree = uncommitted.tree(changes, None if self._needs_index else start)
            return None if tree == b"".join(old).decode().strip() else tree

    def _head(self, refs: dict[str, str]) -> str | None:
        content = read_text(os.path.join(self._own, "HEAD")).strip() if self._own else ""
        return refs.get(content[4:].strip()) if content.startswith("ref:") else self._commit(content)

    def _commit(self, revision: str) -> str | None:
        try:
            return self._git.run("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            return None

    def _send_large_files(self) -> None:
        """Send the Git LFS objects, which are not in the pack, except those that came from the user."""
        borrowed = {name for _, _, names in walk(f"{self._workspace['history']}/lfs/objects") for name in names}
        for git_dir in (self._workspace["git_dir"], self._scratch):
            for folder, _, names in walk(f"{git_dir}/lfs/objects"):
                for name in set(names) - borrowed:
                    if os.path.isfile(path := os.path.join(folder, name)):
                        borrowed.add(name)
                        self._link.send_message(event="largefile")
                        with open(path, "rb") as file:
                            while data := file.read(frames.CHUNK):
                                self._link.send(frames.PACK, data)
