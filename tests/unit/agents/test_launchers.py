"""Recognize an agent behind a launcher or a path, and put the profile's flags after its name."""

import shlex

import pytest

from agentguard.agents import arguments, conversations, launchers
from agentguard.agents.conversations import Wanted
from agentguard.policy.load import load

ID = "01a2c3ba-ba09-7291-b4da-130ae86148b9"


def agent_of(argv):
    return load({"HOME": "/nonexistent"}, None, launchers.find(argv).name, None, {}).policy.agent


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("npx claude", "claude"),
        ("env A=1 claude", "claude"),
        ("/usr/bin/env -u B -- A=b=c nice -n 5 timeout -k 1 1h ./bin/codex", "codex"),
        ("npx -y @anthropic-ai/claude-code@latest", "claude"),
        ("npx --package @openai/codex codex", "codex"),
        ("pnpm dlx @google/gemini-cli@0.72.0", "gemini"),
        ("bunx --bun opencode-ai", "opencode"),
        ("npm exec --yes -- @github/copilot", "copilot"),
        ("mise x node@22 -- claude", "claude"),
        ("uvx --python 3.12 --from aider-chat aider", "aider"),
        ("pipx run aider-chat==0.86.2", "aider"),
        ("python3.12 -m aider", "aider"),
        ("/home/ada/.local/share/claude/versions/2.1.358", "claude"),
        ("node /opt/node_modules/@openai/codex/bin/codex.js", "codex"),
    ],
)
def test_the_profiles_flags_go_after_the_agents_name_and_a_resume_keeps_the_launcher(command, name):
    launch = shlex.split(command)
    agent = agent_of(argv := [*launch, "--model", "m"])
    assert agent.command == name
    assert arguments.arguments(agent, argv) == [*launch, *arguments.arguments(agent, [name, "--model", "m"])[1:]]
    assert arguments.continuation(agent, argv) == [*launch, *agent.resume, "--model", "m"]


@pytest.mark.parametrize(
    "command",
    [
        "env",
        "env -u claude make",
        "npx -c claude",
        "npx -p claude",
        "npm exec claude",
        "echo claude",
        "python -c aider",
    ],
)
def test_a_mere_mention_is_not_the_agent(command):
    assert agent_of(shlex.split(command)).command is None


@pytest.mark.parametrize(
    ("command", "left"),
    [
        ("claude -w feat -p x", "claude -p x"),
        ("npx claude --worktree=a --tmux -- -w", "npx claude -- -w"),
        ("codex exec --worktree x", "codex exec x"),
        ("claude --append-system-prompt -w", "claude --append-system-prompt -w"),
    ],
)
def test_the_option_for_a_worktree_is_taken_out(command, left):
    argv = shlex.split(command)
    assert arguments.without_worktree(agent_of(argv), argv)[0] == shlex.split(left)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("claude -p resume", None),
        ("claude -cp x", Wanted(True)),
        (f"claude -r {ID.upper()}", Wanted(False, ID)),
        ("claude --resume", Wanted(False)),
        ("codex exec resume --last x", Wanted(True)),
        (f"codex -m o3 resume {ID}", Wanted(False, ID)),
        ("codex exec 'resume the work'", None),
        ("gemini --resume latest", Wanted(True)),
        ("opencode run -s ses_Ab1", Wanted(False, "ses_Ab1")),
        ("aider --restore-chat", Wanted(True)),
    ],
)
def test_which_conversation_is_asked_for(command, expected):
    argv = shlex.split(command)
    assert conversations.wanted(agent_of(argv), argv) == expected
