"""Flow control on the streams of `agentguard exec`."""

import asyncio
import socket

import pytest

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames, mux
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner.exec_streams import MAX_BACKLOG, MAX_EXEC_STREAMS, ExecStreams


def from_guest(kind, number, data):
    return bytes([kind]) + mux.NUMBER.pack(number) + data


def with_a_guest_that_reads_nothing(test):
    async def run():
        ours, theirs = socket.socketpair()
        with theirs:
            guest = await Channel.open(ours.detach(), limit=1 << 20)
            await test(ExecStreams(guest), guest)
            guest.abort()

    asyncio.run(run())


def test_a_guest_may_send_no_more_than_its_credit_and_no_oversized_frame():
    async def test(streams, guest):
        polite, _, oversized = [await streams.open() for _ in range(3)]
        piece = frames.frame(frames.STDOUT, bytes(frames.CHUNK // 2))
        for _ in range(100):
            streams.feed(from_guest(mux.DATA, 1, piece))
            streams.feed(from_guest(mux.DATA, 999, piece))
            assert await polite.receive() == (frames.STDOUT, bytes(frames.CHUNK // 2))
        with pytest.raises(ChannelClosedError, match="not asked for"):
            for _ in range(100):
                streams.feed(from_guest(mux.DATA, 2, piece))
        streams.feed(from_guest(mux.DATA, 3, frames.HEADER.pack(frames.STDOUT, 1 << 20)))
        with pytest.raises(ChannelClosedError, match="over the limit"):
            await oversized.receive()
        with pytest.raises(ChannelClosedError, match="no stream"):
            streams.feed(b"\0")
        with pytest.raises(AgentGuardError, match=f"{MAX_EXEC_STREAMS} callers"):
            for _ in range(MAX_EXEC_STREAMS):
                await streams.open()

    with_a_guest_that_reads_nothing(test)


def test_a_stream_whose_guest_takes_no_input_is_closed():
    async def test(streams, guest):
        stream = await streams.open()
        count = next(n for n in range(100) if stream.send(frames.STDIN, bytes(1 << 20)) or stream.closed)
        assert MAX_BACKLOG >> 20 <= count < 50

    with_a_guest_that_reads_nothing(test)
