"""One variable lengthens the time limits, in each of agentguard's processes."""

import subprocess

import pytest

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.util import timeouts

PRINT = """
from agentguard.proxy import limits
from agentguard.sandbox.transport import python_bundle
print(limits.HANDSHAKE_SECONDS, limits.IDLE_SECONDS, python_bundle.VARIABLES[-1])
"""


@pytest.mark.parametrize(
    ("value", "printed"), [("", "30 600 HOME=/"), ("2.5", "75 600 AGENTGUARD_TIMEOUT_SCALE=2.5")], ids=["unset", "set"]
)
def test_it_reaches_a_process_with_an_empty_environment_and_its_guests(monkeypatch, tmp_path, value, printed):
    (tmp_path / "printer.py").write_text(f"{PRINT}\nmain = int")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # the first entry counts as the script's directory
    monkeypatch.setenv(timeouts.VARIABLE, value)
    assert subprocess.check_output(paths.python_command("printer"), env={}, text=True).strip() == printed


@pytest.mark.parametrize("value", ["0", "0.5", "-2", "1001", "nan", "inf", "4x", "'"])
def test_what_is_no_factor_is_refused(value):
    with pytest.raises(AgentGuardError, match="not a number from 1 to 1000"):
        timeouts.notices({timeouts.VARIABLE: value})


def test_a_caller_is_told_if_the_daemon_has_another_factor(monkeypatch):
    monkeypatch.setattr(timeouts, "SCALE", 4.0)
    assert timeouts.notices({}) == timeouts.notices({timeouts.VARIABLE: "4"}) == []
    assert "runs with AGENTGUARD_TIMEOUT_SCALE=4," in timeouts.notices({timeouts.VARIABLE: "8"})[0]
