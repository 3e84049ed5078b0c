"""Sending a task's work out as a git pack, in whatever state the command left git.

Git runs here with a scratch git directory that only borrows the worktree's objects, refs and index.
Stale locks, broken configuration, hooks and a half-done rebase are thus out of the way, and the
worktree's own git directory stays exactly as the command left it.
"""

import os
import shutil
import stat
from typing import Any

from agentguard import wire
from agentguard.guest.checkout import read_text, write_files
from agentguard.guest.git import Git, GitError

_LEFTOVER_MESSAGE = "Save work left uncommitted\n\nagentguard made this commit when the task ended.\n"
_MAX_LEFT = 100


def export(link: wire.Link, request: dict[str, Any]) -> None:
    os.umask(0o077)
    workspace = request["workspace"]
    # With a fixed date, exporting the same work again gives the same commit.
    workspace["env"] |= dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"@{request['time']} +0000")
    try:
        _Export(link, workspace, use_git_dir=True).send()
    except OSError:
        _clear_the_way(workspace["worktree"])
        try:
            _Export(link, workspace, use_git_dir=True).send()
        except GitError:
            _Export(link, workspace, use_git_dir=False).send()


def _clear_the_way(top: str) -> None:
    """Undo what keeps git from reading: a mode without permission, or a FIFO in a file's place."""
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
                # A writer that comes and goes lets a waiting git go on.
                with open(os.open(path, os.O_RDWR), "rb"):
                    os.unlink(path)
        except OSError:
            continue  # git will name it


class _Export:
    def __init__(self, link: wire.Link, workspace: dict[str, Any], *, use_git_dir: bool) -> None:
        self._link = link
        self._workspace = workspace
        self._own = os.path.join(workspace["worktree"], ".git") if use_git_dir else None
        self._scratch = os.path.join(workspace["scratch"], f"export-{os.urandom(8).hex()}")
        self._git = Git(workspace["git"], workspace["worktree"], self._scratch, workspace["env"])
        self._git.on_stall = lambda: _clear_the_way(workspace["worktree"])
        refs = read_text(os.path.join(workspace["history"], "packed-refs")).splitlines()
        # What the user has already.
        self._known = {line.split()[0] for line in refs} | {workspace["base"]} - {None}
        self._left: list[str] = []

    def send(self) -> None:
        try:
            self._make_git_dir()
            refs = self._refs()
            tip = self._tip(refs)
            self._note_refs_left(refs, tip)
            self._link.say(event="pack")
            if tip and tip not in self._known:
                revisions = "".join(f"{line}\n" for line in (tip, *(f"^{oid}" for oid in self._known)))
                command = ("pack-objects", "--revs", "--stdout", "--delta-base-offset", "--quiet")
                for data in self._git.stream(*command, stdin=revisions.encode()):
                    self._link.send(wire.PACK, data)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        if len(self._left) > _MAX_LEFT:
            self._left[_MAX_LEFT:] = [f"{len(self._left) - _MAX_LEFT} more"]
        self._link.say(event="exported", tip=tip, left=[item[:500] for item in self._left])

    def _make_git_dir(self) -> None:
        workspace, own = self._workspace, self._own
        stores = [f"{workspace['history']}/objects"]
        files = {
            "HEAD": f"ref: {workspace['branch']}\n",
            "config": workspace["git_files"]["config"],
            "info/exclude": workspace["git_files"]["info/exclude"],
        }
        write_files(self._scratch, files)
        if own is None:
            os.mkdir(os.path.join(self._scratch, "refs"))
            self._left.append("any commits: the worktree's git directory is damaged")
        elif not os.path.isdir(own):
            raise GitError("the git directory is gone")
        else:
            os.symlink(os.path.join(own, "objects"), os.path.join(self._scratch, "own-objects"))
            stores.append(os.path.join(self._scratch, "own-objects"))
            os.symlink(os.path.join(own, "refs"), os.path.join(self._scratch, "refs"))
            for name in os.listdir(own):
                path = os.path.join(own, name)
                if (name in ("packed-refs", "index") or name.startswith("sharedindex.")) and os.path.isfile(path):
                    # With its time, by which git tells which entries it must look at again.
                    shutil.copy2(path, self._scratch)
            if exclude := read_text(os.path.join(own, "info/exclude")):
                write_files(self._scratch, {"info/exclude": exclude})
        write_files(self._scratch, {"objects/info/alternates": "".join(f"{path}\n" for path in stores)})
        if shallow := read_text(os.path.join(own or workspace["history"], "shallow")):
            write_files(self._scratch, {"shallow": shallow})

    def _refs(self) -> dict[str, str]:
        lines = self._git.run("for-each-ref", "--format=%(refname) %(objectname)").split("\n")
        return dict(line.split(" ") for line in lines if line)

    def _tip(self, refs: dict[str, str]) -> str | None:
        """The command's last commit, with one more on top for whatever it left uncommitted."""
        branch = refs.get(self._workspace["branch"], self._workspace["base"])
        head = self._head(refs) or branch
        if head:
            write_files(self._scratch, {"HEAD": f"{head}\n"})
        changed = self._changed_paths(head)
        if changed is None:
            # It may have ended on another of the user's branches, having only looked at it.
            return branch if head in self._known and branch != self._workspace["base"] else head
        paths = b"".join(os.fsencode(path) + b"\0" for path in changed)
        self._git.run("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=paths)
        tree = self._git.run("write-tree")
        if head and tree == self._git.run("rev-parse", f"{head}^{{tree}}"):
            return head
        parents = ("-p", head) if head else ()
        return self._git.run("commit-tree", *parents, tree, stdin=_LEFTOVER_MESSAGE.encode())

    def _head(self, refs: dict[str, str]) -> str | None:
        content = read_text(os.path.join(self._own, "HEAD")).strip() if self._own else ""
        if content.startswith("ref:"):
            return refs.get(content[4:].strip())
        try:
            return self._git.run("rev-parse", "--verify", "--end-of-options", f"{content}^{{commit}}")
        except GitError:
            return None

    def _changed_paths(self, head: str | None) -> list[str] | None:
        """The paths to stage; None if the worktree and the index are both just as `head` has them."""
        if os.path.exists(os.path.join(self._scratch, "index")):
            try:
                return self._status()
            except GitError:
                os.unlink(os.path.join(self._scratch, "index"))
        self._git.run("read-tree", head or "--empty")
        return self._status()

    def _status(self) -> list[str] | None:
        command = ("status", "--porcelain=v2", "-z", "--untracked-files=all", "--no-renames")
        fields_before_path = {"1": 8, "u": 10, "?": 1}
        tracked: list[str] = []
        untracked: list[str] = []
        dirty = False
        for record in self._git.run(*command, fatal_warning=b"Permission denied").split("\0")[:-1]:
            *fields, path = record.split(" ", fields_before_path[record[0]])
            if path.endswith("/") or (len(fields) > 2 and fields[2].startswith("S")):
                self._left.append(f"nested repository {path.rstrip('/')}")
                dirty = dirty or record[0] != "?"
            else:
                (untracked if record[0] == "?" else tracked).append(path)
                dirty = True
        # Tracked paths first: a file that became a directory must go before its children come.
        return tracked + untracked if dirty else None

    def _note_refs_left(self, refs: dict[str, str], tip: str | None) -> None:
        carried = "".join(f"^{oid}\n" for oid in (*self._known, tip) if oid)
        for name, oid in refs.items():
            kind = {"heads": "branch", "tags": "tag", "stash": "stash", "notes": "notes"}.get(name.split("/")[1])
            if not kind or oid == tip or oid in self._known:
                continue
            if self._git.run("rev-list", "-n1", "--stdin", stdin=f"{oid}\n{carried}".encode()):
                self._left.append(" ".join((kind, *name.split("/", 2)[2:])))
        worktrees = os.path.join(self._own, "worktrees") if self._own else ""
        if os.path.isdir(worktrees):
            self._left += (f"linked worktree {name}" for name in sorted(os.listdir(worktrees)))
