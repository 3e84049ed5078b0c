"""How the TUI splits a typed command. `|` separates the expected arguments."""

import pytest
from agentguard_tui.command_line import split, with_prompt

from agentguard.errors import AgentGuardError

LINES = {
    "claude Fix the user's login": "claude|Fix the user's login",
    'claude Rename "a b" to $C; keep  C:\\x #1': 'claude|Rename "a b" to $C; keep  C:\\x #1',
    "claude Add a --json flag": "claude|Add a --json flag",
    "claude Don't break it": "claude|Don't break it",
    'claude "Login" is broken': 'claude|"Login" is broken',
    "claude update the user's page": "claude|update the user's page",
    "claude /review the last commit": "claude|/review the last commit",
    "claude --model opus -c Fix the user's login": "claude|--model|opus|-c|Fix the user's login",
    "claude --append-system-prompt 'Be brief' -p fix it": "claude|--append-system-prompt|Be brief|-p|fix it",
    "claude --model=opus fix it": "claude|--model=opus|fix it",
    "claude -- -x isn't parsed": "claude|--|-x isn't parsed",
    "~/bin/claude fix it": "~/bin/claude|fix it",
    "codex -m o3 exec --json Fix the user's login": "codex|-m|o3|exec|--json|Fix the user's login",
    "codex exec resume --last go on": "codex|exec|resume|--last|go on",
    "codex review the user's login": "codex|review|the user's login",
    "gemini -p what's this": "gemini|-p|what's this",
    "aider Fix the user's login": "aider|--message|Fix the user's login",
    "opencode run Fix it": "opencode|run|Fix it",
    "opencode Fix it": "opencode|--prompt|Fix it",
    "copilot Fix it": "copilot|--interactive|Fix it",
    # As a shell reads them.
    "claude": "claude",
    "claude 'Fix the login' --model opus": "claude|Fix the login|--model|opus",
    'claude -p "Fix the user\'s login"': "claude|-p|Fix the user's login",
    "claude --add-dir ../a ../b -c": "claude|--add-dir|../a|../b|-c",
    "claude --resume --model opus": "claude|--resume|--model|opus",
    "claude mcp add db -- npx db": "claude|mcp|add|db|--|npx|db",
    "claude install stable": "claude|install|stable",
    "codex login status": "codex|login|status",
    "aider src/a.py b.py --yes": "aider|src/a.py|b.py|--yes",
    "opencode sub": "opencode|sub",
    "git commit -m 'a b' c": "git|commit|-m|a b|c",
    "'my program' a\\ b": "my program|a b",
}


@pytest.mark.parametrize("line", LINES)
def test_a_line_is_split(line):
    assert split(line) == LINES[line].split("|")


def test_an_open_quote_for_another_program_is_an_error():
    with pytest.raises(AgentGuardError, match="no closing quotation"):
        split("echo it's")


WITH_PROMPTS = {
    ("claude", "Fix it\nnow"): "claude|Fix it\nnow",
    ("claude --model opus -p", "Fix it"): "claude|--model|opus|-p|Fix it",
    ("claude", "update"): "claude| update",
    ("claude", "- one"): "claude| - one",
    ("claude --add-dir a b", "Fix it"): "claude|--add-dir|a|b|--|Fix it",
    ("claude Be brief", "Fix it"): "claude|Be brief\n\nFix it",
    ("codex exec", "Fix it"): "codex|exec|Fix it",
    ("aider src/a.py", "Fix it"): "aider|src/a.py|--message|Fix it",
    ("opencode run", "Fix it"): "opencode|run|Fix it",
    ("copilot", "Fix it"): "copilot|--interactive|Fix it",
}


def test_the_prompt_field_goes_where_the_agent_takes_a_prompt():
    assert {given: "|".join(with_prompt(*given)) for given in WITH_PROMPTS} == WITH_PROMPTS
    with pytest.raises(AgentGuardError, match="no place for a prompt"):
        with_prompt("claude mcp list", "Fix it")
