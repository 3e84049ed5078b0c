"""Sends a VM or a container the host files that its spec mounts and its image lacks. It asks only for changes.

The daemon offers a list, and the guest can only choose from that list.
"""

import asyncio
import itertools
import stat
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec

from agentguard.protocol import frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.sandbox.transport import host_end, walk
from agentguard.util import timeouts

STEP_SECONDS = timeouts.scaled(300)
_OFFERED_AT_ONCE = 2000
_READ_AT_ONCE = 1024 * 1024


class FilesWanted(host_end.Message, tag="wanted"):
    """The indexes of the offered files whose content the guest needs."""

    items: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=_OFFERED_AT_ONCE)]


async def send(supervisor: Channel, sources: Mapping[str, str], *, only_these: bool) -> int:
    """Sync `sources`, which maps each copy's name to its host path, and return the number of bytes sent.

    With `only_these`, the guest deletes all its other copies.
    """
    items = (item for name, source in sources.items() for item in walk.walk(source, name))
    sent = 0
    while offered := await asyncio.to_thread(lambda: list(itertools.islice(items, _OFFERED_AT_ONCE))):
        supervisor.send_message({"op": "offer", "items": [item[:-1] for item in offered]})
        async with asyncio.timeout(STEP_SECONDS):
            wanted = (await host_end.expect(supervisor, FilesWanted)).items
        if wanted != sorted(set(wanted)) or any(n >= len(offered) or not stat.S_ISREG(offered[n].mode) for n in wanted):
            raise ChannelClosedError("the guest asked for what it was not offered")
        batches = _batches([offered[number] for number in wanted])
        while pieces := await asyncio.to_thread(_next, batches):
            for piece in pieces:
                supervisor.send(frames.PACK, piece)
                sent += len(piece)
            async with asyncio.timeout(STEP_SECONDS):
                await supervisor.drain()
    supervisor.send_message({"op": "sweep", "within": None if only_these else list(sources)})
    async with asyncio.timeout(STEP_SECONDS):
        await host_end.expect(supervisor, host_end.SupervisorDone)
    return sent


def _batches(items: list[walk.Item]) -> Iterator[list[bytes]]:
    """Yield the files' content in batches of pieces. An empty piece ends each file."""
    batch, size = [], 0
    for item in items:
        for piece in itertools.chain(walk.content(item), [b""]):
            batch.append(piece)
            if (size := size + len(piece)) >= _READ_AT_ONCE:
                yield batch
                batch, size = [], 0
    yield batch


def _next(batches: Iterator[list[bytes]]) -> list[bytes]:
    return next(batches, [])
