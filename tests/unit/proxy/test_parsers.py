"""Seeded properties of the parsers that read what a sandbox sends."""

import io
import random
import subprocess

import pytest

from agentguard.proxy import pktline
from agentguard.proxy.tls.client_hello import IncompleteHelloError, server_name

from support.parsers import ALLOWED, OID, PARSERS, check_hello, client_hello

TELLING = b"\0\1\2\x16\x3f\x40\xc0\xff .:%@/\\[]\n019axAX-_"


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 5))):
        at = rng.randrange(len(data) + 1)
        piece = rng.choice((rng.randbytes(1), bytes([rng.choice(TELLING)]), data[max(at - 9, 0) : at], b""))
        data[at : at + rng.choice((0, 1, 1, 1, len(piece)))] = piece
    return bytes(data)


@pytest.mark.parametrize("name", PARSERS)
def test_no_change_to_a_valid_input_is_read_otherwise_than_another_parser_reads_it(name):
    check, valid = PARSERS[name]
    assert all(map(check, valid))
    rng = random.Random(1)
    assert {check(mutated(rng, rng.choice(valid))) for _ in range(3000)} == {True, False}


def test_a_hello_for_another_name_never_passes_and_no_part_of_one_does():
    rng = random.Random(2)
    other = client_hello("stranger.example")
    assert not any(check_hello(mutated(rng, other)) for _ in range(3000))
    whole = client_hello(ALLOWED)
    for size in range(len(whole)):
        with pytest.raises(IncompleteHelloError):
            server_name(whole[:size])


def test_the_names_of_refs_are_those_that_git_takes():
    rng, outcomes = random.Random(3), set()
    for _ in range(200):
        ref = "refs/" + "".join(rng.choices([*"aaab/.@{~^ *[\\-é", ".lock"], k=rng.randint(1, 4)))
        try:
            taken = bool(pktline.read_commands(io.BytesIO(pktline.line(f"{OID} {OID} {ref}".encode()) + b"0000")))
        except pktline.PktLineError:
            taken = False
        assert taken == (subprocess.run(["git", "check-ref-format", ref]).returncode == 0), ref
        outcomes.add(taken)
    assert outcomes == {True, False}
