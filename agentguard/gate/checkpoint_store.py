"""Stores a task's checkpoints on disk: an index, and one pack each, which needs only the task's history.

No sandbox can read them. All calls block.
"""

import datetime
import json
import os
import shutil
from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from agentguard.errors import AgentGuardError, NewerFormatError
from agentguard.gate import worker_messages as messages
from agentguard.gate.quarantine import Quarantine
from agentguard.gate.worker_client import Worker
from agentguard.git.mirror import link_or_copy
from agentguard.protocol.frames import DAMAGED, EMPTY_TREE
from agentguard.util import atomic

FORMAT = 1

Cause = Literal["start", "auto", "asked", "rewind"]


class Checkpoint(msgspec.Struct, kw_only=True):
    """One saved state of a task's worktree."""

    number: int
    time: datetime.datetime
    cause: Cause
    label: str = ""
    tip: str | None  # the task's last commit, or one on top of it with what was uncommitted
    head: str | None  # the task's last commit
    subject: str = ""  # of that commit, if it is newer than the parent's
    parent: int = 0  # the checkpoint that the work went on from, and that the counts are against
    files_changed: int = 0
    insertions: int = 0
    deletions: int = 0
    held: dict[str, str] = {}  # what the gate would hold, and why
    left: list[str] = []  # work that it could not save
    unfinished: str | None = None  # the git operation that it was taken in the middle of
    kept: bool = False  # never evicted for an automatic one
    bytes: int = 0
    pack: str = ""


class CheckpointIndex(msgspec.Struct):
    """The contents of `index.json`: a task's checkpoints, and which of them is current."""

    version: int = FORMAT
    checkpoints: list[Checkpoint] = []
    last: int = 0  # no number is used twice
    current: int = 0  # the one that the worktree was last known to be at
    undo: int | None = None  # the one from before the last rewind
    problem: str = ""  # why the last automatic one was not taken


def choose_evictions(
    old: Sequence[Checkpoint], new: Checkpoint, keep: int, disk: int, spared: Collection[int]
) -> set[int]:
    """Choose the checkpoints to evict so that `new` fits within `keep` checkpoints and `disk` bytes.

    Return their numbers, which exclude `spared`. Raise AgentGuardError if it cannot fit.
    """
    rest = list(old)

    def crowding(index: int) -> tuple[bool, bool, float]:
        """Rank a checkpoint for eviction, lowest first, by the time gap that it would leave relative to its age."""
        one, after = rest[index], [*rest, new][index + 1]
        gap = (after.time - rest[max(index - 1, 0)].time).total_seconds() * (1 if index else 4)
        return one.kept, one.number == new.parent, gap / max((new.time - one.time).total_seconds(), 1)

    while len(rest) >= keep or sum(one.bytes for one in (*rest, new)) > disk:
        may_go = (i for i, one in enumerate(rest) if one.number not in spared and (new.kept or not one.kept))
        if (index := min(may_go, key=crowding, default=None)) is None:
            raise AgentGuardError(
                f"there is no room for its {new.bytes / 1024**2:.1f}M within checkpoints.disk.",
                "Have git ignore large files, or raise that for later tasks.",
            )
        del rest[index]
    return {one.number for one in old} - {one.number for one in rest}


class CheckpointStore:
    """The directory that holds one task's checkpoints."""

    def __init__(self, directory: str, base: str | None, began: datetime.datetime) -> None:
        self.directory = directory
        self.start = Checkpoint(number=0, time=began, cause="start", tip=base, head=base, kept=True)
        self._path = os.path.join(directory, "index.json")
        self._packs = os.path.join(directory, "objects/pack")
        self.index = self._read()

    def _read(self) -> CheckpointIndex:
        try:
            with open(self._path, "rb") as file:
                fields = json.load(file)
            if (version := fields["version"]) > FORMAT:
                raise NewerFormatError(self._path, version, FORMAT)
            return msgspec.convert(fields, CheckpointIndex)
        except FileNotFoundError:
            return CheckpointIndex()
        except (ValueError, KeyError, TypeError):
            raise AgentGuardError(f"{self._path} is damaged.", f"To begin again, move {self.directory} away.") from None

    def save(self) -> None:
        os.makedirs(self.directory, exist_ok=True)
        # The standard library's JSON, since a path need not be UTF-8.
        atomic.replace(self._path, json.dumps(msgspec.to_builtins(self.index)).encode())

    @property
    def all(self) -> list[Checkpoint]:
        return [self.start, *self.index.checkpoints]

    def find(self, number: int) -> Checkpoint | None:
        return next((one for one in self.all if one.number == number), None)

    @property
    def current(self) -> Checkpoint:
        return self.find(self.index.current) or self.start

    def _large_files(self, number: int) -> str:
        return os.path.join(self.directory, "large-files", str(number))

    def keep(self, checkpoint: Checkpoint, most: int) -> None:
        """Protect a checkpoint from eviction by automatic ones. The oldest lose that beyond half of `most`."""
        checkpoint.kept = True
        for one in [one for one in self.index.checkpoints if one.kept and one is not checkpoint][: 1 - most // 2]:
            one.kept = False

    def add(
        self,
        new: Checkpoint,
        checked: Quarantine,
        worker: Worker,
        keep: int,
        disk: int,
        spared: Collection[int],
    ) -> None:
        """Add a checkpoint and make it current, evicting others to fit.

        `checked` holds only its pack, and its large files in `lfs`. `worker` has been given that pack.
        """
        index, packs = self.index, checked.packs
        os.makedirs(packs, exist_ok=True)
        large = os.path.join(checked.directory, "lfs")
        files = [entry for folder in (packs, large) if os.path.isdir(folder) for entry in os.scandir(folder)]
        new.bytes = sum(entry.stat().st_size for entry in files)
        os.makedirs(self._packs, exist_ok=True)
        worker.show(self.directory)
        for name in sorted(os.listdir(packs), reverse=True):  # the index last, since git finds a pack by that
            new.pack = name.partition(".")[0]
            link_or_copy(os.path.join(packs, name), os.path.join(self._packs, name))
        try:
            parent = self.current
            new.parent = parent.number
            self._count(new, worker)
            if parent.number and _is_a_loss(worker, parent, new):
                self.keep(parent, keep)
            going = choose_evictions(index.checkpoints, new, keep, disk, spared)
            index.last = index.current = new.number = index.last + 1
            if os.path.isdir(large):
                shutil.copytree(large, self._large_files(new.number), copy_function=link_or_copy, dirs_exist_ok=True)
            parents = {one.number: one.parent for one in index.checkpoints}
            index.checkpoints = [*(one for one in index.checkpoints if one.number not in going), new]
            for orphan in (one for one in index.checkpoints if one.parent in going):
                while orphan.parent in going:
                    orphan.parent = parents[orphan.parent]
                self._count(orphan, worker)
            if new.kept:
                self.keep(new, keep)
            index.problem = ""
            self.save()
        finally:
            self._sweep(self._read())

    def _count(self, one: Checkpoint, worker: Worker) -> None:
        """Fill in a checkpoint's diffstat against its parent, and its commit's subject."""
        parent = self.find(one.parent) or self.start
        one.files_changed, one.insertions, one.deletions = worker.call(
            messages.Describe(tree(parent), tree(one)), messages.DiffStat
        )
        if one.head and one.head not in (parent.head, self.start.head):
            one.subject = worker.call(messages.Summarize(one.head), messages.CommitSummary).subject

    def _sweep(self, saved: CheckpointIndex) -> None:
        """Delete the packs and large files that `saved` does not list, including those a killed daemon has left."""
        used = {one.pack for one in saved.checkpoints}
        for name in os.listdir(self._packs):
            if name.partition(".")[0] not in used:
                os.unlink(os.path.join(self._packs, name))
        if os.path.isdir(folder := os.path.join(self.directory, "large-files")):
            for name in set(os.listdir(folder)) - {str(one.number) for one in saved.checkpoints}:
                shutil.rmtree(os.path.join(folder, name))

    def copy_for_guest(self, checkpoint: Checkpoint, folder: str) -> None:
        """Put a checkpoint's pack and large files into `folder`, from which the guest restores it."""
        os.makedirs(folder)
        if checkpoint.pack:
            link_or_copy(os.path.join(self._packs, f"{checkpoint.pack}.pack"), os.path.join(folder, "pack"))
        if os.path.isdir(large := self._large_files(checkpoint.number)):
            shutil.copytree(large, os.path.join(folder, "large-files"), copy_function=link_or_copy)


def tree(checkpoint: Checkpoint) -> str:
    """Return a tree-ish for a checkpoint's files."""
    return checkpoint.tip or EMPTY_TREE


def _is_a_loss(worker: Worker, before: Checkpoint, after: Checkpoint) -> bool:
    """Tell whether the git directory, or most of the files, were lost between two checkpoints."""
    if DAMAGED in set(after.left) - set(before.left):
        return True
    if not after.deletions:
        return False
    had, has = (worker.call(messages.CountFiles(tree(one)), messages.Count) for one in (before, after))
    return bool(has * 2 < had)
