"""The daemon refuses whatever a worker sends that its request does not allow."""

import io
import json

import pytest

from agentguard.gate import worker_messages as messages
from agentguard.gate.worker_client import Worker, WorkerError
from agentguard.protocol import frames

OID = "a" * 40


class Scripted:
    directory = ""

    def __init__(self, said):
        self.said = [(frames.PACK, one) if isinstance(one, bytes) else (0, json.dumps(one).encode()) for one in said]
        self.closed = False

    def send(self, fields):
        pass

    def receive(self, seconds):
        return self.said.pop(0)

    def close(self):
        self.closed = True


def call(*said):
    asked, connection = [], Scripted(said)
    worker = Worker(lambda: connection, [])
    try:
        return worker.call(messages.Missing([]), messages.Oid, out=io.BytesIO(), most=4, answer=asked.append), asked
    except WorkerError:
        assert (connection.closed, asked) == (True, [])
        raise


def test_what_is_allowed_passes():
    said = (b"1234", {"type": "Ignored", "paths": ["a/..b/\udcff\n"]}, {"type": "Result", "value": OID})
    assert call(*said) == (OID, [messages.Ignored(["a/..b/\udcff\n"])])


@pytest.mark.parametrize(
    "said",
    [
        b"12345",
        {"type": "Hello", "git": "", "search_path": ""},
        *({"type": "Result", "value": value} for value in ("--all", f"{OID}\n", "HEAD", None)),
        *({"type": "Ignored", "paths": [path]} for path in ("../x", "a/../..", "/etc", "", "a\0b", "a\n/.git/x")),
        {"type": "HasCommit", "path": "a", "oid": "HEAD"},
    ],
    ids=ascii,
)
def test_anything_else_ends_the_worker(said):
    with pytest.raises(WorkerError, match="it sent a bad message"):
        call(said)
