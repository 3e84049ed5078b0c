"""The user's own flags win over a profile's, and a resume keeps them."""

import json

import pytest

from support.agents import AIDER, CLAUDE, CODEX, COMMIT, COPILOT, GEMINI, OPENCODE, SELECTED, install
from support.model import DONE, Model
from support.user import write


@pytest.fixture
def provider(user, serve, certificates):
    return lambda agent: install(user, agent, serve(Model(COMMIT), certificates), certificates)[0]


def test_claude_code_stays_in_plan_mode(user, provider):
    server = provider(CLAUDE)
    user.ag("run", "--name", "job", "claude", "--permission-mode", "plan", "-p", "Do the work", status=None)
    assert any(b"Plan mode is active" in one.body for one in server.requests)
    assert user.branches() == []


@pytest.mark.parametrize("flags", ["--yolo exec", "-a never exec", "exec -s danger-full-access"])
@pytest.mark.sample(1)
def test_codex_does_its_work_with_the_users_own_flags(user, provider, flags):
    provider(CODEX)
    user.ag("run", "--name", "job", "codex", *flags.split(), "Do the work")
    assert user.git("show", "agentguard/job:work.txt") == "by the agent"
    assert DONE in user.ag("resume", "job").stdout


MODELS = [
    (CODEX, "exec -mgpt-5-mini", "gpt-5-mini"),
    (CODEX, "exec --profile small", "gpt-5-nano"),
    (CLAUDE, "--model=claude-haiku-4-5 -p", "claude-haiku-4-5"),
    (GEMINI, "-m=gemini-2.5-flash-lite -p", "flash-lite"),
    (OPENCODE, "run --model=anthropic/claude-haiku-4-5", "claude-haiku-4-5"),
    (AIDER, "--mini -m", "gpt-4o-mini"),
    (COPILOT, "--model=gpt-4.1 -sp", "gpt-4.1"),
]


@pytest.mark.parametrize(("agent", "flags", "model"), [one for one in MODELS if one[0] in SELECTED])
@pytest.mark.sample(1)
def test_the_real_agent_resumes_with_its_model(user, provider, agent, flags, model):
    server = provider(agent)
    write(user.home / ".codex/small.config.toml", 'model = "gpt-5-nano"')
    user.ag("run", "--name", "job", agent.command, *flags.split(), "Do the work")
    server.requests.clear()
    user.ag("resume", "job")
    asked = [one for one in server.requests if one.command == "POST" and b"Continue from where" in one.body]
    assert asked
    assert all(model in json.loads(one.body).get("model", one.path) for one in asked)


def test_a_task_keeps_its_command_through_any_resume_and_the_log_has_each(user):
    user.add_to_path(write(user.home / "bin/claude", '#!/bin/sh\necho "$@"\n', 0o755).parent)
    user.env["ANTHROPIC_API_KEY"] = "made-up-key"
    first = ["claude", "-p", "Fix the login"]
    user.ag("run", "--name", "t", *first)
    user.ag("resume", "t", "--", "true")
    assert user.show("t")["command"] == first
    assert "--continue" in user.ag("resume", "t").stdout
    assert "./missing" in user.ag("resume", "t", "--", "./missing", status=127).stderr
    assert user.show("t")["command"] == first
    logged = [record["command"][:2] for record in user.audit() if "command" in record and "policy" in record]
    assert logged[:3] == [first[:2], ["true"], ["claude", "--continue"]]


def test_a_later_commands_status_is_not_taken_for_a_failed_setup(user):
    user.config('setup = "echo setting up"')
    assert "setting up" in user.ag("run", "--name", "t", "true").stderr
    user.ag("resume", "t", "--", "sh", "-c", "exit 125", status=125)
    assert "setting up" not in user.ag("resume", "t").stderr
