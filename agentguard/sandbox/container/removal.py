"""Removes containers, volumes and images from engines. All are found by their labels."""

import contextlib
from collections.abc import Collection

from agentguard.sandbox.container import engine_images
from agentguard.sandbox.container.arguments import OWNER_LABEL, STORAGE_LABEL
from agentguard.sandbox.container.engine import Engine, EngineError
from agentguard.sandbox.container.records import ContainerRecords, StorageRecord


async def volumes(engine: Engine, label: str) -> list[str]:
    words = "volume", "ls", "--quiet", f"--filter=label={label}"
    return (await engine.client.run(*words, purpose="list volumes")).split()


async def _containers(engine: Engine, label: str) -> list[str]:
    words = "ps", "--all", "--format={{.Names}}", f"--filter=label={label}"
    return (await engine.client.run(*words, purpose="list containers")).split()


async def remove_containers(record: StorageRecord) -> None:
    """Remove each container that has this storage, so that no process of an earlier run is left in it."""
    engine, label = record.engine, f"{STORAGE_LABEL}={record.id}"
    if names := await _containers(engine, label):
        try:
            await engine.client.run("rm", "--force", *names, purpose="remove a container")
        except EngineError:
            if await _containers(engine, label):  # else they have removed themselves meanwhile
                raise


async def remove_storage(record: StorageRecord) -> None:
    await remove_containers(record)
    await _remove_volumes(record.engine, await volumes(record.engine, f"{STORAGE_LABEL}={record.id}"))


async def _remove_volumes(engine: Engine, names: list[str]) -> None:
    if names:  # a large worktree takes long to delete
        await engine.client.run("volume", "rm", *names, purpose="remove volumes", timeout=10 * engine.client.timeout)


async def remove_leftovers(engine: Engine, records: ContainerRecords, digests: Collection[str]) -> None:
    """Remove what this installation has made on an engine and no task uses. The roots of `digests` stay."""
    client, label = engine.client, f"{OWNER_LABEL}={records.owner}"
    containers, found = await _containers(engine, label), await volumes(engine, label)
    images = await engine_images.listed(engine, records.owner)
    # Only now, since a start records what it is about to make.
    used = tuple(f"agentguard-{one}-" for one in records.ids_in_use())
    kept = {one.loader.image for one in records.all() if one.loader}
    kept |= {engine_images.root_name(records.owner, digest) for digest in digests}
    if names := [name for name in containers if not name.startswith(used)]:
        await client.run("rm", "--force", *names, purpose="remove containers")
    await _remove_volumes(engine, [name for name in found if not name.startswith(used)])
    for name in sorted(images - kept, reverse=True):  # a task's image before its root
        with contextlib.suppress(EngineError):  # it is in use
            await client.run("rmi", name, purpose="remove an image")
    if not (images or found or containers):
        records.forget_engine(engine)
