"""The host's end of the transport to gVisor or a microVM. The test plays a guest that breaks the protocol."""

import asyncio
import contextlib
import json
import os
import random
import socket

import pytest

from agentguard.protocol import frames, mux
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.loopback import ready
from agentguard.sandbox.transport import file_sync, host_end

from support.user import write


def numbered(kind, stream, data=b""):
    return frames.frame(kind, mux.NUMBER.pack(stream) + data)


def accepted(listener=4, stream=3, address="127.0.0.1", **more):
    return frames.message({"event": "accepted", "listener": listener, "stream": stream, "address": address, **more})


class Guest:
    async def start(self):
        ours, theirs = socket.socketpair()
        self.reader, self.writer = await asyncio.open_unix_connection(sock=ours)
        self.host = host_end.HostEnd(os.dup(theirs.fileno()), theirs.detach())
        self.writer.write(frames.message({"event": "hello"}))
        await self.host.greet()
        self.listener, _ = await asyncio.gather(self.host.listen("127.0.0.1", 80), self.agree())
        return self

    async def frame(self):
        kind, length = frames.HEADER.unpack(await self.reader.readexactly(frames.HEADER.size))
        return kind, await self.reader.readexactly(length)

    async def agree(self, code=0):
        number = json.loads((await self.frame())[1])["number"]
        self.writer.write(frames.message({"event": "answer", "number": number, "errno": code}))

    async def connect(self, stream=3):
        self.writer.write(accepted(stream=stream))
        await ready(self.listener)
        return self.listener.accept()[0]

    async def is_heard(self):
        """Whether the transport still works, after all that was sent so far."""
        self.writer.write(numbered(mux.DATA, mux.GUEST_STREAM, frames.message({})))
        with contextlib.suppress(ChannelClosedError):
            return await self.host.channel.receive_message() == {}
        return False


def play(scene):
    async def run():
        guest = await Guest().start()
        with contextlib.closing(guest.host), contextlib.closing(guest.listener), contextlib.closing(guest.writer):
            return await asyncio.wait_for(scene(guest), 120)

    before = set(os.listdir("/proc/self/fd"))
    result = asyncio.run(run())
    assert set(os.listdir("/proc/self/fd")) <= before
    return result


def test_a_connection_carries_both_ways_and_ends_one_way_at_a_time():
    async def scene(guest):
        with await guest.connect() as connection:
            assert connection.getsockname() == ("127.0.0.1", 80)
            guest.writer.write(numbered(mux.DATA, 3, b"question") + numbered(mux.END, 3))
            receive = asyncio.get_running_loop().sock_recv
            assert [await receive(connection, 100), await receive(connection, 100)] == [b"question", b""]
            connection.send(b"answer")
        assert [await guest.frame(), await guest.frame()] == [(mux.DATA, b"\0\0\0\3answer"), (mux.END, b"\0\0\0\3")]
        assert await guest.is_heard()

    play(scene)


FAULTS = {
    "a frame over the limit": frames.HEADER.pack(mux.DATA, 2**32 - 1),
    "an unknown kind": frames.frame(99, b""),
    "no stream": frames.frame(mux.DATA, b"x"),
    "no JSON": frames.frame(frames.MESSAGE, b"{"),
    "deep JSON": frames.frame(frames.MESSAGE, b"[" * 60_000),
    "half a character": frames.frame(frames.MESSAGE, b'{"event": "\\ud800"}'),
    "a request of its own": frames.message({"op": "listen", "number": 1, "address": "0.0.0.0", "port": 22}),
    "a port of its choice": accepted(port=22),
    "an unknown listener": accepted(listener=6),
    "another address": accepted(address="127.0.0.2"),
    "no address": accepted(address="example.test"),
    "a stream of the daemon's": accepted(stream=8),
    "the guest's channel": accepted(stream=1),
    "a stream that is open": accepted() + accepted(),
    "more than the window": accepted() + numbered(mux.DATA, 3, bytes(frames.CHUNK)) * 64,
    "data after the end": accepted() + numbered(mux.END, 3) + numbered(mux.DATA, 3, b"x"),
    "credit for nothing": numbered(mux.CREDIT, mux.GUEST_STREAM, mux.NUMBER.pack(1)),
    "a datagram unasked": frames.frame(mux.DATAGRAM, bytes(20)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_transport(fault):
    async def scene(guest):
        assert await guest.is_heard()
        guest.writer.write(FAULTS[fault])
        assert not await guest.is_heard()
        with pytest.raises(OSError, match="down"):
            await guest.host.connect(3000)

    play(scene)


def test_a_connection_that_nobody_reads_holds_up_no_other():
    async def scene(guest):
        guest.writer.write(accepted() + numbered(mux.DATA, 3, bytes(frames.CHUNK)) * (mux.WINDOW // frames.CHUNK))
        assert await guest.is_heard()

    play(scene)


def test_no_more_than_a_window_is_sent_until_there_is_credit():
    async def scene(guest):
        with await guest.connect() as connection:
            sending = asyncio.create_task(asyncio.get_running_loop().sock_sendall(connection, bytes(8 * mux.WINDOW)))
            for _ in range(2):
                got = 0
                while got < mux.WINDOW:
                    got += len((await guest.frame())[1]) - mux.NUMBER.size
                assert await guest.is_heard()
                guest.host.supervisor.send_message({})
                assert (got, await guest.frame()) == (mux.WINDOW, (mux.DATA, b"\0\0\0\2" + frames.message({})))
                guest.writer.write(numbered(mux.CREDIT, 3, mux.NUMBER.pack(got)))
            sending.cancel()
            await asyncio.wait([sending])

    play(scene)


def test_connections_past_the_bound_are_refused(monkeypatch):
    monkeypatch.setattr(mux, "MAX_STREAMS", 10)

    async def scene(guest):
        guest.writer.write(b"".join(accepted(stream=3 + 2 * number) for number in range(9)))
        assert await guest.frame() == (mux.CLOSE, mux.NUMBER.pack(19))
        assert len(guest.listener.waiting) == 8

    play(scene)


def test_a_guest_that_asks_and_never_listens_is_cut_off(monkeypatch):
    monkeypatch.setattr(mux, "MAX_STREAMS", 2)
    monkeypatch.setattr(mux, "_DEAF_BYTES", 10_000)

    async def scene(guest):
        guest.writer.transport.pause_reading()
        guest.writer.write(accepted() * 5000)
        assert not await guest.is_heard()

    play(scene)


def test_a_guest_that_never_answers_is_given_up(monkeypatch):
    async def scene(guest):
        monkeypatch.setattr(host_end, "ANSWER_SECONDS", 0.01)
        with pytest.raises(TimeoutError):
            await guest.host.connect(3000)

    play(scene)


def test_noise_raises_nothing_and_leaks_nothing():
    chance, sound = random.Random(7), accepted() + numbered(mux.DATA, 3, b"data") + numbered(mux.CREDIT, 3, bytes(4))

    async def scene(guest):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        noise = bytearray(sound + numbered(mux.END, 3) + numbered(mux.CLOSE, 3))
        for _ in range(chance.randint(1, 3)):
            noise[chance.randrange(len(noise))] = chance.choice([0, 1, 2, 3, 4, 5, 49, 255])
        guest.writer.write(noise)
        guest.writer.write_eof()
        with pytest.raises(ChannelClosedError):
            while True:
                await guest.host.channel.receive()
        assert errors == []

    for _ in range(300):
        play(scene)


@pytest.mark.parametrize(("items", "sent"), [([1], True), ([2], False), ([3], False), ([1, 1], False), ([-1], False)])
def test_a_guest_gets_only_files_that_it_was_offered(tmp_path, items, sent):
    write(tmp_path / "shown/file", "offered")
    (tmp_path / "shown/link").symlink_to(write(tmp_path / "private", "withheld"))

    async def scene(guest):
        for message in ({"event": "wanted", "items": items}, {"event": "done"}):
            guest.writer.write(numbered(mux.DATA, mux.SUPERVISOR_STREAM, frames.message(message)))
        with contextlib.suppress(ChannelClosedError):
            return await file_sync.send(guest.host.supervisor, {"copy": str(tmp_path / "shown")}, only_these=True)

    assert play(scene) == (len("offered") if sent else None)
