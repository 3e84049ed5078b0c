"""The bare repository with what has passed a task's gate. The host's git reads this one, and never the quarantine."""

import os
import tempfile
from collections.abc import Iterable

from agentguard.gate import worker_messages as messages
from agentguard.gate.worker_client import Worker
from agentguard.git import packs
from agentguard.git.command import Git, lines, make_bare
from agentguard.git.mirror import history_refs
from agentguard.git.repository import read_optional


class VettedStore:
    """A bare repository that only the daemon writes. Its alternate is the task's history."""

    def __init__(self, user: Git, directory: str, history: str) -> None:
        self.directory = directory
        self.history = history
        alternates = os.path.relpath(os.path.join(history, "objects"), os.path.join(directory, "objects"))
        shallow = read_optional(os.path.join(history, "shallow"))
        make_bare(directory, {"objects/info/alternates": alternates + "\n", "shallow": shallow})
        self.git = packs.limited(user.own(directory))

    def fetch(self, worker: Worker, wants: Iterable[str], haves: Iterable[str | None]) -> None:
        """Copy what `wants` reach from the worker. The history's refs and `haves` must be here already."""
        fetch(worker, self.git, wants, [*filter(None, haves), *history_refs(self.history).values()])

    def fetch_missing(self, worker: Worker, earlier: Iterable[str | None], haves: Iterable[str | None]) -> None:
        """Fetch the results of earlier checks that are not here: releases up to 0.2 kept them in the quarantine."""
        wanted = set(filter(None, earlier))
        if wanted and (missing := wanted - self.git.types(wanted).keys()):
            self.fetch(worker, missing, haves)


def fetch(worker: Worker, git: Git, wants: Iterable[str], haves: Iterable[str]) -> None:
    """Copy objects from the worker into one of the daemon's repositories. git checks them, and computes their ids."""
    with tempfile.TemporaryFile(dir=git.directory) as pack:
        worker.call(messages.PackObjects(list(wants), list(dict.fromkeys(haves))), None, out=pack)
        if pack.tell():
            packs.index(packs.limited(git), "--stdin", pack=pack)


def send(worker: Worker, git: Git, tips: Iterable[str | None], known: Iterable[str | None]) -> None:
    """Give the worker what `tips` reach in one of the daemon's repositories, beyond the `known` commits that it has."""
    revisions = lines([*filter(None, tips), *(f"^{oid}" for oid in git.types(filter(None, known)))])
    worker.add_shallow(git.directory)
    with worker.input_file() as (name, path):
        with open(path, "wb") as pack:
            options = ("--revs", "--stdout", "--quiet", "--non-empty", "--missing=allow-any")
            git.run("pack-objects", *options, stdin=revisions, stdout=pack)
        with open(os.devnull, "wb") as index:
            worker.call(messages.IndexPack(name, strict=False), None, out=index)
