"""The text and the buttons of a desktop notification."""

import asyncio

import pytest

from agentguard.daemon.api.dbus.notification_text import notice
from agentguard.daemon.state.approvals import Approval
from agentguard.policy.verdicts import Question


def said(kind, subject, detail="", markup=True):
    async def make():
        return Approval("t", Question(kind, subject, detail, "Why."), None, None, True)

    return notice(asyncio.run(make()), markup=markup, buttons=True)


def test_a_sandboxs_words_stay_text():
    hostile = ("request", 'GET /<a href="x">&\n\u202e\0', "<b>one\nWhy.")
    assert said(*hostile).body == 'GET /&lt;a href="x"&gt;&amp;\\n\\u202e\\x00\n| &lt;b&gt;one\n| Why.\nWhy.'
    assert said(*hostile, markup=False).body.startswith('GET /<a href="x">&\\n')
    assert said(*hostile).summary == "t asks to send a request"


@pytest.mark.parametrize(
    ("question", "buttons"),
    [
        (("push", "a.test/x main", "create main"), ["once", "deny"]),
        (("push", "a.test/x main", "a\nb\nc\nforce main"), ["deny"]),
        (("request", "GET /" + "a" * 200), ["deny"]),
        (("request", "GET /", "\u202e" * 40), ["deny"]),
        (("release", ".envrc", "+a"), []),
    ],
)
def test_there_is_no_yes_to_what_is_not_shown_whole(question, buttons):
    assert list(said(*question).buttons) == buttons
