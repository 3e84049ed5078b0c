"""Redact secrets from a reply that arrives in pieces."""

import base64
import random

from agentguard.credentials.redaction import ResponseRedactor


def test_where_a_piece_ends_tells_nothing_of_the_secret():
    guesses = (b"say canary-1", b"say canary-2", b"say nothing")
    assert {ResponseRedactor({b"canary-12345": b"placeholder"}).feed(guess) for guess in guesses} == {b"say "}


def test_scrubbing_does_not_depend_on_where_a_stream_is_cut():
    generator = random.Random(7)
    for _ in range(500):
        key = b"k" + bytes(generator.choices(b"ab", k=generator.randint(1, 6)))
        stream = b"".join(generator.choices([key, key[:-1], b"a", b"k", b"\n"], k=12))
        redactor = ResponseRedactor({key: base64.b16encode(key)})
        cuts = sorted(generator.choices(range(len(stream) + 1), k=6))
        pieces = (stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        result = b"".join(map(redactor.feed, pieces)) + redactor.flush()
        assert result == stream.replace(key, base64.b16encode(key)[: len(key)])
