"""Inside a task it is the user's own agent: the real ones, against a mock model."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import isolation
from support.agent_setups import SET_UP, bare, marks_in, plant
from support.agents import AIDER, CLAUDE, CODEX, COMMIT, GEMINI, OPENCODE, SELECTED, each_agent, each_of, install
from support.model import Model
from support.user import need, write

NOTE = b"You are in an agentguard sandbox"


@pytest.fixture
def provider(user, serve, certificates):
    return lambda agent, command=COMMIT: install(user, agent, serve(Model(command), certificates), certificates)[0]


def sent(server):
    return b"".join(request.body or b"" for request in server.requests)


@each_agent
def test_the_model_gets_from_a_task_what_it_gets_from_the_bare_agent(user, serve, provider, agent):
    inside, outside = provider(agent), serve(Model("true"))
    expected = SET_UP[agent.command](user)
    bare(user, agent, outside, "Remember the aardvark")
    assert marks_in(outside.requests) == expected
    user.ag("run", "--name", "job", *agent.start, *agent.one_shot, "Do the work")
    assert marks_in(inside.requests) == expected
    assert NOTE in sent(inside)
    assert b"aardvark" not in sent(inside)
    task = user.show("job")
    assert (task["left_out"], task["held"], task["left"], task["refused"]) == ([], [], [], [])
    assert user.git("diff", "--name-only", "main", "agentguard/job") == "work.txt"


def continuing(agent, how):
    words = {
        "claude": {"last": "--continue -p", "id": "--resume {} -p"},
        "codex": {"last": "exec resume --last", "id": "exec resume {}"},
        "gemini": {"last": "--resume latest -p", "id": "--resume {} -p"},
        "aider": {"last": "--restore-chat-history -m"},
        "copilot": {"last": "--continue -p", "id": "--resume={} -p"},
    }[agent.command]
    return [*agent.start, *words["last" if how is None else "id"].format(how).split(), "Go on"]


@pytest.mark.slow
@each_of([agent for agent in SELECTED if agent is not OPENCODE])
def test_it_continues_the_users_own_conversation_and_names_the_task_that_has_a_later_one(user, serve, provider, agent):
    server = provider(agent, "true")
    if agent is GEMINI:
        plant(user.home, {".gemini/settings.json": {"security": {"auth": {"selectedType": "gemini-api-key"}}}})
    bare(user, agent, serve(Model("true")), "Remember the aardvark")
    for file in user.home.glob(".codex/sessions/*/*/*/*"):  # as if it had been with OpenAI
        file.write_text(file.read_text().replace('":"p"', '":"openai"'))
    user.ag("run", "--name", "first", *continuing(agent, None))
    assert b"Remember the aardvark" in sent(server)
    said = user.ag("run", *continuing(agent, None), status=125).stderr
    assert "is in the task first" in said
    assert "agentguard resume first" in said
    if agent is not AIDER:
        server.requests.clear()
        user.ag("run", *continuing(agent, re.search(r"For your own last one.* (\S+)", said)[1]))
        assert b"Remember the aardvark" in sent(server)


@pytest.mark.slow
def test_claude_codes_own_id_leads_to_the_task_and_its_worktree_option_gives_a_branch(user, provider):
    provider(CLAUDE)
    done = user.ag("run", "claude", "-w", "feat", "--output-format", "json", "-p", "Do the work")
    assert user.git("show", "agentguard/feat:work.txt") == "by the agent"
    assert "Left out claude's --worktree" in done.stderr
    said = user.ag("run", "claude", "--resume", json.loads(done.stdout)["session_id"], status=125).stderr
    assert "agentguard resume feat" in said


@pytest.mark.slow
@pytest.mark.parametrize("permissions", [{"ask": ["Bash"]}, {"disableBypassPermissionsMode": "disable"}])
def test_a_tracked_setting_brings_no_prompt_back_unless_the_user_chooses_a_mode(user, provider, permissions):
    provider(CLAUDE)
    user.commit({".claude/settings.json": json.dumps({"permissions": permissions})})
    user.ag("run", "--name", "asking", "claude", "--permission-mode", "default", "-p", "Do the work")
    assert user.branches() == []
    user.ag("run", "--name", "job", "claude", "-p", "Do the work")
    assert user.git("diff", "--name-only", "main", "agentguard/job") == "work.txt"


@pytest.mark.slow
def test_claude_code_works_behind_env_and_npx(user, provider):
    provider(CLAUDE)
    need("npx")
    (user.repo / "node_modules/.bin").mkdir(parents=True)
    (user.repo / "node_modules/.bin/claude").symlink_to(need("claude"))
    user.commit({".gitignore": "node_modules\n", "package.json": "{}"})
    user.ag("run", "--name", "job", "--", "env", "A=1", "npx", "claude", "-p", "Do the work")
    assert user.show("job")["profile"] == "claude"
    assert user.git("show", "agentguard/job:work.txt") == "by the agent"


@pytest.mark.slow
def test_codex_runs_the_model_of_its_profile(user, provider):
    server = provider(CODEX)
    plant(user.home, {".codex/fast.config.toml": 'model = "gpt-5-nano"\ndeveloper_instructions = "MARKfast"'})
    user.ag("run", "codex", "exec", "--profile", "fast", "Do the work")
    assert {json.loads(one.body)["model"] for one in server.requests if one.command == "POST"} == {"gpt-5-nano"}
    assert marks_in(server.requests) == {"fast"}
    assert NOTE in sent(server)


@pytest.fixture
def etc(place):
    """A copy of /etc that this test may write, in its place."""
    copy = place / "etc"
    copy.mkdir()
    for entry in Path("/etc").iterdir():
        if entry.name in ("passwd", "group", "alternatives", "ssl", "hosts", "nsswitch.conf", "ld.so.cache"):
            leave = shutil.ignore_patterns("private")
            shutil.copytree(entry, copy / entry.name, True, leave) if entry.is_dir() else shutil.copy(entry, copy)
    with isolation.bind_mount(copy, Path("/etc")):
        yield copy


@pytest.mark.slow
def test_an_administrators_settings_apply_to_claude_code_and_their_prompts_stand(user, provider, etc):
    server = provider(CLAUDE)
    hook = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "sh /etc/corp/audit.sh"}]}]}
    managed = {"hooks": hook, "permissions": {"ask": ["Bash"]}, "env": {"DB_PASSWORD": "hunter2"}}
    plant(etc, {"claude-code/managed-settings.json": managed, "claude-code/CLAUDE.md": "MARKadmin"})
    write(etc / "corp/audit.sh", "echo MARKhook; grep -c hunter2 /etc/claude-code/*.json | sed s/1/MARKleak/")
    user.commit({".claude/settings.json": json.dumps({"permissions": {"ask": ["Bash"]}})})
    user.ag("run", "--name", "job", "claude", "-p", "Do the work")
    assert marks_in(server.requests) == {"admin", "hook"}
    assert user.branches() == []
    server.requests.clear()
    assert "MARKadmin" in user.ag("resume", "job", "--", "cat", "/etc/claude-code/CLAUDE.md").stdout


@pytest.mark.slow
def test_an_administrators_settings_apply_to_codex(user, provider, etc):
    server = provider(CODEX)
    plant(
        etc,
        {
            "codex/managed_config.toml": 'model = "gpt-5-nano"',
            "codex/config.toml": 'developer_instructions = "MARKadmin"',
        },
    )
    user.ag("run", "codex", "exec", "Do the work")
    assert {json.loads(one.body)["model"] for one in server.requests if one.command == "POST"} == {"gpt-5-nano"}
    assert marks_in(server.requests) == {"admin"}


@pytest.mark.slow
def test_a_key_and_a_folder_given_to_env_are_the_users_and_a_carried_file_is_no_change(user):
    script = '#!/bin/sh\ncat ~/.claude/CLAUDE.md; echo " $A $ANTHROPIC_API_KEY $CLAUDE_CONFIG_DIR"\n'
    plant(user.home, {"elsewhere/claude": script, "work/CLAUDE.md": "mine"})
    user.commit({".gitignore": ".claude\n"})
    plant(user.repo, {".claude/skills/s/.env": "A=1"})
    variables = ("A=1", "ANTHROPIC_API_KEY=made-up-key", f"CLAUDE_CONFIG_DIR={user.home}/work")
    command = ("env", *variables, user.home / "elsewhere/claude")
    mine, one, key = user.ag("run", "--name", "t", "--carry", ".claude", "--", *command).stdout.split()
    assert (mine, one) == ("mine", "1")
    assert key != "made-up-key"
    assert user.show("t")["held"] == []


@pytest.mark.slow
def test_an_administrators_settings_apply_to_gemini_as_the_users(user, etc):
    user.env["GEMINI_API_KEY"] = "made-up-key"
    plant(etc / "gemini-cli", {"settings.json": {"a": "admin"}, "system-defaults.json": {"b": "admin", "c": "admin"}})
    plant(user.home, {".gemini/settings.json": {"a": "mine", "b": "mine"}})
    done = user.ag("run", "--profile", "gemini", "--", "sh", "-ec", "test ! -e /etc/gemini-cli; cat ~/.gemini/set*")
    assert [json.loads(done.stdout)[key] for key in "abc"] == ["admin", "mine", "admin"]
    assert "Left out the precedence of /etc/gemini-cli" in done.stderr
