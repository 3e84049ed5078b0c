"""Large requests to models take turns, since each may be held in memory."""

import asyncio
import gzip
import json
from types import SimpleNamespace

import pytest

from agentguard.policy.hosts import Target
from agentguard.proxy import limits
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.messages import Request
from agentguard.proxy.http.request_validation import for_server
from agentguard.proxy.metering.meter import TokenMeter


@pytest.mark.parametrize(("size", "at_once"), [(10, 3), (limits.REPLAY_BYTES, 2)])
def test_a_compressed_request_counts_by_its_decompressed_size(size, at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_MODEL_REQUESTS", 2)
    data = gzip.compress(json.dumps({"model": "m", "stream": True, "text": " " * size}).encode())
    headers = [(b"Content-Encoding", b"gzip"), (b"Content-Length", b"%d" % len(data))]
    head = for_server(Request(b"POST", b"/v1/chat/completions", headers), Target("a.test", 443), tls=True)
    client, forwarded, most = SimpleNamespace(expects_continue=False, turns=None), [], []

    async def forward(*_):
        forwarded.append(None)
        await asyncio.sleep(0)
        most.append(len(forwarded))
        forwarded.pop()

    async def send_three():
        ledger = SimpleNamespace(has_budget=False, settle=lambda _: None)
        meter = TokenMeter(SimpleNamespace(credentials=lambda _: []), ledger, str(tmp_path))
        await asyncio.gather(*(meter(head, Body.of(data, client), client, forward) for _ in range(3)))

    asyncio.run(send_three())
    assert (len(most), max(most)) == (3, at_once)
