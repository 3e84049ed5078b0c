"""Runs the user's git filters on files that the guest checks out or exports.

The guest's other git commands have no filter, since the command can rewrite a filter's script. Here each run has a time
limit, and a failure concerns only its own files.
"""

import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from agentguard.guest.fsutil import read_text
from agentguard.guest.git import GitError, GitTimeoutError, GuestGit
from agentguard.guest.remote_urls import quoted
from agentguard.util import timeouts

_FILE_SECONDS, _TOTAL_SECONDS = timeouts.scaled(20), timeouts.scaled(120)


def _terminated(items: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(item) + b"\0" for item in items)


def _settings(commands: Mapping[str, str]) -> dict[str, str]:
    """Make a filter required. Otherwise git takes a file as it is when the filter fails."""
    return {"clean": "cat", "smudge": "cat", **commands, "required": "true"}


def config(filters: Mapping[str, Mapping[str, str]]) -> str:
    """Return the text that defines these filters in a git config file."""
    return "".join(
        f"[filter {quoted(name)}]\n" + "".join(f"\t{key} = {quoted(value)}\n" for key, value in _settings(one).items())
        for name, one in filters.items()
    )


class Filters:
    """The filters of one worktree. `git` must have none of them in its config."""

    def __init__(self, git: GuestGit, workspace: Mapping[str, Any]) -> None:
        self._git, self._worktree = git, workspace["worktree"]
        self._filters: Mapping[str, Mapping[str, str]] = workspace.get("filters", {})
        self._deadline = time.monotonic() + _TOTAL_SECONDS
        self._stalled: set[str] = set()

    def of(self, paths: Collection[str]) -> dict[str, str]:
        """Return the filter of each regular file that has one."""
        if not self._filters or not paths:
            return {}
        fields = self._git.run("check-attr", "-z", "--stdin", "filter", stdin=_terminated(paths)).split("\0")
        found = zip(fields[:-1:3], fields[2::3], strict=True)
        return {path: name for path, name in found if name in self._filters and self._mode(path)}

    def _mode(self, path: str) -> str | None:
        try:
            mode = os.lstat(os.path.join(self._worktree, path)).st_mode
        except OSError:
            return None
        return ("100755" if mode & stat.S_IXUSR else "100644") if stat.S_ISREG(mode) else None

    def _run(self, name: str, *args: str, stdin: bytes = b"", seconds: float) -> str:
        settings = {f"filter.{name}.{key}": value for key, value in _settings(self._filters[name]).items()}
        seconds = min(seconds, self._deadline - time.monotonic())
        if name in self._stalled or seconds <= 0:
            raise GitTimeoutError("it takes too long")
        try:
            return self._git.run_with_timeout(*args, settings=settings, stdin=stdin, seconds=seconds)
        except GitTimeoutError:
            self._stalled.add(name)
            raise

    def clean(self, path: str, name: str) -> str:
        """Store what a filter makes of a file, and return its line for `update-index --index-info`."""
        oid = self._run(name, "hash-object", "-w", "--", path, seconds=_FILE_SECONDS)
        if not (mode := self._mode(path)) or len(oid) != 40 or not oid.isalnum():
            raise GitError("the file has gone")
        return f"{mode} {oid}\t{path}"

    def smudge(self, git_dir: str) -> list[str]:
        """Write the filtered files of the index again, through their filters. Return the filters that fail."""
        active = {name for name, one in self._filters.items() if "process" in one or one.get("smudge", "cat") != "cat"}
        if not active or not self._may_be_used(active, git_dir):
            return []
        found, failed = self.of(self._git.run("ls-files", "-z").split("\0")[:-1]), []
        for name in sorted(active.intersection(found.values())):
            paths = [path for path in found if found[path] == name]
            # git leaves a file alone that has not changed since it wrote it.
            command = ("checkout-index", "--force", "--index", "-z", "--stdin")
            self._remove(paths)
            try:
                self._run(name, *command, stdin=_terminated(paths), seconds=_TOTAL_SECONDS)
            except GitError:
                failed.append(name)
                self._remove([*paths, os.path.join(git_dir, "index.lock")])
                self._git.run(*command, stdin=_terminated(paths))
        return failed

    def _remove(self, paths: Iterable[str]) -> None:
        for path in filter(os.path.lexists, (os.path.join(self._worktree, one) for one in paths)):
            os.unlink(path)

    def _may_be_used(self, names: Iterable[str], git_dir: str) -> bool:
        """Tell without running git whether any attribute file can name these filters."""
        own = (f"{self._worktree}/.git/info/{name}" for name in ("attributes", "user-attributes"))
        text = "".join(map(read_text, (f"{self._worktree}/.gitattributes", *own)))
        return any(f"filter={name}" in text for name in names) or "/.gitattributes" in read_text(f"{git_dir}/index")
