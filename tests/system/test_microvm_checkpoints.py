"""Checkpoints, rewinds and forks in a microVM."""

import pytest

from support.backends import VMS, on
from support.checkpoints import delete_everything_and_rewind, take
from support.user import wait_for


@pytest.mark.slow
@on(VMS)
def test_the_same_in_a_microvm_which_is_also_forked_and_rewound_as_it_runs(backend, user):
    delete_everything_and_rewind(user)
    user.ag("fork", "t", "-d", "--name", "f", "--", "sh", "-c", "rm new; echo ready; sleep 600")
    wait_for(lambda: "ready" in user.ag("logs", "f").stdout)
    number = take(user, name="f")
    user.ag("rewind", "f", 0)
    user.ag("rewind", "f", number)
    user.ag("stop", "f")
    assert user.files_on("agentguard/f") == {"README", "link"}
