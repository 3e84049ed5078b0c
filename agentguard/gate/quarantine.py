"""A task's quarantine: the packs that it has exported, with the indexes and path lists that workers have made of them.

Only the daemon writes there, and it only stores and links these files. It runs no git on them.
"""

import contextlib
import hashlib
import mmap
import os
import tempfile
from collections.abc import Collection
from typing import IO

from agentguard.gate import worker_messages as messages
from agentguard.gate.worker_client import Worker
from agentguard.git.mirror import link_or_copy

MAX_EXPORT_BYTES = 2 * 1024**3
MAX_INDEX_BYTES = 128 * 1024**2
MAX_LIST_BYTES = 256 * 1024**2

_CHECKSUM_BYTES = 20


class Quarantine:
    """A directory of unparsed packs, laid out as a bare repository's objects are."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.packs = os.path.join(directory, "objects/pack")
        self._lists = os.path.join(directory, "lists")

    def receive(self, worker: Worker, pack: str, tip: str) -> None:
        """Have the worker check a pack, and keep it. Raise AgentGuardError unless it is valid and leads to `tip`."""
        os.makedirs(self.packs, exist_ok=True)
        with worker.input_file() as (name, path), tempfile.NamedTemporaryFile(dir=self.directory) as index:
            link_or_copy(pack, path)
            worker.call(messages.IndexPack(name, tip=tip), None, out=index, most=MAX_INDEX_BYTES)
            if size := os.path.getsize(pack):
                with open(pack, "rb") as file:
                    checksum = os.pread(file.fileno(), _CHECKSUM_BYTES, max(size - _CHECKSUM_BYTES, 0)).hex()
                # The index last, since git finds a pack by that. Each replaces what a crash may have left.
                for source, suffix in ((pack, "pack"), (index.name, "idx")):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(stored := os.path.join(self.packs, f"pack-{checksum}.{suffix}"))
                    link_or_copy(source, stored)

    def new_list(self) -> IO[bytes]:
        """Open a temporary file for a path list that a worker may send."""
        os.makedirs(self.directory, exist_ok=True)
        return tempfile.NamedTemporaryFile(dir=self.directory)

    def keep_list(self, kind: str, file: IO[bytes]) -> str | None:
        """Keep a file from `new_list`, unless it is empty. Return its name: `kind` and its hash."""
        if not file.tell():
            return None
        with open(file.name, "rb") as written:
            name = f"{kind}-{hashlib.file_digest(written, 'sha256').hexdigest()}"
        os.makedirs(self._lists, exist_ok=True)
        link_or_copy(file.name, os.path.join(self._lists, name))
        return name

    def drop_lists(self, kind: str, kept: Collection[str | None]) -> None:
        for name in os.listdir(self._lists) if os.path.isdir(self._lists) else ():
            if name.startswith(kind) and name not in kept:
                os.unlink(os.path.join(self._lists, name))

    def mentions(self, oid: str) -> bool:
        """Tell whether an object's id is in a pack's index, or names a loose object, without parsing either."""
        for name in os.listdir(self.packs) if os.path.isdir(self.packs) else ():
            if name.endswith(".idx") and os.path.getsize(path := os.path.join(self.packs, name)):
                with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as index:
                    if index.find(bytes.fromhex(oid)) >= 0:
                        return True
        return os.path.exists(os.path.join(self.directory, "objects", oid[:2], oid[2:]))
