"""A task's quarantine: the bare repository in which its export is checked and read.

No sandbox can read it. Its git alternate is the task's history, which only the daemon writes.
"""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.git.command import Git, GitCommandError, make_bare, object_count
from agentguard.git.repository import read_optional
from agentguard.protocol import frames

MAX_EXPORT_BYTES = 2 * 1024**3
MAX_PACK_OBJECTS = 2_000_000
MAX_UNPACKED_OBJECT = "1g"
CHECK_SECONDS = 300
MAX_COUNTED_FILE = "2m"  # the lines of a larger file are not counted: that takes about 40 bytes of memory for each

# The gate holds every change to .gitmodules, so a fault in that file need not keep the rest back.
_STRICT = "--strict=" + ",".join(f"gitmodules{fault}=ignore" for fault in ("Name", "Parse", "Path", "Update", "Url"))
_MAX_FIRST = 500  # git tries each of them on each path
_OID = re.compile(r"[0-9a-f]{40}")


class DiffStat(NamedTuple):
    files: int
    insertions: int
    deletions: int


class Quarantine:
    """A bare repository that takes in untrusted packs, and diffs their commits."""

    def __init__(self, user: Git, directory: str, history: str) -> None:
        self.directory = directory
        self.history = history
        alternates = os.path.relpath(os.path.join(history, "objects"), os.path.join(directory, "objects"))
        shallow = read_optional(os.path.join(history, "shallow"))
        make_bare(directory, {"objects/info/alternates": alternates + "\n", "shallow": shallow})
        own = user.own(directory)
        # A few bytes of a delta can stand for gigabytes.
        self.git = replace(own, env={**own.env, "GIT_ALLOC_LIMIT": MAX_UNPACKED_OBJECT})

    def receive(self, pack: str, tip: str) -> None:
        """Take in a pack from a sandbox.

        Raise AgentGuardError unless it is valid, complete and has the commit `tip`.
        """
        self.take(pack)
        if not _OID.fullmatch(tip) or self.git.types([tip]).get(tip) != "commit":
            raise AgentGuardError("its pack lacks the commit that it names")

    def take(self, pack: str, *, thin: bool = False) -> None:
        """Check a pack with `git index-pack --strict` and add its objects."""
        with open(pack, "rb", buffering=0) as file:
            if object_count(file) > MAX_PACK_OBJECTS:
                raise AgentGuardError(f"its pack has more than {MAX_PACK_OBJECTS} objects")
            try:
                if os.path.getsize(pack):
                    options = (_STRICT, "--fix-thin") if thin else (_STRICT,)
                    self.git.run("index-pack", "--stdin", *options, stdin=file, timeout=CHECK_SECONDS)
            except GitCommandError as failure:
                raise AgentGuardError(f"git refuses its pack: {failure.said}") from None

    def is_same_leftover(self, one: str, other: str) -> bool:
        """Tell whether both commits save the same uncommitted work, and differ only in their dates."""
        found = set(self.git.run("log", "--no-walk", "--format=%T %P %s", one, other).split("\n"))
        return len(found) == 1 and found.pop().endswith(frames.LEFTOVER_SUBJECT)

    def head_of(self, tip: str) -> str:
        """Return the task's last commit: `tip`, or its parent if it only saves what was uncommitted."""
        parents, _, subject = self.git.run("log", "--no-walk", "--format=%P;%s", tip).partition(";")
        return parents if subject == frames.LEFTOVER_SUBJECT else tip

    def describe(self, start: str, tip: str) -> DiffStat:
        """Count the files, insertions and deletions between two commits or trees."""
        compare = ("diff-tree", "-r", "-z", "--no-renames", "--raw", "--shortstat", start, tip)
        *fields, totals = self.git.run(
            "-c", f"core.bigFileThreshold={MAX_COUNTED_FILE}", *compare, timeout=CHECK_SECONDS
        ).split("\0")
        counts = {word: int(number) for number, word in re.findall(r"([0-9]+) (insertion|deletion)", totals)}
        return DiffStat(len(fields) // 2, counts.get("insertion", 0), counts.get("deletion", 0))

    def write_diff(self, start: str, tip: str, out: IO[bytes], *, first: Sequence[str], stat: bool) -> None:
        """Write the whole diff, or its diffstat, to `out`, starting with the paths in `first`."""
        with tempfile.NamedTemporaryFile(dir=self.directory) as order:
            # A line of this file is a pattern, in which `?` stands in for what a line cannot hold.
            order.writelines(re.sub(rb"[^\w/.-]", b"?", os.fsencode(path)) + b"\n" for path in first[:_MAX_FIRST])
            order.flush()
            form = ("--stat=110", "--stat-graph-width=24") if stat else ("--patch",)
            self._diff(start, tip, out, (*form, "--find-renames", f"-O{order.name}"), ())

    def write_full_diff(self, start: str, tip: str, out: IO[bytes], paths: Sequence[str]) -> None:
        """Write the diff of `paths` as text, even if git takes them for binary: one NUL must not hide a script."""
        for index in range(0, len(paths), 200):
            named = [f":(literal){path}" for path in paths[index : index + 200]]
            self._diff(start, tip, out, ("--patch", "--text", "--no-renames"), named)

    def _diff(self, start: str, tip: str, out: IO[bytes], options: Sequence[str], paths: Sequence[str]) -> None:
        command = ("diff-tree", "-r", *options, start, tip, "--", *paths)
        self.git.run(*command, stdout=out, timeout=CHECK_SECONDS)


def changed_lines(git: Git, sign: str, old: str, new: str, path: str) -> set[str]:
    """Return the lines that a file gains (`+`) or loses (`-`) between two trees."""
    patch = git.run("diff-tree", "-r", "--patch", "--text", "--unified=0", old, new, "--", f":(literal){path}")
    return {line[1:] for line in patch.partition("\n@@")[2].split("\n") if line.startswith(sign)}
