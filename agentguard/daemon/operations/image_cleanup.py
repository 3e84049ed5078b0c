"""Deletes the stored images and layers that neither a name nor a task leads to."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Collection, Iterator

from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.sandbox.images.store import ImageStore


@contextlib.contextmanager
def _locked(store: ImageStore, operation: int) -> Iterator[None]:
    for folder in (store.directory, store.blobs, store.staging):
        os.makedirs(folder, 0o700, exist_ok=True)
    fd = os.open(store.directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, operation)
        yield
    finally:
        os.close(fd)


@contextlib.contextmanager
def workspace(manager: TaskManager) -> Iterator[str]:
    """Give a pull or a build a directory for its drafts. Meanwhile nothing is deleted from the store."""
    store = ImageStore(manager.data_dir)
    with _locked(store, fcntl.LOCK_SH):  # never waits: `sweep` does not let go of the event loop
        folder = tempfile.mkdtemp(dir=store.staging)
        try:
            yield folder
        finally:
            manager.trash.put(folder)


def users(manager: TaskManager) -> dict[str, list[str]]:
    """Return the names of the tasks that have each image, by its digest."""
    found: dict[str, list[str]] = {}
    for task in manager.tasks():
        if task.image_digest:
            found.setdefault(task.image_digest, []).append(task.name)
    return found


def _unused(manager: TaskManager, store: ImageStore, removed_tasks: Collection[str] = ()) -> list[str]:
    used = {digest for digest, names in users(manager).items() if set(names).difference(removed_tasks)}
    return sorted(set(store.digests()) - used - {one.digest for one in store.names()})


def collect(manager: TaskManager, removed_tasks: Collection[str], *, dry_run: bool) -> list[dict[str, object]]:
    """Do the part of `gc` that is about images, and list those that go."""
    store = ImageStore(manager.data_dir)
    with contextlib.suppress(AgentGuardError):  # a later release's names may lead to any of them
        images = list(filter(None, map(store.get, _unused(manager, store, removed_tasks))))
        gone = [one.digest for one in images] if dry_run else sweep(manager, loose_blobs=True)
        return [{"name": one.name, "digest": one.digest, "bytes": one.size} for one in images if one.digest in gone]
    return []


def sweep(manager: TaskManager, *, loose_blobs: bool = False) -> list[str]:
    """Delete the unused images with their blobs, unless a pull or a build is under way. Return their digests.

    With `loose_blobs`, also delete the blobs of pulls that did not finish, which a later one would go on from.
    """
    store = ImageStore(manager.data_dir)
    if not os.path.isdir(store.directory):
        return []
    with contextlib.suppress(BlockingIOError, AgentGuardError), _locked(store, fcntl.LOCK_EX | fcntl.LOCK_NB):
        gone = _unused(manager, store)
        images = {digest: image for digest in store.digests() if (image := store.get(digest))}
        blobs = {os.path.join(store.blobs, name) for name in os.listdir(store.blobs) if loose_blobs}
        blobs |= {store.blob(blob) for digest in gone if digest in images for blob in images[digest].blobs}
        blobs -= {store.blob(blob) for digest in images.keys() - set(gone) for blob in images[digest].blobs}
        for path in (*map(store.folder, gone), *blobs, store.staging):
            manager.trash.put(path)
        return gone
    return []
