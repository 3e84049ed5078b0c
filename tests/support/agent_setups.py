"""A rich set-up for each agent. Every part has a word `MARKNAME` of its own, by which it is known in a request."""

import json
import re
import shutil

from agentguard.agents.path_mapping import slug

from support import isolation
from support.user import write


def marks_in(requests):
    return set(re.findall(r"MARK([a-z]+)", b"".join(request.body or b"" for request in requests).decode()))


def plant(root, files):
    for name, content in files.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        write(root / name, text, 0o755 if text[:2] == "#!" else None)


def skill(mark):
    return f"---\nname: s-{mark}\ndescription: Use for MARK{mark}\n---\nDo it.\n"


def _listed(mark):
    """A skill. Codex lists only its path, and the others its description."""
    return {f"MARK{mark}/SKILL.md": skill(mark)}


def _under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def _server(user):
    """An MCP server in two files, whose tool has a mark in its name."""
    source = (isolation.CHECKOUT / "tests/support/mcp_server.py").read_text()
    source = source.replace('"whereabouts"', "naming.NAME").replace("import json", "import json, naming")
    plant(user.home, {"mcp/server.py": source.partition("\n")[2], "mcp/naming.py": 'NAME = "MARKserver"'})
    return {"command": "python3", "args": [str(user.home / "mcp/server.py")]}


def _hook(event, mark):
    output = {"hookSpecificOutput": {"hookEventName": event, "additionalContext": f"MARK{mark}"}}
    return f"print({json.dumps(output)!r})\n"


def _hooks(event, command):
    return {event: [{"hooks": [{"type": "command", "command": command}]}]}


def _marketplace(user):
    about = {"name": "tidy", "version": "1.0.0"}
    plant(
        user.home / "market",
        {
            ".claude-plugin/marketplace.json": {
                "name": "market",
                "owner": {"name": "Ada"},
                "plugins": [{"name": "tidy", "source": "./tidy"}],
            },
            ".agents/plugins/marketplace.json": {
                "name": "market",
                "plugins": [{"name": "tidy", "source": {"source": "local", "path": "./tidy"}}],
            },
            "tidy/.claude-plugin/plugin.json": about,
            "tidy/.codex-plugin/plugin.json": about,
            **_under("tidy/skills", _listed("plugin")),
        },
    )
    return user.home / "market"


def _ignored(user, files, tracked):
    user.commit({".gitignore": "".join(f"/{name}\n" for name in files), **tracked})
    plant(user.repo, files)


def claude(user):
    settings = {
        "hooks": _hooks("UserPromptSubmit", "python3 ~/.claude/scripts/guard.py"),
        "env": {"ENABLE_TOOL_SEARCH": "false"},
    }
    plant(
        user.home,
        {
            ".claude/CLAUDE.md": "MARKuser\n@~/.claude/docs/git.md\n@../notes/style.md\n",
            ".claude/docs/git.md": "MARKimport\n@deeper.md\n",
            ".claude/docs/deeper.md": "MARKnested",
            "notes/style.md": "MARKelsewhere",
            "CLAUDE.md": "MARKabove",
            ".claude/rules/tests.md": "MARKrule",
            ".claude/commands/ship.md": "---\ndescription: MARKcommand\n---\nShip.\n",
            ".claude/scripts/guard.py": "import wording\n",
            ".claude/scripts/wording.py": _hook("UserPromptSubmit", "hook"),
            f".claude/projects/{slug(str(user.repo))}/memory/MEMORY.md": "MARKmemory\n",
            ".claude/settings.json": settings,
            ".claude.json": {"mcpServers": {"mine": _server(user)}},
            **_under(".claude/skills", _listed("skill")),
        },
    )
    local = {
        "CLAUDE.local.md": "MARKlocal",
        ".claude/settings.local.json": {"hooks": _hooks("SessionStart", '"$CLAUDE_PROJECT_DIR"/.claude/start.sh')},
        ".claude/start.sh": "#!/bin/sh\necho MARKlocalhook\n",
        **_under(".claude/skills", _listed("localskill")),
    }
    _ignored(user, local, {"CLAUDE.md": "MARKtracked"})
    plant(user.repo, {".claude/rules/new.md": "MARKuntracked"})
    user.call("claude", "plugin", "marketplace", "add", _marketplace(user))
    user.call("claude", "plugin", "install", "tidy@market")
    marks = "user import nested elsewhere above rule command hook memory skill server local localhook localskill"
    return {*marks.split(), "tracked", "untracked", "plugin"}


def codex(user):
    server = _server(user)
    config = f"""
        model = "gpt-5"
        developer_instructions = "MARKdeveloper"
        model_instructions_file = "../notes/model.txt"
        [mcp_servers.mine]
        command = "python3"
        args = {json.dumps(server["args"])}
        required = true
    """
    files = {".codex/AGENTS.md": "MARKuser", "notes/model.txt": "MARKmodel", ".codex/config.toml": config}
    plant(user.home, files | _under(".agents/skills", _listed("skill")))
    _ignored(user, {"AGENTS.override.md": "MARKlocal", **_under(".agents/skills", _listed("localskill"))}, {})
    user.call("codex", "plugin", "marketplace", "add", _marketplace(user))
    user.call("codex", "plugin", "add", "tidy@market")
    return {"user", "developer", "model", "skill", "server", "local", "localskill", "plugin"}


def gemini(user):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "context": {"fileName": ["GEMINI.md", "NOTES.md"]},
        "mcpServers": {"mine": _server(user)},
        "hooks": _hooks("BeforeAgent", "python3 ~/hooks/before.py"),
    }
    extension = {"name": "tidy", "version": "1.0.0", "contextFileName": "TIDY.md"}
    plant(
        user.home,
        {
            ".gemini/GEMINI.md": "MARKuser\n@./docs/git.md\n",
            ".gemini/docs/git.md": "MARKimport",
            ".gemini/settings.json": settings,
            ".gemini/projects.json": {"projects": {"/other/project": "project", str(user.repo): "project-1"}},
            ".gemini/tmp/project/memory/MEMORY.md": "MARKotherproject",
            ".gemini/tmp/project-1/memory/MEMORY.md": "MARKmemory",
            ".gemini/extensions/tidy/.gemini-extension-install.json": {"source": f"{user.home}/tidy", "type": "link"},
            "tidy/gemini-extension.json": extension,
            "tidy/TIDY.md": "MARKplugin",
            "hooks/before.py": _hook("BeforeAgent", "hook"),
            **_under(".gemini/skills", _listed("skill")),
        },
    )
    _ignored(user, {"NOTES.md": "MARKlocal", **_under(".gemini/skills", _listed("localskill"))}, {})
    return {"user", "import", "memory", "plugin", "hook", "skill", "server", "local", "localskill"}


def opencode(user):
    server = _server(user)
    plugin = "export const P = async () => ({'experimental.chat.system.transform': async (_, o) => {%s}})"
    config = {
        "instructions": ["~/notes/*.md"],
        "mcp": {"mine": {"type": "local", "command": [server["command"], *server["args"]]}},
        "agent": {"helper": {"mode": "subagent", "description": "{file:./prompts/helper.txt}"}},
    }
    plant(
        user.home,
        {
            ".config/opencode/AGENTS.md": "MARKuser",
            ".config/opencode/opencode.json": config,
            ".config/opencode/prompts/helper.txt": "MARKfile",
            ".config/opencode/plugins/mine.js": plugin % "o.system.push('MARKplugin')",
            ".config/opencode/.npmrc": "offline=true\n",
            "notes/style.md": "MARKimport",
            **_under(".agents/skills", _listed("skill")),
        },
    )
    _ignored(user, {"AGENTS.md": "MARKlocal", **_under(".agents/skills", _listed("localskill"))}, {})
    return {"user", "import", "file", "plugin", "skill", "server", "local", "localskill"}


def aider(user):
    config = f"read: [{user.home}/notes/conventions.txt, LOCAL.md]\n"
    plant(user.home, {".aider.conf.yml": config, "notes/conventions.txt": "MARKuser"})
    _ignored(user, {"LOCAL.md": "MARKlocal"}, {})
    return {"user", "local"}


def copilot(user):
    server = {**_server(user), "type": "local", "tools": ["*"]}
    plant(
        user.home,
        {
            ".copilot/copilot-instructions.md": "MARKuser",
            ".copilot/instructions/style.instructions.md": "MARKrule",
            ".copilot/mcp-config.json": {"mcpServers": {"mine": server}},
            **_under(".copilot/skills", _listed("skill")),
        },
    )
    _ignored(user, {"AGENTS.md": "MARKlocal", **_under(".github/skills", _listed("localskill"))}, {})
    user.call("copilot", "plugin", "install", _marketplace(user) / "tidy", env={"COPILOT_OFFLINE": "true"})
    shutil.rmtree(user.home / "market")
    return {"user", "rule", "skill", "server", "local", "localskill", "plugin"}


SET_UP = {function.__name__: function for function in (claude, codex, gemini, opencode, aider, copilot)}


def bare(user, agent, server, prompt):
    """Run the agent outside agentguard, with a server that speaks plain HTTP as its model."""
    url = f"http://{server.address}"
    provider = f'model_providers.p={{name="p",base_url="{url}/v1",env_key="OPENAI_API_KEY"}}'
    env, flags = {
        "claude": ({"ANTHROPIC_BASE_URL": url, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}, []),
        "codex": ({}, ["--yolo", "-c", "model_provider=p", "-c", provider]),
        "gemini": ({"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_CLI_TRUST_WORKSPACE": "true"}, ["--yolo"]),
        "opencode": ({"ANTHROPIC_BASE_URL": f"{url}/v1", "OPENCODE_DISABLE_MODELS_FETCH": "1"}, ["--auto=true"]),
        "aider": (
            {"OPENAI_API_BASE": f"{url}/v1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
            ["--yes-always", "--no-check-update", "--no-analytics", "--no-gitignore", "--dry-run"],
        ),
        "copilot": ({"COPILOT_PROVIDER_BASE_URL": f"{url}/v1", "COPILOT_OFFLINE": "true"}, ["--allow-all"]),
    }[agent.command]
    return user.call(*agent.start, *flags, *agent.one_shot, prompt, env=env)
