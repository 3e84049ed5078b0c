"""The warnings about code given to `run_python`."""

import pytest

from agentguard.sdk.code_warnings import WarningVisitor


@pytest.mark.parametrize(
    ("cells", "kinds"),
    [
        (["import re; re.compile('a'); x.eval(); 'os.system'; eval = 1"], []),
        (["from os import system as go", "go('ls')"], ["process"]),
        (["from os import *; remove('a'); environ.get('A')"], ["environment", "delete"]),
        (["import urllib.request\nurllib.request.urlopen(u).read()\neval(t)"], ["network", "dynamic"]),
        (["import ctypes as c", "await c.cdll.a.b.c.d.e()"], ["native"]),
        (["from ast import literal_eval as eval; eval('1')"], []),
        (["if"], []),
        (["(" * 10000], []),
        (["-" * 100000 + "1"], []),
        (["eval('\\d')\n" * 1000], ["dynamic"] * 50),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_warned_of(cells, kinds):
    reader = WarningVisitor()
    assert [one.kind for one in list(map(reader.warnings, cells))[-1]] == kinds
