"""Flow control on the streams of `agentguard exec`."""

import asyncio
import socket

import pytest

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner import exec_streams
from agentguard.runner.exec_streams import MAX_EXEC_STREAMS, ExecStreams


def test_the_daemon_keeps_no_more_of_a_stream_than_it_has_made_room_for():
    class Guest:
        def send_message(self, *_):
            pass

        send = send_message

    async def main():
        exec_streams = ExecStreams()
        exec_streams.guest = Guest()
        polite, flooding, oversized = (exec_streams.open() for _ in range(3))
        piece = frames.frame(frames.STDOUT, bytes(frames.CHUNK))
        for _ in range(2 * frames.EXEC_STREAM_WINDOW // len(piece)):
            for number in (1, 2, 999):
                exec_streams.feed(frames.EXEC_STREAM_NUMBER.pack(number) + piece)
            await polite.receive()
        assert (polite.closed, flooding.closed) == (False, True)
        exec_streams.feed(
            frames.EXEC_STREAM_NUMBER.pack(3) + frames.HEADER.pack(frames.STDOUT, frames.EXEC_STREAM_WINDOW)
        )
        with pytest.raises(ChannelClosedError, match="over the limit"):
            await oversized.receive()
        with pytest.raises(ChannelClosedError):
            exec_streams.feed(b"\0")
        with pytest.raises(AgentGuardError, match=f"{MAX_EXEC_STREAMS} callers"):
            for _ in range(MAX_EXEC_STREAMS):
                exec_streams.open()

    asyncio.run(main())


def test_a_stream_whose_guest_reads_nothing_is_closed():
    async def pieces_taken():
        ours, theirs = socket.socketpair()
        with theirs:
            all_streams = exec_streams.ExecStreams()
            all_streams.guest = Channel(*await asyncio.open_unix_connection(sock=ours), limit=1 << 20)
            exec_stream = all_streams.open()
            count = next(
                (n for n in range(100) if exec_stream.send(frames.STDIN, bytes(1 << 20)) or exec_stream.closed), None
            )
            all_streams.guest.abort()
        return count

    assert exec_streams.MAX_BACKLOG >> 20 <= asyncio.run(pieces_taken()) < 50
