"""The daemon's side of the loader: it sends the copies, and has the links and mount points in volumes made."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping

from agentguard.errors import AgentGuardError
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.container.handle import AttachedContainer
from agentguard.sandbox.container.layout import Layout
from agentguard.sandbox.spec import Mount, MountKind
from agentguard.sandbox.transport import file_sync, host_end


def host_paths(layout: Layout) -> dict[str, str]:
    """Return the host's files and directories that are copied, by each copy's name."""
    return {name: entry.source for name, entry in layout.copies.items() if entry.kind == MountKind.RO_BIND}


@contextlib.contextmanager
def _staged(layout: Layout, storage: str) -> Iterator[dict[str, str]]:
    """Yield a host path for each copy. The generated files, links and mount points exist meanwhile."""
    with tempfile.TemporaryDirectory(dir=storage) as folder:
        sources = {}
        for number, (name, entry) in enumerate(layout.copies.items()):
            sources[name] = path = entry.source if entry.kind == MountKind.RO_BIND else f"{folder}/{number}"
            if entry.kind == MountKind.FILE:
                with open(path, "wb") as file:
                    file.write(os.fsencode(entry.source))
                os.chmod(path, 0o755 if entry.source.startswith("#!") else 0o644)
            elif entry.kind == MountKind.SYMLINK:
                os.symlink(entry.source, path)
            elif entry.kind != MountKind.RO_BIND:
                os.mkdir(path)
        yield sources


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (ChannelClosedError, TimeoutError) as error:
        raise AgentGuardError(
            f"the engine's volumes did not take the task's files: {str(error) or 'the container does not answer'}.",
            "See that the engine's disk has room for the history and all that is shown or carried.",
        ) from None


async def load(loader: AttachedContainer, layout: Layout, storage: str, *, only_these: bool) -> int:
    """Make the volumes ready for a task's container, and return the number of bytes sent."""
    supervisor = loader.relay.supervisor
    with _explained(), _staged(layout, storage) as sources:
        sent = await file_sync.send(supervisor, sources, only_these=only_these)
        places = [
            (volume, path, entry.source if entry.kind == MountKind.SYMLINK else None, _is_directory(entry))
            for volume, path, entry in layout.in_volumes
        ]
        supervisor.send_message({"op": "place", "places": places})
        async with asyncio.timeout(file_sync.STEP_SECONDS):
            await host_end.expect(supervisor, host_end.SupervisorDone)
    return sent


def _is_directory(entry: Mount) -> bool:
    return entry.kind != MountKind.RO_BIND or os.path.isdir(entry.source)


async def update(loader: AttachedContainer, sources: Mapping[str, str]) -> None:
    """Bring some copies up to date."""
    with _explained():
        await file_sync.send(loader.relay.supervisor, sources, only_these=False)
