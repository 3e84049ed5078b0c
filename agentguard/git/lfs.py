"""Offline Git LFS: gives a task the base's large files from the user's LFS storage, and brings new ones back."""

import os
import re
import shutil
from collections.abc import Iterable

from agentguard.git.command import Git
from agentguard.git.mirror import link_or_copy
from agentguard.git.repository import Repository, read_optional
from agentguard.protocol.left_out import LeftOut

FILTER = (
    ("filter.lfs.clean", "git-lfs clean -- %f"),
    ("filter.lfs.smudge", "git-lfs smudge -- %f"),
    ("filter.lfs.process", "git-lfs filter-process"),
    ("filter.lfs.required", "true"),
    # A file whose content is not at hand stays a pointer, rather than failing a checkout.
    ("lfs.skipdownloaderrors", "true"),
    # Its pre-push hook would ask the server with a POST, and so the user, at every push.
    ("lfs.locksverify", "false"),
)

_OID_LINE = r"oid sha256:([0-9a-f]{64})$"


def _object(git_dir: str, oid: str) -> str:
    return os.path.join(git_dir, "lfs/objects", oid[:2], oid[2:4], oid)


def is_used(repository: Repository) -> bool:
    attributes = read_optional(os.path.join(repository.root, ".gitattributes"), follow_symlinks=False)
    return "filter=lfs" in attributes or os.path.isdir(os.path.join(repository.common_dir, "lfs/objects"))


def is_available(repository: Repository) -> bool:
    """Tell whether the repository uses LFS and git-lfs is installed."""
    return is_used(repository) and bool(shutil.which("git-lfs", path=repository.git.env.get("PATH")))


def link_large_files(repository: Repository, history: Git, base: str) -> list[LeftOut]:
    """Link the base's large files into the history, where git-lfs looks beside an alternate. Name any that it lacks."""
    if not is_used(repository):
        return []
    found = history.attempt("grep", "-hIE", "^" + _OID_LINE, base).stdout.decode(errors="replace")
    oids = set(re.findall(_OID_LINE, found, re.MULTILINE))
    if oids and not is_available(repository):
        return [LeftOut("the content of LFS files", "git-lfs is not installed, so they are pointers", "install it")]
    missing = 0
    for oid in oids:
        if os.path.isfile(source := _object(repository.common_dir, oid)):
            os.makedirs(os.path.dirname(_object(history.directory, oid)), exist_ok=True)
            link_or_copy(source, _object(history.directory, oid))
        else:
            missing += 1
    why = "you do not have it, so they are pointer files in the task"
    return [LeftOut(f"the content of {missing} of the LFS files", why, "git lfs fetch")] if missing else []


def pointed_to(git: Git, start: str | None, tip: str) -> set[str]:
    """Return the hashes of the large files that the commits from `start` to `tip` point to."""
    span = (tip, *([f"^{start}"] if start else []))
    patches = git.run("log", "-m", "--patch", "--format=", "--extended-regexp", "-G^oid sha256:", *span)
    return set(re.findall(r"^\+" + _OID_LINE, patches, re.MULTILINE))


def deliver(received: str, user: Git, oids: Iterable[str]) -> None:
    """Copy those of these large files that are in `received` to the user's repository.

    Each file there is named by its hash, which has been checked.
    """
    common_dir = user.common_dir()
    for oid in set(os.listdir(received)).intersection(oids):
        if not os.path.exists(destination := _object(common_dir, oid)):
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            link_or_copy(os.path.join(received, oid), destination)
