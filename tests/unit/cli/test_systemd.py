"""Generate the systemd units."""

import pytest

from agentguard.cli import systemd
from agentguard.errors import AgentGuardError


@pytest.mark.parametrize("data_home", ["/a\nExecStart=/bin/false", '/a"b', "/a$b", "/" + "long" * 30])
def test_a_path_that_a_unit_cannot_hold_is_refused(data_home):
    with pytest.raises(AgentGuardError):
        systemd.text_of(systemd.SOCKET, ["/usr/bin/agentguard"], data_home)
