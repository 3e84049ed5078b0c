"""Validate the tokens that Claude Code's login returns."""

import json

import pytest

from agentguard.credentials.logins import claude

from support.claude_tokens import TOKENS


@pytest.mark.parametrize(
    "change",
    [
        {"accessToken": "token-with\r\nX: header"},
        {"accessToken": "token-with-break\n"},
        {"refreshToken": None},
        {"refreshToken": "r" * 5000},
        {"expiresAt": 10**400},
        {"scopes": ["a b"]},
        {"subscriptionType": "\x1b[2J"},
        {"more": "x" * claude.MAX_BYTES},
    ],
)
def test_what_comes_back_is_checked(change):
    assert claude.from_sandbox(json.dumps({"claudeAiOauth": TOKENS}).encode())
    assert claude.from_sandbox(json.dumps({"claudeAiOauth": TOKENS | change}).encode()) is None
