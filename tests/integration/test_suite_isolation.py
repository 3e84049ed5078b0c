"""The suite itself: it runs for a plain user, and says what it has skipped."""

import sys

import pytest

from support import isolation, requirements
from support.user import write

CASES = """
import socket
from support.user import need

def test_sealed(user):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    assert set(user.sh("grep -E '^Cap(Inh|Prm|Eff|Amb)' /proc/self/status").split()[1::2]) == {"0" * 16}

def test_lacking():
    need("no-such-program")
"""


def test_a_plain_user_runs_workers_in_a_sealed_network_and_is_told_what_to_install(user):
    cases = write(user.place / "cases/test_cases.py", CASES)
    command = (sys.executable, "-Bm", "pytest", "-q", "-n1", "-p", "conftest", "-p", "no:cacheprovider", cases)
    options = {"cwd": cases.parent, "env": {"PYTHONPATH": str(isolation.CHECKOUT / "tests")}}
    *_, advice, total = user.call(*command, **options).stdout.splitlines()
    assert (advice.split(": ")[-1], total.split(" in ")[0]) == ("no-such-program", "1 passed, 1 skipped")
    assert "1 failed, 1 passed" in user.call(*command, "--forbid-skips", status=1, **options).stdout


@pytest.mark.parametrize(
    ("script", "package"),
    [("! curl -f http://a.test/", "curl"), ("x=$(git lfs ls-files)", "git-lfs"), ("true;node -e 1", "nodejs")],
)
def test_a_script_that_calls_a_missing_program_is_skipped_before_it_runs(user, monkeypatch, script, package):
    with monkeypatch.context() as patch, pytest.raises(pytest.skip.Exception, match=f"not installed: {package}$"):
        patch.setattr(requirements, "SYSTEM_PATH", "/nonexistent")
        patch.setitem(user.env, "PATH", "/nonexistent")
        user.call("/bin/sh", "-c", f"echo > ran; {script}")
    assert not (user.repo / "ran").exists()
