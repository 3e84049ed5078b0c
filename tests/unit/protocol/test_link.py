"""Calls, descriptors and bad frames on the link between the daemon and a runner."""

import asyncio
import os
import socket

import pytest

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.link import MAX_CALLS, Link, Message

LIMIT = 1 << 20


class Echo(Message):
    text: str


class Later(Message):
    """A message that the other end does not know."""


def linked(handler):
    ours, theirs = socket.socketpair()
    return Link(ours, Echo, handler, limit=LIMIT), Link(theirs, Echo, handler, limit=LIMIT)


def test_large_calls_keep_their_own_descriptors_and_paths_that_are_not_utf8():
    def handler(message, fds):
        with open(fds["pipe"], "rb") as pipe:
            return message.text[:1] + pipe.read().decode()

    async def call(link, number):
        outlet, inlet = os.pipe()
        os.write(inlet, b"%d" % number)
        os.close(inlet)
        return await link.call(Echo("\udcff" + "x" * 300_000), str, {"pipe": outlet})

    async def run():
        link, _ = linked(handler)
        return await asyncio.gather(*(call(link, number) for number in range(20)))

    assert asyncio.run(run()) == [f"\udcff{number}" for number in range(20)]


def test_an_error_an_unknown_call_and_a_cancelled_one_leave_the_link_open():
    async def run():
        cancelled = asyncio.Event()

        async def handler(message, fds):
            if message.text == "fail":
                raise AgentGuardError("why.", "fix", 7)
            try:
                return await asyncio.sleep(60 * (message.text == "wait"), message.text)
            finally:
                cancelled.set() if message.text == "wait" else None

        link, other = linked(handler)
        with pytest.raises(AgentGuardError) as raised:
            await link.call(Echo("fail"), str)
        assert (raised.value.fix, raised.value.status) == ("fix", 7)
        with pytest.raises(AgentGuardError, match="different releases"):
            await link.call(Later(), str)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(link.call(Echo("wait"), str), 0.05)
        await asyncio.wait_for(cancelled.wait(), 30)
        assert await link.call(Echo("fine"), str) == "fine"
        waiting = asyncio.create_task(link.call(Echo("wait"), str))
        other.close()
        with pytest.raises(ChannelClosedError):
            await waiting

    asyncio.run(run())


ECHO = {"type": "Echo", "text": ""}


@pytest.mark.parametrize(
    "data",
    [
        frames.HEADER.pack(0, LIMIT + 1),
        frames.frame(0, b"[" * 100_000),
        frames.message({"message": ECHO, "fds": ["missing"]}),
        frames.message({"message": ECHO, "id": 1}) * 2,
        b"".join(frames.message({"message": ECHO, "id": number}) for number in range(MAX_CALLS + 1)),
    ],
    ids=["too large", "not JSON", "no descriptor", "an id twice", "too many calls"],
)
def test_a_peer_that_breaks_the_protocol_is_cut_off(data):
    async def run():
        ours, theirs = socket.socketpair()
        link = Link(ours, Echo, lambda *_: asyncio.Future(), limit=LIMIT)
        with theirs:
            theirs.sendall(data)
            await asyncio.wait_for(link.closed.wait(), 30)
        return link.closed.is_set()

    assert asyncio.run(run())
