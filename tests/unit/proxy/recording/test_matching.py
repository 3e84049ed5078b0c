"""Which differences between two requests a replay ignores."""

import pytest

from agentguard.proxy.recording import matching
from agentguard.proxy.recording.format import Request

from support.servers import API


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("[agentguard/claude-1a2b3c 4f00ba1] Fix", "[agentguard/again 1234567] Fix", True),
        ("Today's date is 2026-01-31.", "Today's date is 2027-11-02.", True),
        ("Fri Dec 25 08:43:51 UTC 2026", "Mon Jan  4 18:00:01 UTC 2027", True),
        ("Date:   Fri Dec 25 08:43:51 2026 +0000", "Date:   Sat Dec 26 09:00:00 2026 +0000", True),
        ("3 passed in 0.12s", "3 passed in 11.50s", True),
        ("3 passed in 0.12s", "2 passed in 0.12s", False),
        ('{"a": 1, "created": 1798188231}', '{"created": 1798188299.5, "a": 1}', True),
        ('{"amount": 1234567}', '{"amount": 7654321}', False),
        ('{"amount": "1234567"}', '{"amount": "7654321"}', False),
        ("/items/1234567", "/items/7654321", False),
        (f"/blobs/{'a1' * 20}", f"/blobs/{'b2' * 20}", False),
        ("/find?a=1&b=2&nonce=x", "/find?nonce=y&b=2&a=1", True),
        ("/find?page=1", "/find?page=2", False),
    ],
)
def test_what_is_volatile(one, other, same):
    def form(text):
        path, body = (text, "") if text.startswith("/") else ("/", text)
        return matching.form(Request(1, "POST", f"https://{API}{path}", text=body))

    assert (form(one) == form(other)) == same
