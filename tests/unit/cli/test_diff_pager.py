"""A diff that no pager has shown does not count as shown."""

import os

import pytest

from agentguard.cli import diff_pager
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames


@pytest.fixture
def show(monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, frames.frame(frames.STDOUT, b"+evil\n") + frames.message({"event": "result", "value": None}))
    os.close(writer)
    monkeypatch.setattr(os, "isatty", lambda _: True)

    def through(pager):
        monkeypatch.setenv("PAGER", pager)
        return diff_pager.show(frames.BlockingChannel(reader), [], colour="never", paged=True)

    yield through
    os.close(reader)


@pytest.mark.parametrize("pager", ["no-such-pager -R", "/etc/passwd"])
def test_a_pager_that_cannot_run_is_an_error(show, pager):
    with pytest.raises(AgentGuardError, match="nothing was shown, since the pager"):
        show(pager)


def test_a_pager_may_end_with_a_status_of_its_own(show, capfd):
    assert show("cat; exit 2")
    assert capfd.readouterr().out == "+evil\n"
