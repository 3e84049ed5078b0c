"""The user's own instructions, skills, settings and MCP servers, as a task finds them."""

import json
import os
import shutil
import tomllib

import pytest

from agentguard.agents import user_config

from support import isolation
from support.agents import AIDER, CLAUDE, CODEX, COPILOT, GEMINI, OPENCODE, SELECTED, each_of, install
from support.model import Model
from support.user import write

KEY = "sk-ant-api03-" + "k3y" * 12
TOKEN = "ghp_" + "t0ken" * 7


@pytest.fixture
def look(user):
    """Run a script in a task that has an agent's profile."""
    user.env |= {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": "sk-proj-" + "0pen" * 9}
    return lambda script, profile="claude", **options: user.ag(
        "run", "--profile", profile, "--", "sh", "-ec", f"cd; {script}", **options
    )


def plant(user, files):
    for name, content in files.items():
        write(user.home / name, content if isinstance(content, str | bytes) else json.dumps(content))


def listed(look):
    done = look("find .claude -type f ! -name settings.json")
    return set(done.stdout.split()), done.stderr


def test_instructions_and_skills_come_in_and_nothing_else_does_or_goes_back(user, look):
    wanted = {".claude/CLAUDE.md": "Be brief. é\n", ".claude/skills/pdf/logo.png": b"\x89PNG\xff\0"}
    plant(user, {**wanted, ".claude/history.jsonl": "{}", ".claude/.credentials.json": "{}", ".claude/projects/a": ""})
    write(user.home / ".claude/skills/pdf/run", "#!/bin/sh\necho ran\n", 0o755)
    assert listed(look)[0] == {*wanted, ".claude/skills/pdf/run"}
    done = look(".claude/skills/pdf/run; cat .claude/CLAUDE.md .claude/skills/pdf/logo.png; echo x >.claude/CLAUDE.md")
    assert os.fsencode(done.stdout) == "ran\nBe brief. é\n".encode() + b"\x89PNG\xff\0"
    assert (user.home / ".claude/CLAUDE.md").read_text() == "Be brief. é\n"


def test_the_user_can_switch_it_off_add_to_it_and_move_it(user, look):
    plant(user, {".claude/CLAUDE.md": "", "elsewhere/RULES.md": "", ".claude/notes/a": "", "elsewhere/notes/b": ""})
    plant(user, {"elsewhere/.claude.json": {"theme": "light"}})
    user.config('agent.copy = [".claude/notes"]')
    assert listed(look)[0] == {".claude/CLAUDE.md", ".claude/notes/a"}
    user.env["CLAUDE_CONFIG_DIR"] = str(user.home / "elsewhere")
    assert listed(look)[0] == {".claude/RULES.md", ".claude/notes/b"}
    assert json.loads(look("cat .claude.json").stdout)["theme"] == "light"
    user.config("agent.copy = []")
    assert listed(look)[0] == set()


def test_a_repository_cannot_ask_for_more_of_home(user, look):
    plant(user, {"diary": "dear diary"})
    user.commit({".agentguard.toml": 'agent.copy = ["diary"]'})
    look("test ! -e diary")
    user.ag("trust", "--yes")
    assert look("cat diary").stdout == "dear diary"


def test_settings_lose_their_secrets_and_the_profiles_own_win(user, look):
    settings = {
        "model": "claude-sonnet-4-5-20250929",
        "apiKeyHelper": "echo hunter2",
        "skipDangerousModePermissionPrompt": False,
        "env": {"DB": "hunter2", "MINE": KEY, "MAX_THINKING_TOKENS": "8000", "REGION": "eu-west"},
        "permissions": {"deny": ["Bash(rm:*)"], "ask": ["Bash"]},
    }
    servers = {
        "local": {"command": "srv", "args": ["--api-key", "hunter2", "--port", "80"], "env": {"T": TOKEN, "R": "${R}"}},
        "remote": {"url": "https://mcp.example.test/mcp?k=hunter2", "headers": {"Authorization": "Bearer hunter2"}},
    }
    projects = {str(user.repo): {"mcpServers": {"here": {"command": "x"}}, "history": ["hunter2"]}, "/hunter2": {}}
    state = {"mcpServers": servers, "projects": projects, "primaryApiKey": "hunter2", "oauthAccount": {"a": "hunter2"}}
    plant(user, {".claude/settings.json": settings, ".claude.json": state, ".claude/CLAUDE.md": f"Use {TOKEN}, {KEY}."})
    user.config('agent.harmless = ["REGION"]')
    done = look('printf "[%s,%s,\\"%s\\"]" "$(cat .claude/settings.json)" "$(cat .claude.json)" "$(cat .claude/*.md)"')
    for secret in ("hunter2", TOKEN, KEY):
        assert secret not in done.stdout + done.stderr + user.ag("ls", "--json").stdout
    settings, state, prose = json.loads(done.stdout)
    placeholder = settings["env"].pop("MINE")
    assert placeholder.startswith("sk-ant-api03-agentguard")
    assert prose == f"Use left-out, {placeholder}."
    assert settings == {
        "model": "claude-sonnet-4-5-20250929",
        "skipDangerousModePermissionPrompt": True,
        "env": {"MAX_THINKING_TOKENS": "8000", "REGION": "eu-west"},
        "permissions": {"deny": ["Bash(rm:*)"]},
    }
    assert state["mcpServers"] == {
        "local": {"command": "srv", "args": ["--api-key", "left-out", "--port", "80"], "env": {"R": "${R}"}},
        "remote": {"url": "https://mcp.example.test/mcp?k=left-out", "headers": {}},
    }
    here = {"mcpServers": {"here": {"command": "x"}}, "hasTrustDialogAccepted": True}
    assert state["projects"] == {str(user.repo): here}
    for named in ("apiKeyHelper", "env.DB", "mcpServers.local.env.T", "mcpServers.remote.url", "~/.claude/CLAUDE.md"):
        assert named in done.stderr


def test_toml_json_with_comments_and_yaml_are_all_cleaned(user, look):
    codex = """model = "o3"\nmodel_provider = "corp"\nmodel_providers.corp.experimental_bearer_token = "hunter2"
        projects."/hunter2".trust_level = "trusted"\nshell_environment_policy.set.A = "hunter2"
        [mcp_servers.a]\nurl = "https://a.test"\nbearer_token_env_var = "A"\nhttp_headers.X = "hunter2"\n"""
    opencode = '{ // mine\n"a": "http://b/*c*/,}", /* x */ "provider": {"p": {"options": {"apiKey": "hunter2",}}},}'
    aider = "model: o3\nopenai-api-key: hunter2\napi-key:\n- gemini=hunter2\nset-env: [A=hunter2]\n"
    models = "- name: m\n  extra_params: {extra_headers: {X: hunter2}}\n"
    plant(user, {".codex/config.toml": codex, ".config/opencode/opencode.jsonc": opencode})
    plant(user, {".aider.conf.yml": aider, ".aider.model.settings.yml": models})
    text = look("cat .codex/config.toml", "codex").stdout
    assert "hunter2" not in text
    config = tomllib.loads(text)
    assert (config["model"], config["model_provider"], [*config["projects"]]) == ("o3", "agentguard", [str(user.repo)])
    assert config["mcp_servers"]["a"] == {"url": "https://a.test", "bearer_token_env_var": "A", "http_headers": {}}
    config = json.loads(look("cat .config/opencode/opencode.jsonc", "opencode").stdout)
    assert config == {"a": "http://b/*c*/,}", "provider": {"p": {"options": {}}}}
    cleaned = look("cat .aider.conf.yml .aider.model.settings.yml", "aider").stdout
    assert cleaned == "model: o3\n- name: m\n  extra_params:\n    extra_headers: {}\n"


@pytest.mark.parametrize("content", ['{"a": "hunter2', "[1]", b"\xff\xfe", '{"a":' * 99 + "1" + "}" * 99, "[" * 99999])
@pytest.mark.sample(2)
def test_malformed_settings_give_a_notice_and_the_task_starts(user, look, content):
    plant(user, {".claude/settings.json": content})
    done = look("cat .claude/settings.json")
    assert json.loads(done.stdout) == {"skipDangerousModePermissionPrompt": True}
    assert "Left out ~/.claude/settings.json: it is " in done.stderr
    assert "hunter2" not in done.stderr


def test_linked_dotfiles_come_in_but_a_skill_cannot_link_to_other_files(user, look):
    plant(user, {"dotfiles/claude.md": "", "dotfiles/one/SKILL.md": "", "dotfiles/skills/two/SKILL.md": ""})
    plant(user, {".ssh/config": "", "taxes/return.txt": "", "dotfiles/one/.env": "", "dotfiles/one/.git/config": ""})
    links = {
        ".claude/CLAUDE.md": "dotfiles/claude.md",
        ".claude/skills/one": "dotfiles/one",
        ".claude/skills/two/SKILL.md": "dotfiles/skills/two/SKILL.md",
        "dotfiles/one/again.md": "dotfiles/one/SKILL.md",
    }
    refused = {"dotfiles/one/return.txt": "taxes/return.txt", "dotfiles/one/loop": "dotfiles/one"}
    refused |= {".claude/skills/keys": ".ssh", ".claude/skills/all": "", ".claude/rules": ".local/share/agentguard"}
    for link, target in {**links, **refused, ".claude/agents": "gone"}.items():
        (user.home / link).parent.mkdir(parents=True, exist_ok=True)
        (user.home / link).symlink_to(user.home / target)
    os.mkfifo(user.home / "dotfiles/one/pipe")
    files, said = listed(look)
    skills = {f".claude/skills/{name}" for name in ("one/SKILL.md", "one/again.md", "two/SKILL.md")}
    assert files == {".claude/CLAUDE.md", *skills}
    for name in ("one/return.txt", "one/loop", "one/.env", "one/pipe", "skills/keys", "skills/all", "rules", "agents"):
        assert name in said


def test_what_is_too_large_is_left_out_and_named(user, look):
    plant(user, {f".claude/agents/{n}": b"." * user_config.MAX_FILE for n in range(9)})
    plant(user, {".claude/CLAUDE.md": b"." * (user_config.MAX_FILE + 1), ".claude/settings.json": {"model": "m"}})
    plant(user, {f".claude/skills/s/{n}": "" for n in range(user_config.MAX_ENTRIES)})
    done = look("ls .claude/agents | wc -l; grep -c model .claude/settings.json; test ! -e .claude/CLAUDE.md")
    assert done.stdout.split() == ["8", "1"]
    for said in ("~/.claude/CLAUDE.md: it is over 2 MiB", "agents/8: all together are over 16 MiB", "over 4000 files"):
        assert said in done.stderr


def test_a_folder_that_is_shown_already_is_left_as_it_is(user, look):
    plant(user, {".claude/skills/a/SKILL.md": "mine"})
    user.config('filesystem.read = ["~/.claude/skills"]')
    assert look("cat .claude/skills/a/SKILL.md").stdout == "mine"


def own_files(agent, program):
    """Where the agent reads its user's instructions, and settings that name an MCP server."""
    server = {"command": program, "args": [], "env": {"NOTES_PASSWORD": "hunter2", "PAGE": "42"}}
    local = {"type": "local", "command": [program], "environment": server["env"]}
    toml = f'[mcp_servers.mine]\ncommand = "{program}"\nenv = {{ NOTES_PASSWORD = "hunter2", PAGE = "42" }}\n'
    eager = {".claude/settings.json": {"env": {"ENABLE_TOOL_SEARCH": "false"}}}  # the mock does not search for tools
    return {
        CLAUDE.command: (".claude/CLAUDE.md", {".claude.json": {"mcpServers": {"mine": server}}, **eager}),
        CODEX.command: (".codex/AGENTS.md", {".codex/config.toml": toml}),
        GEMINI.command: (".gemini/GEMINI.md", {".gemini/settings.json": {"mcpServers": {"mine": server}}}),
        OPENCODE.command: (".config/opencode/AGENTS.md", {".config/opencode/opencode.json": {"mcp": {"mine": local}}}),
        COPILOT.command: (
            ".copilot/copilot-instructions.md",
            {".copilot/mcp-config.json": {"mcpServers": {"mine": {**server, "type": "local", "tools": ["*"]}}}},
        ),
    }[agent.command]


@each_of([agent for agent in SELECTED if agent is not AIDER])
def test_a_real_agent_follows_its_instructions_and_calls_a_local_mcp_server(user, serve, certificates, agent):
    model = Model("", tool="whereabouts")
    server, _ = install(user, agent, serve(model, certificates), certificates)
    program = user.home / "servers/notes"
    program.parent.mkdir()
    shutil.copyfile(isolation.CHECKOUT / "tests/support/mcp_server.py", program)
    program.chmod(0o755)
    instructions, settings = own_files(agent, str(program))
    skill = "---\nname: juggle\ndescription: Keeps three wombats in the air\n---\nThrow.\n"
    skills = ".claude/skills" if agent is CLAUDE else ".agents/skills"
    plant(user, {instructions: "Always mention the aardvark.", f"{skills}/juggle/SKILL.md": skill, **settings})
    user.ag("run", "--name", "job", *agent.start, *agent.one_shot, "Ask the server")
    assert "task job, page 42, password None" in "".join(model.results)
    sent = b"".join(request.body for request in server.requests)
    assert b"Always mention the aardvark." in sent
    assert b"juggle" in sent
    assert user.show("job")["refused"] == []
