"""Writes a tree that differs from HEAD's in a few paths, without the index of the whole worktree.

`update-index` and `write-tree` each read and rewrite every entry. Here the changed paths get an index of their own, and
`fast-import` applies that to HEAD's tree, of which it reads only the directories on the way.
"""

import os
import re
from collections.abc import Iterable

from agentguard.guest.git import GitError, GuestGit

_MIN_ENTRIES = 2000  # a smaller index is rewritten in less time than two more processes take
_MAX_PATHS = 1000  # fast-import searches a directory from its start for each
_IMPORT = ("-c", "fastimport.unpackLimit=0", "-c", "core.fsync=none", "fast-import", "--quiet", "--force")


def is_faster(entries: int, paths: int) -> bool:
    """Tell whether a partial index pays for `paths` changes in an index with so many `entries`."""
    return entries >= _MIN_ENTRIES and paths <= _MAX_PATHS


def _quoted(path: str) -> str:
    return '"' + re.sub(r'[\0-\x1f"\\]', lambda found: f"\\{ord(found[0]):03o}", path) + '"'


def write_tree(git: GuestGit, head: str, replaced: Iterable[str]) -> str:
    """Write the tree of `head` without the paths `replaced`, and with the entries of git's index."""
    rows = (row.split("\t", 1) for row in git.run("ls-files", "--stage", "-z").split("\0")[:-1])
    entries = {path: fields.removesuffix(" 0") for fields, path in rows}
    commands = (
        # This ref is outside refs/, which is the worktree's own.
        f"commit EXPORT_HEAD\ncommitter none <none> 0 +0000\ndata 0\nfrom {head}",
        *(f"D {_quoted(path)}" for path in replaced if path not in entries),
        *(f"M {entry} {_quoted(path)}" for path, entry in entries.items()),
        'ls ""\n',
    )
    said = git.run(*_IMPORT, stdin=os.fsencode("\n".join(commands)))
    if not said.startswith("040000 tree "):
        raise GitError(f"git fast-import has made no tree: {said}")
    return said.split()[2]
