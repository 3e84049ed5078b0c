"""Titles, and the text of prompts."""

import pytest

from agentguard.agents import prompts
from agentguard.errors import InvalidArgumentError
from agentguard.policy.load import load


def agent_of(command, home):
    return load({"HOME": str(home)}, None, command, None, {}, ()).policy.agent


@pytest.mark.parametrize(
    ("argv", "mode", "prompt"),
    [
        (["claude"], "interactive", None),
        (["claude", "--model", "opus", "Fix it"], "interactive", "Fix it"),
        (["claude", "-p", "--", "-x is broken"], "unattended", "-x is broken"),
        (["codex", "exec", "-m", "gpt", "Go"], "unattended", "Go"),
        (["codex", "resume", "--last"], "interactive", None),
        (["gemini", "-i", "Fix it"], "interactive", "Fix it"),
        (["aider", "app.py"], "interactive", None),
        (["aider", "app.py", "-m", "Fix it"], "unattended", "Fix it"),
        (["copilot", "-p", "Fix it"], "unattended", "Fix it"),
        (["opencode", "run", "Fix it"], "unattended", "Fix it"),
        (["make", "test"], None, None),
    ],
)
def test_a_command_line_tells_the_mode_and_the_prompt(tmp_path, argv, mode, prompt):
    agent = agent_of(argv[0], tmp_path)
    assert (prompts.mode(agent, argv), prompts.first_prompt(agent, argv)) == (mode, prompt)


def test_a_prompt_is_never_an_option(tmp_path):
    words = prompts.unattended_continuation(agent_of("claude", tmp_path), ["claude", "-p", "a"], "--help")
    assert words == ["claude", "--continue", "--print", " --help"]


def test_a_title_is_one_short_printable_line():
    assert prompts.title_of("\n  Fix\t\x1bit \r\nmore") == "Fix \\x1bit"
    assert len(prompts.title_of("x" * 500)) == prompts.MAX_TITLE
    assert prompts.title_of(" \n") is None


def test_a_prompt_cannot_end_its_paste_or_press_a_key():
    assert prompts.as_typed("a\x1b[201~\rb\x1b\x1b[0m[201~\x9b\x04\udcff") == "a\nb\\x1b[201~\\x9b\\x04\\udcff"


@pytest.mark.parametrize("text", ["", " \x1b[0m\n", "x" * 65537, "\x01" * 20000], ids=len)
def test_an_empty_or_long_prompt_is_refused(text):
    with pytest.raises(InvalidArgumentError, match=r"is empty|over 64 KiB"):
        prompts.as_typed(text)
