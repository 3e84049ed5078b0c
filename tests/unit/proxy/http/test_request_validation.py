"""The timeout on a request's head."""

import asyncio
import socket

import pytest

from agentguard.proxy.http.http1 import Http1Connection
from agentguard.proxy.streams import FairScheduler, Plain


def test_a_client_that_never_ends_its_request_is_given_up():
    async def wait_for_a_head():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            theirs.send(b"GET / HTTP/1.1\r\nHost:")
            await Http1Connection(Plain(ours, FairScheduler()), we_serve=True).next_request(0.05)

    with pytest.raises(TimeoutError):
        asyncio.run(wait_for_a_head())
