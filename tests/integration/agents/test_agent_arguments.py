"""The user's own flags win over a profile's, and a resume keeps them."""

import json
import shlex

import pytest

from agentguard.agents import arguments
from agentguard.policy.load import load

from support.agents import AIDER, CLAUDE, CODEX, COMMIT, COPILOT, GEMINI, OPENCODE, SELECTED, install
from support.model import DONE, Model
from support.user import write

SKIP = "--dangerously-skip-permissions"
BYPASS = "--dangerously-bypass-approvals-and-sandbox"
GO_ON = "'Continue from where you left off.'"


def agent_of(argv):
    return load({"HOME": "/nonexistent"}, None, argv[0], None, {}).policy.agent


@pytest.mark.parametrize(
    ("command", "added", "left_out"),
    [
        ("claude --permission-mode plan", "--settings", SKIP),
        ("claude -p x --permission-mode=acceptEdits", "--settings", SKIP),
        ("claude --restricted", "--settings", SKIP),
        ("claude -p -- --permission-mode", SKIP, ""),
        (f"claude --append-system-prompt {SKIP}", SKIP, ""),
        ("claude --system-prompt --settings=x", "--settings", ""),
        ("codex --yolo exec x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex -a never exec x", "danger-full-access", BYPASS),
        ("codex -aon-request", "danger-full-access", BYPASS),
        ("codex exec -c approval_policy=never x", "danger-full-access", BYPASS),
        ("codex exec -sread-only x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex exec '--config=sandbox_mode = \"read-only\"' x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex exec --approve-for-me x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex exec -c model=x -- --yolo", BYPASS, "--sandbox"),
        ("gemini -dy", "", "--yolo"),
        ("gemini --approvalMode plan", "", "--yolo"),
        ("gemini --no-yolo", "", "--yolo"),
        ("gemini -p -y", "--yolo", ""),
        ("opencode run --no-auto x", "", "--auto=true"),
        ("opencode run -- --auto", "--auto=true", ""),
        ("copilot --yolo", "--disable-builtin-mcps", "--allow-all"),
        ("aider -m --no-gitignore", "--no-gitignore", ""),
    ],
)
def test_a_profiles_flag_is_left_out_only_for_a_flag_that_clashes(command, added, left_out):
    argv = shlex.split(command)
    result = arguments.arguments(agent_of(argv), argv)
    ours, theirs = result[1 : len(result) - len(argv) + 1], result[len(result) - len(argv) + 1 :]
    assert theirs == argv[1:]
    assert set(added.split()) <= set(ours)
    assert set(left_out.split()).isdisjoint(ours)


@pytest.mark.parametrize(
    ("command", "resumed"),
    [
        ("claude -p x --model=opus --effort max", f"claude --continue --print {GO_ON} --model=opus --effort max"),
        ("claude -cp x --permission-mode plan", f"claude --continue --print {GO_ON} --permission-mode plan"),
        ("claude --tools Read Grep --session-id 1 x", "claude --continue --tools Read Grep"),
        ("claude --add-dir=a 'the prompt'", "claude --continue --add-dir=a"),
        ("claude --system-prompt -p -- --model x", "claude --continue --system-prompt -p"),
        ("codex exec -mo3 x", f"codex exec -mo3 resume --last {GO_ON}"),
        ("codex -a never e x -p w --oss -c a=b", f"codex -a never exec -p w --oss -c a=b resume --last {GO_ON}"),
        ("codex --new-option value exec x", f"codex exec resume --last {GO_ON}"),
        ("codex -p exec --model o3", "codex resume --last -p exec --model o3"),
        ("codex resume e", "codex resume --last"),
        ("codex 'exec=1 is wrong'", "codex resume --last"),
        ("gemini -dm=flash -p '--model=x'", f"gemini --resume latest --prompt {GO_ON} -m=flash"),
        ("gemini -i -p --approval-mode plan", "gemini --resume latest --approval-mode plan"),
        ("opencode --prompt run --agent plan", "opencode --continue --agent plan"),
        ("opencode run -ma/b --variant max -- -m x", f"opencode run --continue {GO_ON} -ma/b --variant max"),
        ("copilot -sp --model --deny-tool a b", f"copilot --continue --prompt {GO_ON} --deny-tool a b"),
        ("aider --sonnet -mfix --weak-m x", f"aider --restore-chat-history --message {GO_ON} --sonnet --weak-m x"),
        ("aider --lint file --editor vi", "aider --restore-chat-history"),
    ],
)
def test_a_resume_repeats_the_flags_that_choose_what_runs_and_no_word_of_the_prompt(command, resumed):
    argv = shlex.split(command)
    assert arguments.continuation(agent_of(argv), argv) == shlex.split(resumed)


@pytest.fixture
def provider(user, serve, certificates):
    return lambda agent: install(user, agent, serve(Model(COMMIT), certificates), certificates)[0]


def test_claude_code_stays_in_plan_mode(user, provider):
    server = provider(CLAUDE)
    user.ag("run", "--name", "job", "claude", "--permission-mode", "plan", "-p", "Do the work", status=None)
    assert any(b"Plan mode is active" in one.body for one in server.requests)
    assert user.branches() == []


@pytest.mark.parametrize("flags", ["--yolo exec", "-a never exec", "exec -s danger-full-access"])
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
