"""The limit on an export's size."""

import asyncio

import pytest

from agentguard.daemon.export import receive
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.protocol.channel import Frames


def test_an_export_over_the_limit_is_cut_off(place, monkeypatch):
    async def export(size):
        stream = asyncio.StreamReader()
        stream.feed_data(
            frames.frame(frames.PACK, bytes(size)) + frames.message({"event": "exported", "tip": None, "left": []})
        )
        return await receive.receive(Frames(stream, limit=1 << 20), str(place / "pack"), str(place / "large"))

    monkeypatch.setattr(receive, "MAX_EXPORT_BYTES", 1000)
    assert asyncio.run(export(1000)).tip is None
    with pytest.raises(AgentGuardError, match="over the limit"):
        asyncio.run(export(1001))
