"""Updates the files of a user's checkout completely or not at all.

git changes one file after another, and a full disk or a kill leaves the checkout in between. So a journal names the
paths first, and `roll_back` restores those that hold what git wrote, at once or at a later command.
"""

import contextlib
import fcntl
import json
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import msgspec

from agentguard.errors import AgentGuardError, NewerFormatError
from agentguard.git.command import Git, GitCommandError
from agentguard.git.objects import EXECUTABLE, GITLINK, Entry, TreeReader, index_info
from agentguard.git.temp_repo import JOURNAL, TempRepo
from agentguard.git.working_copy import folders_of, skipped_paths
from agentguard.util import atomic

FORMAT = 1

_BLOCK = 512  # a write that is cut short ends at a multiple of this


class Journal(msgspec.Struct, kw_only=True):
    """The record of an update in progress, from which it can be finished or rolled back."""

    version: int = FORMAT
    checkout: str
    head: str | None
    before: str | None  # the commits whose files the checkout has, and is to have
    after: str
    moves_head: bool
    paths: list[str]  # those that differ
    record: dict[str, Any]  # what the caller has to store once the update is complete


@contextlib.contextmanager
def workspace(user: Git, directory: str, *stores: str) -> Iterator[TempRepo]:
    """Make a temporary repository that outlives the block if it holds a journal."""
    if not os.path.exists(journal := os.path.join(directory, JOURNAL)):
        shutil.rmtree(directory, ignore_errors=True)
    try:
        yield TempRepo(user, directory, stores)
    finally:
        if not os.path.exists(journal):
            shutil.rmtree(directory, ignore_errors=True)


def in_the_way(git: Git, trees: TreeReader, before: str | None, after: str, edited: Collection[str]) -> set[str]:
    """Find the user's edits, and their untracked and ignored files, that the update would overwrite."""

    def untracked(path: str) -> list[str]:
        for step in (*folders_of(path), path):
            full = os.path.join(git.directory, step)
            if step == path or not os.path.isdir(full) or os.path.islink(full):
                if step == path and (old := trees.at(before, path)) and old.is_tree:  # it becomes a file
                    return git.run("ls-files", "-z", "--others", "--", f":(literal){path}/").split("\0")[:-1]
                return [step] if os.path.lexists(full) and not trees.at(before, step) else []
        return []

    changed = trees.changes(before, after)
    blocked = {path for path in edited if changed.keys() & {path, *folders_of(path)}}
    return blocked | {found for path, node in changed.items() if node for found in untracked(path)}


def run(
    scratch: TempRepo,
    git: Git,
    *commands: Sequence[str],
    before: str | None,
    after: str,
    record: dict[str, Any],
) -> None:
    """Run the git commands that take the checkout from `before` to `after`, and roll back if one fails.

    `scratch` must have taken its snapshot, and nothing may be `in_the_way`. The journal stays after a success too,
    until `finish`.
    """
    paths = list(TreeReader(scratch.git).changes(before, after))
    journal = Journal(
        checkout=git.directory,
        head=git.commit("HEAD"),
        before=before,
        after=after,
        moves_head=git is not scratch.user,
        paths=paths,
        record=record,
    )
    # The standard library's JSON, since a path need not be UTF-8.
    atomic.replace(os.path.join(scratch.git.directory, JOURNAL), json.dumps(msgspec.to_builtins(journal)).encode())
    try:
        # git inherits the lock, so a later daemon waits for a git that has outlived this one.
        with _locked(scratch.git.directory) as file:
            for command in commands:
                git.run(*command, stdin=file)
    except GitCommandError as failure:
        cause = failure.said.split("\n")
        try:
            roll_back(scratch, journal)
        except (AgentGuardError, OSError):
            raise AgentGuardError(
                f"git could update only some files of {git.directory}: {cause[0]}",
                "Mend that and run this command again, which first restores those files.",
            ) from None
        said = " ".join(" ".join(cause[:4]).split()).rstrip(".")
        raise AgentGuardError(
            f"git cannot update {git.directory}: {said}. Nothing was changed.", "Mend that, and try again."
        ) from None


@contextlib.contextmanager
def _locked(directory: str) -> Iterator[IO[bytes]]:
    with open(os.path.join(directory, JOURNAL), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def interrupted(directory: str) -> Journal | None:
    """Read the journal that an earlier update has left, once its git has ended."""
    try:
        with _locked(directory) as file:
            fields = json.load(file)
        if fields["version"] > FORMAT:
            raise NewerFormatError(file.name, fields["version"], FORMAT)
        return msgspec.convert(fields, Journal)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise AgentGuardError(
            f"{directory}/{JOURNAL} is damaged.", "Check `git status`, and delete that file."
        ) from None


def finish(directory: str) -> None:
    """Delete the journal."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(directory, JOURNAL))


def is_complete(scratch: TempRepo, journal: Journal) -> bool:
    """Tell whether the journal's update was carried out in full."""
    if journal.moves_head:
        return scratch.user.is_ancestor(journal.after, "HEAD") and scratch.user.commit("HEAD") != journal.head
    trees = TreeReader(scratch.git)
    return all(_holds(scratch, trees, path, trees.file_at(journal.after, path)) for path in journal.paths)


def roll_back(scratch: TempRepo, journal: Journal) -> None:
    """Restore the paths that git has written, wholly or in part. What the user has changed since is left alone."""
    trees, git = TreeReader(scratch.git), scratch.user
    before, after = journal.before, journal.after
    committed = set(trees.changes(journal.head, git.commit("HEAD")))
    missing, untouched = [], committed | skipped_paths(git)
    for path in (path for path in journal.paths if path not in untouched):
        old, new = trees.file_at(before, path), trees.file_at(after, path)
        if any(node and node.mode == GITLINK for node in (old, new)) or _holds(scratch, trees, path, old):
            continue
        if _is_file(git, path):
            if not any(node and _holds(scratch, trees, path, node, or_a_start=True) for node in (new, old)):
                continue
            os.unlink(full := os.path.join(git.directory, path))
            with contextlib.suppress(OSError):
                os.removedirs(os.path.dirname(full))
        missing += [path] if old else []
    if missing:
        git.run("checkout-index", "-z", "--stdin", stdin=b"".join(os.fsencode(path) + b"\0" for path in missing))
    if journal.moves_head:
        _unstage(scratch, trees, journal, committed)
    finish(scratch.git.directory)


def _unstage(scratch: TempRepo, trees: TreeReader, journal: Journal, committed: Collection[str]) -> None:
    """Reset the index entries that the update has staged. git writes the index before it moves HEAD."""
    differing = replace(scratch.user, env={**scratch.user.env, "GIT_INDEX_FILE": scratch.user_index}).run(
        "diff-index", "--cached", "--name-only", "-z", journal.after
    )
    staged = set(journal.paths).difference(differing.split("\0"), committed)
    if entries := {path: trees.file_at(journal.before, path) for path in sorted(staged)}:
        scratch.checkout.run("update-index", "-z", "--replace", "--index-info", stdin=index_info(entries))


def _lstat(git: Git, path: str) -> os.stat_result | None:
    """Return the lstat of a path in the checkout, or None if it is missing or a parent directory is a symlink."""
    if any(os.path.islink(os.path.join(git.directory, folder)) for folder in folders_of(path)):
        return None
    try:
        return os.lstat(os.path.join(git.directory, path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_file(git: Git, path: str) -> bool:
    status = _lstat(git, path)
    return status is not None and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode))


def _holds(scratch: TempRepo, trees: TreeReader, path: str, node: Entry | None, *, or_a_start: bool = False) -> bool:
    """Tell whether the checkout has `node` at `path`, or, with `or_a_start`, the first blocks of it."""
    git = scratch.user
    if not node or node.mode == GITLINK or not _is_file(git, path):
        return (not node or node.mode == GITLINK) and not _is_file(git, path)
    if os.path.islink(full := os.path.join(git.directory, path)) or node.is_link:
        return os.path.islink(full) and node.is_link and os.readlink(full) == os.fsdecode(trees.content(node))
    if not or_a_start and bool(os.lstat(full).st_mode & stat.S_IXUSR) != (node.mode == EXECUTABLE):
        return False
    with open(full, "rb") as file:
        found = file.read()

    def matches(content: bytes) -> bool:
        return found == content or (or_a_start and len(found) % _BLOCK == 0 and content.startswith(found))

    if matches(trees.content(node)):
        return True
    converted = git.attempt("cat-file", "--filters", f"--path={path}", node.oid)
    return converted.returncode == 0 and matches(converted.stdout)
