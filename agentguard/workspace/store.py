"""A task's store: where its export is checked, and from where the vetted commits are delivered.

No sandbox can read a store. It borrows the task's history, which only the daemon writes.
"""

import os
import re
import tempfile
from typing import NamedTuple

from agentguard.errors import Failure
from agentguard.workspace.git import Git, GitFailure, lines, make_bare
from agentguard.workspace.repository import read_optional

MAX_PACK_BYTES = 2 * 1024**3
MAX_PACK_OBJECTS = 2_000_000
CHECK_SECONDS = 300

_OID = re.compile(r"[0-9a-f]{40}")
_UNPACK_LIMIT = 100  # below this many objects git keeps a fetch loose, and so do we


class Change(NamedTuple):
    commits: int
    files: int
    insertions: int
    deletions: int
    nested: list[str]  # gitlinks that it adds or moves: their commits are not in the export


def _object_count(header: bytes) -> int:
    return int.from_bytes(header[8:12])


class Store:
    def __init__(self, user: Git, directory: str, history: str) -> None:
        self._user = user
        self._history = history
        shallow = read_optional(os.path.join(history, "shallow"))
        alternates = os.path.relpath(os.path.join(history, "objects"), os.path.join(directory, "objects"))
        make_bare(
            directory,
            {"objects/info/alternates": alternates + "\n", **({"shallow": shallow} if shallow else {})},
        )
        self.git = user.own(directory)

    def receive(self, pack: str, tip: str) -> None:
        """Take in a pack from a sandbox. Raises Failure, with the reason, unless it is sound and whole."""
        with open(pack, "rb", buffering=0) as file:
            if header := os.pread(file.fileno(), 12, 0):
                if _object_count(header) > MAX_PACK_OBJECTS:
                    raise Failure(f"its pack has more than {MAX_PACK_OBJECTS} objects")
                try:
                    self.git.run("index-pack", "--stdin", "--strict", stdin=file, timeout=CHECK_SECONDS)
                except GitFailure as failure:
                    raise Failure(f"git refuses its pack: {failure.said}") from None
        if not _OID.fullmatch(tip) or self.git.types([tip]).get(tip) != "commit":
            raise Failure("its pack lacks the commit that it names")

    def describe(self, tip: str, base: str | None) -> Change:
        git = self.git
        before = base or git.run("hash-object", "-t", "tree", "--stdin")
        compare = ("diff-tree", "-r", "-z", "--no-renames", "--raw", "--shortstat", before, tip)
        *fields, totals = git.run(*compare, timeout=CHECK_SECONDS).split("\0")
        nested = [path for meta, path in zip(fields[::2], fields[1::2], strict=True) if meta[8:14] == "160000"]
        counts = {word: int(number) for number, word in re.findall(r"([0-9]+) (insertion|deletion)", totals)}
        commits = int(git.run("rev-list", "--count", tip, *([f"^{base}"] if base else [])))
        return Change(commits, len(fields) // 2, counts.get("insertion", 0), counts.get("deletion", 0), nested)

    def deliver(self, tip: str, branch: str, base: str | None) -> None:
        """Create `branch` in the user's repository. Objects that the gate took out never go there."""
        user, ref = self._user, f"refs/heads/{branch}"
        if current := user.commit(ref):
            if user.attempt("merge-base", "--is-ancestor", tip, current).returncode == 0:
                return  # delivered already, by a daemon that was killed before it could say so
            raise Failure(f"the branch {branch} exists, with other commits", f"Rename it: git branch -m {branch} NAME")
        refs = read_optional(os.path.join(self._history, "packed-refs")).splitlines()
        # The user may have rewritten and pruned history since the task began.
        shared = user.types({*(row.split()[0] for row in refs), *filter(None, [base])})
        with tempfile.TemporaryFile(dir=self.git.directory, buffering=0) as pack:
            revisions = lines([tip, *(f"^{oid}" for oid in shared)])
            self.git.run("pack-objects", "--revs", "--stdout", "--quiet", stdin=revisions, stdout=pack)
            count = _object_count(os.pread(pack.fileno(), 12, 0))
            pack.seek(0)
            user.run(
                *(("unpack-objects", "-q") if count < _UNPACK_LIMIT else ("index-pack", "--stdin")),
                stdin=pack,
            )
        user.run("rev-list", "--objects", "--quiet", "--missing=allow-promisor", tip, "--not", "--all")
        user.run("update-ref", "-m", "agentguard: the task's work", ref, tip, "")
