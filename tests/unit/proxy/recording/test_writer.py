"""Write a recording without blocking the event loop."""

import asyncio
import json
import threading

from agentguard.proxy.recording.format import Request
from agentguard.proxy.recording.writer import RecordingWriter, create


def test_a_large_request_is_redacted_beside_the_event_loop_and_is_written_even_at_the_end(place):
    loop_went_on = threading.Event()

    def redacted():
        return Request(1, "POST", "http://a.test/", text=str(loop_went_on.wait(30)))

    async def record():
        writer = RecordingWriter("file", create(str(place / "file")), {}, print)
        writer.write_request(redacted, 1 << 20)
        loop_went_on.set()
        writer.close()

    asyncio.run(record())
    _, request, last = map(json.loads, (place / "file").read_text().splitlines())
    assert (request["text"], last) == ("True", {"is": "last"})
