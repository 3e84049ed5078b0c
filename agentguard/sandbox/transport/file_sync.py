"""Sends a VM or a container the host files that its spec mounts and its image lacks. It asks only for changes.

The daemon offers a list, and the guest can only choose from that list.
"""

import asyncio
import contextlib
import itertools
import os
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
_WORTH_A_LINK = 1024 * 1024


class FilesWanted(host_end.Message, tag="wanted"):
    """The indexes of the offered files whose content the guest needs."""

    items: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=_OFFERED_AT_ONCE)]


async def send(supervisor: Channel, sources: Mapping[str, str], *, only_these: bool) -> int:
    """Sync `sources`, which maps each copy's name to its host path, and return the number of bytes sent.

    With `only_these`, the guest deletes all its other copies.
    """
    items = (item for name, source in sources.items() for item in walk.walk(source, name))
    sent, first_names = 0, dict[tuple[int, int], str]()
    while offered := await asyncio.to_thread(lambda: list(itertools.islice(items, _OFFERED_AT_ONCE))):
        links = await asyncio.to_thread(_hard_links, offered, first_names)
        supervisor.send_message({"op": "offer", "items": [item[:-1] for item in offered], "links": links})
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


def _hard_links(items: list[walk.Item], first_names: dict[tuple[int, int], str]) -> dict[str, str]:
    """Map each further name of a large file to its first, so that the content is sent once."""
    links = {}
    for item in (item for item in items if item.size >= _WORTH_A_LINK):
        with contextlib.suppress(OSError):
            status = os.lstat(item.source)
            if (first := first_names.setdefault((status.st_dev, status.st_ino), item.name)) != item.name:
                links[item.name] = first
    return links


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
