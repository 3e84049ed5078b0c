"""What `doctor` says of a version of git."""

import pytest

from agentguard.daemon.api import doctor


@pytest.mark.parametrize(
    ("said", "wanted"),
    [
        ("git version 2.31.1", ["2.32", "2.38"]),
        ("git version 2.34.1", ["2.38"]),
        ("git version 2.38.0.rc1", []),
        ("git version 3.0.0", []),
        ("", []),
    ],
)
def test_an_old_git_gets_a_warning_for_each_thing_that_it_lacks(said, wanted):
    assert [check.fix.split()[2] for check in doctor._old_git(said)] == wanted
