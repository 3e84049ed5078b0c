"""Both ends of file sync, over a pair of sockets."""

import asyncio
import os
import random
import socket

from agentguard.guest.supervisor.file_sync import FileCache
from agentguard.protocol import frames
from agentguard.protocol.channel import Channel
from agentguard.sandbox.transport import file_sync

from support.user import write

SIZE = 2 << 20


def sync(source, copies):
    """Copy a tree, and give the number of bytes that were sent."""

    def guest(link):
        cache = FileCache(str(copies))
        while (request := link.receive_message())["op"] == "offer":
            cache.offer(link, request)
        cache.sweep(link, request)

    async def both():
        ours, theirs = socket.socketpair()
        with theirs:
            channel = await Channel.open(ours.detach(), limit=SIZE)
            sending = file_sync.send(channel, {"tree": str(source)}, only_these=True)
            sent, _ = await asyncio.gather(sending, asyncio.to_thread(guest, frames.BlockingChannel(theirs.fileno())))
            channel.close()
            return sent

    return asyncio.run(both())


def test_a_large_file_with_two_names_is_sent_once_and_each_name_follows_its_own_changes(tmp_path):
    old, new, other = (random.Random(seed).randbytes(SIZE + seed) for seed in range(3))
    source, copies = tmp_path / "source", tmp_path / "copies"
    os.link(first := write(source / "a", old), second := source / "b")

    def copied():
        return [(copies / "tree" / name).read_bytes() for name in "ab"]

    assert (sync(source, copies), copied() == [old, old]) == (len(old), True)
    assert sync(source, copies) == 0
    first.write_bytes(new)
    assert (sync(source, copies), copied() == [new, new]) == (len(new), True)
    second.unlink()
    second.write_bytes(other)
    assert (sync(source, copies), copied() == [new, other]) == (len(other), True)
