"""Fuzz one parser with atheris: `python tests/fuzz.py hello|dns|pktline|host SECONDS`."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["agentguard"]):
    from support.parsers import PARSERS

check, valid = PARSERS[sys.argv[1]]


def one(data):
    check(data)


with tempfile.TemporaryDirectory() as corpus:
    for number, data in enumerate(valid):
        Path(corpus, str(number)).write_bytes(data)
    atheris.Setup([sys.argv[0], corpus, f"-max_total_time={sys.argv[2]}", "-timeout=5"], one)
    atheris.Fuzz()
