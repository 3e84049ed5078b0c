"""Verify the audit log's hash chain."""

import os
import random

import pytest

from agentguard.audit import chain
from agentguard.audit.verify import verify


@pytest.fixture
def written(place):
    path = str(place / "t.0.jsonl")
    log = chain.Log(path, "t", chain.ChainHead.of_empty(path))
    lines = [log.append("command", {"argv": [f"é\n{number}"]}) for number in range(8)]
    log.close()

    def kinds(changed, head=log.head):
        (place / "t.0.jsonl").write_bytes(b"".join(changed))
        return [finding.kind for finding in verify(path, head)[1]]

    return path, lines, log.head, kinds


def test_each_kind_of_change_is_told_from_the_others(written):
    path, lines, _, kinds = written
    assert kinds(lines) == []
    assert kinds([*lines[:3], lines[3].replace(b"command", b"comment"), *lines[4:]]) == ["edited"]
    assert kinds(lines[:3] + lines[5:]) == kinds(lines[1:]) == ["removed"]
    assert kinds([*lines[:2], lines[3], lines[2], *lines[4:]]) == ["reordered"]
    assert kinds(lines[:-1]) == kinds([]) == kinds([*lines[:-1], lines[-1][:50]]) == ["cut"]
    assert kinds([*lines, lines[-1][:50]]) == ["torn"]
    os.unlink(path)
    forger = chain.Log(path, "t", chain.ChainHead.of_empty(path))
    assert kinds([forger.append("command", {}) for _ in range(9)]) == ["edited"]


def test_the_chain_goes_on_past_a_line_that_is_torn_anywhere(written):
    path, lines, _, kinds = written
    lagging = chain.ChainHead(3, chain.read(lines[2])["hash"], len(b"".join(lines[:3])))
    for size in range(1, len(lines[-1])):
        assert kinds([*lines[:-1], lines[-1][:size]], lagging) == ["torn"]
        log = chain.Log(path, "t", lagging)
        log.append("exit", {})
        log.close()
        assert {finding.kind for finding in verify(path, log.head)[1]} <= {"torn"}


def test_no_change_of_a_byte_or_a_line_goes_unnoticed(written):
    _, lines, _, kinds = written
    rng, whole = random.Random(1), b"".join(lines)
    for _ in range(300):
        at = rng.randrange(len(whole))
        for changed in (
            whole[:at] + rng.randbytes(1) + whole[at + rng.choice((0, 1)) :],
            whole[:at] + whole[at + rng.randint(1, 500) :],
            b"".join(rng.choices(lines, k=rng.randint(6, 10))),
        ):
            assert changed.startswith(whole) or set(kinds([changed])) - {"torn"}
