"""Reads a worktree's refs from their files, in the usual case that the command has made no commit."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from agentguard.guest.fsutil import read_text, walk

_SYMBOLIC = "ref: "


def refs_without_git(git_dir: str, workspace: Mapping[str, Any], known: Collection[str]) -> dict[str, str] | None:
    """Return what `git for-each-ref` would, if each ref names one of the `known` objects. Otherwise return None."""
    try:
        if (packed := read_text(f"{git_dir}/packed-refs")) != read_text(f"{workspace['history']}/packed-refs"):
            return None
        paths = (f"{folder}/{name}" for folder, _, names in walk(f"{git_dir}/refs") for name in names)
        loose = {os.path.relpath(path, git_dir): read_text(path).removesuffix("\n") for path in paths}
    except OSError:
        return None
    if workspace["branch"] not in loose:  # its directory may be unreadable
        return None
    refs = {name: oid for oid, _, name in (line.partition(" ") for line in packed.split("\n")[:-1])} | loose
    for name, content in loose.items():
        if content.startswith(_SYMBOLIC):
            refs[name] = refs.get(content.removeprefix(_SYMBOLIC), "")
    return refs if all(oid in known for oid in refs.values()) else None
