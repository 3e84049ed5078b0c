"""What is removed from a command before it is logged."""

import pytest

from agentguard.daemon.state.audit_writer import without_queries


@pytest.mark.parametrize(
    ("text", "logged"),
    [
        ("https://me@corp.test:hidden@a.test/p?hidden#x", "https://a.test/p?..."),
        ("curl 'a.test/p?key=hidden' --url=http://b.test?hidden x", "curl 'a.test/p?...' --url=http://b.test?... x"),
        ("git clone https://u:hid/den@a.test/r 'ftp://u:it'hidden@b/'", "git clone https://a.test/r 'ftp://b/'"),
        ("curl u:hidden@a.test/p https://a.test/?q=it's&key=hidden", "curl a.test/p https://a.test/?..."),
        ("npm i http://a.test:81/@s/p c:d@sha256:1", "npm i http://a.test:81/@s/p c:d@sha256:1"),
        ("ls file?.txt; echo why? $? me@a.test", "ls file?.txt; echo why? $? me@a.test"),
    ],
)
def test_what_is_taken_out_of_a_command(text, logged):
    assert without_queries(text) == logged
