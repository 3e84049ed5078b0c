"""Redact secrets from a recording."""

import tracemalloc

from agentguard.proxy.recording.redaction import HIDDEN, RecordingRedactor


def test_a_long_secret_costs_no_more_memory_than_its_length():
    body = b'{"password": "%s"}' % (b"x" * 2**20)
    tracemalloc.start()
    try:
        assert len(RecordingRedactor((), []).sent(body, b"")) < 100
        assert tracemalloc.get_traced_memory()[1] < 8 * len(body)
    finally:
        tracemalloc.stop()


def test_a_password_is_hidden_wherever_it_stands_in_a_long_form():
    for before in (b"x" * length + b"&password=" for length in range(4080, 4100)):
        assert RecordingRedactor((), []).url(before + b"y" * 5000 + b"&a=b") == before + HIDDEN + b"&a=b"
