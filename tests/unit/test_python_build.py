"""A build of Python that cannot make a jail."""

import os

import pytest

from agentguard.client import connection
from agentguard.errors import AgentGuardError


def test_a_python_without_o_path_starts_no_daemon_and_names_others(monkeypatch, tmp_path):
    connection.check_python()
    directory = os.open(tmp_path, os.O_RDONLY)
    monkeypatch.delattr(os, "O_PATH")
    with pytest.raises(AgentGuardError, match=r"no os\.O_PATH") as refusal:
        connection.start_daemon(directory, str(tmp_path))
    os.close(directory)
    assert ("conda's 3.12.5" in refusal.value.fix, list(tmp_path.iterdir())) == (True, [])
