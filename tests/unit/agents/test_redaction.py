"""Tell secrets from ordinary values in an agent's settings."""

import json

import pytest

from agentguard.agents import redaction


@pytest.mark.parametrize(
    "value",
    [
        "postgres://ada:@@@db/app",
        "https://@@@git.test/a",
        "https://a.test/?x=1&k=@@",
        "https://a.test/s/@@4aB9c8D7e6F5g4H3/mcp",
        'curl -H "Authorization: Bearer @@" -u ada:@@ x',
        "API_TOKEN=@@ run --password @@ --client-secret='@@ b'",
        '{"apiKey": "@@"}',
        ["--token", "@@", "--key=@@", "-e", "DB=@@", "--header", "X-Team: @@", "-u", "ada:@@"],
        {"oauth": {"clientSecret": "@@"}, "environment": {"A": "@@"}, "token": ["@@"], "env": ["A=@@"]},
    ],
)
def test_a_secret_is_told_by_its_place(value):
    cleaner = redaction.SettingsRedactor({}, ())
    assert "hunter" not in json.dumps(cleaner.table({"a": json.loads(json.dumps(value).replace("@@", "hunter2"))}))
    assert cleaner.left_out


@pytest.mark.parametrize(
    "value",
    [
        ["-y", "@scope/server-filesystem@1.2.3", "/nix/store/0a1b2c3d4e5f6g7h8i9j0k1l2m3n4o5p-x/bin/x", "-e", "TOKEN"],
        ["Bash(gh auth token:*)", "Read(./secrets/**)", "WebFetch(domain:example.test)", "Bash(git push:*)"],
        "git+ssh://git@example.test/a.git@0123456789abcdef0123456789abcdef01234567",
        'curl -H "Authorization: Bearer $TOKEN" https://a.test/?debug=1 --token ${TOKEN}',
        "Use basic authentication for the task-runner-with-a-very-long-name-2",
        {"maxTokens": 100, "apiKey": "{env:KEY}", "env_key": "OPENAI_API_KEY", "keybinds": {"leader": "ctrl+x"}},
    ],
)
def test_ordinary_values_stay(value):
    cleaner = redaction.SettingsRedactor({}, ())
    assert (cleaner.table({"a": value}), cleaner.left_out) == ({"a": value}, [])
