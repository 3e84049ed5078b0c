"""The one decoder of frames."""

import json
import random

import pytest

from agentguard.protocol import frames


def test_the_frames_are_the_same_however_the_stream_is_cut():
    chance = random.Random(1)
    for _ in range(200):
        sent = [(chance.randrange(256), chance.randbytes(chance.choice((0, 1, 5, 300)))) for _ in range(8)]
        stream = b"".join(frames.frame(*one) for one in sent) + frames.frame(1, b"torn")[:-1]
        decoder, received = frames.FrameDecoder(300), []
        while stream:
            decoder.feed(stream[: (cut := chance.randint(1, 400))])
            stream = stream[cut:]
            received += decoder
        assert (received, decoder.pending) == (sent, frames.HEADER.size + 3)


def test_a_frame_over_the_limit_is_refused_at_its_header():
    decoder = frames.FrameDecoder(10)
    decoder.feed(frames.frame(1, bytes(10)) + frames.HEADER.pack(1, 11))
    assert next(iter(decoder)) == (1, bytes(10))
    with pytest.raises(frames.FrameTooLargeError, match="11 bytes is over the limit of 10"):
        next(iter(decoder))


def test_a_message_is_what_the_json_module_would_write():
    fields = {"text": 'é\udcff"\n\0', "numbers": (1, -2.5, float("inf"), 2**70), "inner": [{"a": None, 3: True}]}
    assert frames.message(fields) == frames.frame(frames.MESSAGE, json.dumps(fields).encode())
    with pytest.raises(TypeError, match="cannot hold a set"):
        frames.message({"value": set()})
