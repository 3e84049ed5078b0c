"""Matches a pattern that anyone may have written. `glob` has no bound on its work, and follows links in circles."""

import collections
import fnmatch
import os

MAX_FOLDERS = 5000
MAX_FOUND = 4000


def search(top: str, pattern: str) -> tuple[list[str], bool]:
    """Return the matching paths from `top`, and whether that is all of them.

    A wildcard matches no hidden name, and `**` enters neither a link nor `node_modules`.
    """
    parts = pattern.split("/")
    parts += ["*"] * (parts[-1] == "**")
    found: set[str] = set()
    pending = collections.deque([("", 0)])
    for _ in range(MAX_FOLDERS):
        if not pending or len(found) >= MAX_FOUND:
            break
        folder, at = pending.popleft()
        entries = _entries(os.path.join(top, folder))
        if parts[at] == "**":
            below = (one.name for one in entries if one.is_dir(follow_symlinks=False) and one.name != "node_modules")
            pending += ((f"{folder}{name}/", at) for name in below if name[0] != ".")
        while parts[at] == "**":
            at += 1
        for entry in entries:
            if fnmatch.fnmatchcase(entry.name, parts[at]) and (entry.name[0] != "." or parts[at].startswith(".")):
                if at + 1 == len(parts):
                    found.add(folder + entry.name)
                elif os.path.isdir(entry.path) and len(pending) <= MAX_FOLDERS:
                    pending.append((f"{folder}{entry.name}/", at + 1))
    return sorted(found)[:MAX_FOUND], not pending and len(found) <= MAX_FOUND


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (OSError, ValueError):
        return []
