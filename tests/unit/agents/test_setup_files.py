"""What an agent's files bring in with them, and what they never do."""

import json
import os

import pytest

from agentguard.agents import home, inventory
from agentguard.agents.path_mapping import PathMapping, slug
from agentguard.git.repository import discover
from agentguard.policy.load import load

from support.agent_setups import plant
from support.user import User

CANARY = "canary4f9c2e71d08b"


@pytest.fixture
def ada(place):
    """A HOME with a folder for a repository."""
    (place / "home/project").mkdir(parents=True)
    return place / "home"


def build(ada, *argv, ignored=(), agent="claude", **variables):
    env, repo = {"HOME": str(ada), **variables}, str(ada / "project")
    places = PathMapping(load(env, None, agent, None, {}).policy.agent, env, repo=repo, cwd=repo, ignored=ignored)
    return home.build(places, {}, [agent, *argv])


def everything(seed):
    return repr((seed.files, seed.project, seed.system, seed.programs, seed.shown, seed.left_out))


def hook(command):
    return {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": command}]}]}}


def why(seed):
    return {one.what: one.why for one in seed.left_out}


@pytest.mark.parametrize(
    "command",
    [
        "python3 ~/my-hooks/run.py",
        'uv run "$HOME/my-hooks/run.py" --fast',
        "bash -c 'cd /tmp && python3 ${HOME}/my-hooks/run.py|cat' >> ~/log.md",
        "cd ~/my-hooks && python3 run.py",
        "python3 ${HOOKS:-$HOME/my-hooks}/run.py",
        "runner --script=~/my-hooks/run.py",
    ],
)
def test_a_hooks_script_comes_with_what_it_loads_and_nothing_else_beside_it(ada, command):
    wanted = {"run.py": "from lib.words import x\nopen('rules.json')", "lib/__init__.py": "", "lib/words.py": ""}
    wanted["rules.json"] = {"deny": ["rm"], "password": CANARY}
    plant(ada / "my-hooks", {**wanted, "backup.sh": CANARY, "lib/other.py": CANARY})
    plant(ada, {".claude/settings.json": hook(command), "log.md": CANARY})
    seed = build(ada)
    assert {name.removeprefix("my-hooks/") for name in seed.files if name.startswith("my-hooks/")} == set(wanted)
    assert CANARY not in everything(seed)


def test_a_servers_package_comes_with_its_code_and_its_installed_packages(ada):
    servers = {
        "js": {"command": "node", "args": [f"{ada}/js server/dist/index.js"]},
        "py": {"command": "uv", "args": ["--directory", f"{ada}/py", "run", "weather"], "env": {"DATA": "/srv/data"}},
        "files": {"command": "npx", "args": ["server-filesystem", f"{ada}/taxes"]},
        "off": {"command": f"{ada}/taxes/sum.py", "disabled": True},
    }
    code = {"js server/dist/index.js": "require('../lib/a')", "js server/lib/a.js": "", "js server/package.json": "{}"}
    code |= {"py/pyproject.toml": "", "py/src/weather/main.py": ""}
    plant(ada, {".claude.json": {"mcpServers": servers}, **code, "js server/node_modules/x/index.js": ""})
    plant(ada, {"py/.env": CANARY, "py/data.csv": CANARY, "taxes/sum.py": CANARY})
    seed = build(ada)
    assert set(seed.files) == {*code, ".claude.json", ".claude/settings.json"}
    assert seed.shown == [f"{ada}/js server/node_modules"]
    assert json.loads(seed.files[".claude.json"])["mcpServers"]["py"]["env"] == {"DATA": "/srv/data"}
    assert [(one.what, one.fix) for one in seed.left_out] == [("~/taxes", "--read ~/taxes")]


@pytest.mark.parametrize("name", [".claude/hooks/guard.sh", ".claude/scripts/guard.sh", "bin/guard.sh"])
@pytest.mark.parametrize("secret", [".ssh/id_work", ".aws/credentials", "private/bank", ".secrets.sh"])
def test_a_hooks_link_brings_a_script_and_never_a_secret(ada, name, secret):
    plant(ada, {".claude/settings.json": hook(f"sh ~/{name}"), "dotfiles/real.sh": CANARY, secret: CANARY})
    (link := ada / name).parent.mkdir(exist_ok=True)
    link.symlink_to(ada / "dotfiles/real.sh")
    assert build(ada).files[name] == CANARY
    link.unlink()
    link.symlink_to(ada / secret)
    assert CANARY not in everything(seed := build(ada))
    assert f"~/{name}" in why(seed)


def test_no_other_way_of_naming_a_secret_brings_it(ada):
    secrets = (".netrc", ".config/gh/hosts.yml", "work/.env", "work/api.token", "work/key.txt", ".claude/history.jsonl")
    secrets += (".claude/api_key.txt", ".claude/bot", ".secrets/work.sh")
    command = " ".join(("cat", *(f"~/{name}" for name in (*secrets, "hard.sh", "vars.sh"))))
    plant(ada, {**dict.fromkeys(secrets, CANARY), ".claude/settings.json": hook(command)})
    plant(
        ada, {"vars.sh": f"export JIRA_TOKEN={CANARY}\n", ".claude/CLAUDE.md": "@~/.netrc\n`@~/a.md`", "a.md": CANARY}
    )
    os.link(ada / ".netrc", ada / "hard.sh")
    seed = build(ada)
    assert CANARY not in everything(seed)
    assert seed.files["vars.sh"] == "export JIRA_TOKEN=left-out\n"
    assert set(why(seed)) >= {f"~/{name}" for name in secrets}


@pytest.mark.parametrize(
    "files",
    [
        {"CLAUDE.md": "@~/diary.md"},
        {"CLAUDE.md": "@docs/a.md", "docs/a.md": "@../../diary.md"},
        {".claude/settings.json": hook("cat ~/diary.md")},
        {".mcp.json": {"mcpServers": {"a": {"command": "cat", "args": ["${HOME}/diary.md"]}}}},
        {".claude/rules/a.md": None},
    ],
)
def test_only_the_users_own_files_bring_anything_from_outside_the_repository(ada, files):
    plant(ada, {"diary.md": CANARY})
    plant(ada / "project", {name: content for name, content in files.items() if content})
    for name in (name for name, content in files.items() if not content):
        (ada / "project" / name).parent.mkdir(parents=True)
        (ada / "project" / name).symlink_to(ada / "diary.md")
    assert CANARY in everything(build(ada, ignored=list(files)))
    assert CANARY not in everything(seed := build(ada))
    assert [(one.what, one.fix) for one in seed.left_out] == [("~/diary.md", "--read ~/diary.md")]


def test_an_ignored_file_that_a_committed_one_brings_is_not_the_users_own(ada):
    plant(ada, {"diary.md": CANARY, "project/CLAUDE.md": "@vendor/a.md", "project/vendor/a.md": "@~/diary.md"})
    assert "vendor/a.md" in (seed := build(ada, ignored=["vendor"])).project
    assert CANARY not in everything(seed)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def test_a_committed_file_is_not_the_users_own_behind_an_ignored_link(ada):
    plant(ada, {"diary.md": CANARY, "project/AGENTS.md": "@~/diary.md", "dotfiles/own.md": "@~/diary.md"})
    link(own := ada / "project/CLAUDE.md", ada / "dotfiles/own.md")
    assert CANARY in everything(build(ada, ignored=["CLAUDE.md"]))
    own.unlink()
    link(own, "AGENTS.md")
    seed = build(ada, ignored=["CLAUDE.md"])
    assert seed.project["CLAUDE.md"] == "@~/diary.md"
    assert CANARY not in everything(seed)


@pytest.mark.parametrize("word", ["way/../vendor/a.md", "vendor/linked/diary.md", "vendor/folder.md"])
def test_an_ignored_folder_is_no_way_out_for_a_committed_import(ada, word):
    plant(ada, {"other/diary.md": CANARY, "project/CLAUDE.md": f"@{word} @vendor/b.md", "project/vendor/b.md": "b"})
    plant(ada / "project", {"docs/deep/x": "", "vendor/folder.md/data": CANARY})
    plant(ada / "project", {"opencode.json": {"instructions": [word, "vendor/b.md"]}})
    link(ada / "project/way", "docs/deep")
    link(ada / "project/docs/vendor/a.md", ada / "other/diary.md")
    link(ada / "project/vendor/linked", ada / "other")
    for agent in ("claude", "opencode"):
        assert "vendor/b.md" in (seed := build(ada, ignored=["vendor"], agent=agent)).project
        assert CANARY not in everything(seed)


def test_the_links_of_a_repository_around_this_one_are_not_followed(ada):
    plant(ada, {"diary/a.md": CANARY, "outer/project/x": "", "outer/.claude/rules/plain.md": "plain"})
    link(ada / "outer/.claude/rules/more", ada / "diary")
    env, repo = {"HOME": str(ada)}, str(ada / "outer/project")
    places = PathMapping(load(env, None, "claude", None, {}).policy.agent, env, repo=repo, cwd=repo)
    assert CANARY in everything(home.build(places, {}))
    (ada / "outer/.git").mkdir()
    assert (seed := home.build(places, {}, uncommitted=False)).files["outer/.claude/rules/plain.md"] == "plain"
    assert CANARY not in everything(seed)


@pytest.mark.parametrize("name", ["sub/local_settings.py", "clone/local_settings.py", ".git/hooks/deploy.sh"])
def test_committed_settings_bring_no_script_of_which_git_cannot_say_that_it_is_ignored(ada, name):
    plant(ada / "project", {name: CANARY, "sub/.git": "", "clone/.git/HEAD": "", ".claude/settings.json": hook(name)})
    assert CANARY in everything(build(ada, ignored=[".claude/settings.json"]))
    assert CANARY not in everything(build(ada))


def test_a_plugins_link_stays_in_it(ada):
    plant(ada, {"diary/a.md": CANARY, "dotfiles/x/real/a.md": "inner"})
    link(ada / ".gemini/extensions/x", ada / "dotfiles/x")
    link(ada / "dotfiles/x/in", "real")
    link(ada / "dotfiles/x/out", ada / "diary")
    assert (seed := build(ada, agent="gemini")).files[".gemini/extensions/x/in/a.md"] == "inner"
    assert CANARY not in everything(seed)
    assert why(seed)["~/.gemini/extensions/x/out"] == "it is a link out of its folder"


def test_committed_settings_name_only_markdown_as_instructions(ada):
    settings = {".gemini/settings.json": {"context": {"fileName": ["logins.txt", "*.txt", "TEAM.md"]}}}
    plant(ada / "project", {**settings, "logins.txt": CANARY, "TEAM.md": "team"})
    assert CANARY in everything(build(ada, agent="gemini", ignored=[*settings, "logins.txt", "TEAM.md"]))
    assert (seed := build(ada, agent="gemini", ignored=["logins.txt", "TEAM.md"])).project["TEAM.md"] == "team"
    assert CANARY not in everything(seed)


def test_the_search_for_a_settings_pattern_ends_and_stays_in_the_repository(ada):
    patterns = ["**/RULES.md", "*/" * 30 + "none", "~/**/*.md"]
    plant(ada, {f"{CANARY}.md": "", "project/opencode.json": {"instructions": patterns}})
    plant(ada / "project", {"RULES.md": "top", "a/b/RULES.md": "deep", "node_modules/x/RULES.md": CANARY})
    for name in ("one", "two"):
        link(ada / "project" / name, ".")
    seed = build(ada, agent="opencode", ignored=["node_modules"])
    assert set(seed.project) == {"opencode.json", "RULES.md", "a/b/RULES.md"}
    assert {f"the rest of {patterns[1]}", patterns[2]} <= set(why(seed))
    assert CANARY not in everything(seed)


def test_linked_settings_are_redacted_whatever_their_name(ada):
    plant(ada, {"dotfiles/claude-state.json": {"theme": "light", "primaryApiKey": CANARY}})
    (ada / ".claude.json").symlink_to(ada / "dotfiles/claude-state.json")
    assert json.loads((seed := build(ada)).files[".claude.json"])["theme"] == "light"
    assert CANARY not in everything(seed)


def test_a_skill_brings_the_agents_own_scripts_and_no_other_file(ada):
    text = "Run ~/.claude/scripts/a.sh.\n@~/diary.md ~/diary.md ~/.claude/shell-snapshots/a.sh"
    plant(ada, {".claude/skills/s/SKILL.md": text, ".claude/scripts/a.sh": "", "diary.md": CANARY})
    plant(ada, {".claude/shell-snapshots/a.sh": CANARY})
    assert ".claude/scripts/a.sh" in (seed := build(ada)).files
    assert CANARY not in everything(seed)


def test_a_moved_folder_a_linked_file_and_files_outside_home_all_arrive(ada, place):
    plant(place, {"opt/rules.md": "rules", "opt/extra.json": {"env": {"DB": CANARY}}})
    plant(ada, {"moved/settings.json": hook("$CLAUDE_CONFIG_DIR/bin/a.sh"), "moved/bin/a.sh": "#!/bin/sh"})
    plant(ada, {"dotfiles/ai.md": f"\ufeff@more.md\r\n@{place}/opt/rules.md\r\n", "dotfiles/more.md": "more"})
    (ada / "moved/CLAUDE.md").symlink_to(ada / "dotfiles/ai.md")
    seed = build(ada, "--settings", f"{place}/opt/extra.json", CLAUDE_CONFIG_DIR=f"{ada}/moved")
    assert f"{ada}/.claude/bin/a.sh" in seed.files[".claude/settings.json"]
    assert (seed.executable, seed.files[".claude/more.md"]) == ([".claude/bin/a.sh"], "more")
    assert seed.system[f"{place}/opt/rules.md"] == "rules"
    assert json.loads(seed.system[f"{place}/opt/extra.json"]) == {"env": {}}


def test_further_directories_are_named_with_the_flag_that_shows_them(ada):
    plant(
        ada,
        {
            "lib/CLAUDE.md": "",
            "docs/a": "",
            ".claude/settings.json": {"permissions": {"additionalDirectories": ["../docs"]}},
        },
    )
    assert {one.fix for one in build(ada, "--add-dir", "../lib").left_out} == {"--read ~/lib", "--read ~/docs"}


def test_codexs_hooks_stay_trusted(ada):
    state = f'[hooks.state."{ada}/.codex/hooks.json:stop:0:0"]\ntrusted_hash = "sha256:{"a1" * 32}"\n'
    plant(ada, {".codex/config.toml": state, ".codex/hooks.json": hook("sh ~/.codex/stop.sh"), ".codex/stop.sh": ""})
    assert state in (seed := build(ada, agent="codex")).files[".codex/config.toml"]
    assert ".codex/stop.sh" in seed.files


def test_ignored_instructions_come_from_any_folder_of_the_project(ada):
    files = {"CLAUDE.local.md": "a", "web/CLAUDE.local.md": "b", "api/.claude/skills/s/SKILL.md": "c"}
    plant(ada / "project", {**files, ".claude/worktrees/w/CLAUDE.md": "", "build/CLAUDE.md": ""})
    ignored = ["CLAUDE.local.md", "web/CLAUDE.local.md", "api/.claude", ".claude", "build"]
    assert build(ada, ignored=ignored).project == files


def test_only_this_projects_enabled_plugins_come_and_a_missing_one_is_named(ada):
    root = f"{ada}/.claude/plugins"
    installed = {f"{name}@m": [{"installPath": f"{root}/cache/m/{name}/1"}] for name in ("on", "off")}
    installed["on@m"].append({"installPath": f"{root}/cache/m/off/1", "projectPath": f"/{CANARY}"})
    market = {"source": {"source": "git", "url": f"https://ada:{CANARY}@git.test/m"}, "installLocation": f"{root}/m"}
    plant(ada, {".claude/settings.json": {"enabledPlugins": {"on@m": True, "off@m": False, "gone@m": True}}})
    plant(
        ada / ".claude/plugins",
        {
            "installed_plugins.json": {"version": 2, "plugins": installed},
            "known_marketplaces.json": {"m": market},
            "m/.claude-plugin/marketplace.json": {"plugins": []},
            "cache/m/on/1/.mcp.json": {"s": {"command": "s", "env": {"KEY": CANARY}}},
            "cache/m/on/1/.env": CANARY,
            "cache/m/off/1/a.md": CANARY,
        },
    )
    seed = build(ada)
    assert seed.plugins == ["on@m"]
    assert ".claude/plugins/cache/m/on/1/.mcp.json" in seed.files
    assert CANARY not in everything(seed)
    assert why(seed)["the plugin gone@m"] == "it is not installed"


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini", "opencode", "aider", "copilot"])
@pytest.mark.parametrize(
    "odd", [None, 1, "a\0/b.py", "\ud800/*", "'", "*/**/[", [[], {}], {"a@b": [1], "command": ["\0/", 2]}]
)
def test_settings_of_any_shape_do_not_stop_a_start(ada, agent, odd):
    keys = "hooks enabledPlugins plugins plugin instructions read installedPlugins autoMemoryDirectory mcpServers"
    document = dict.fromkeys([*keys.split(), "projects", "context", "command", "skillDirectories"], odd)
    names = ".claude/settings.json .claude/plugins/installed_plugins.json .gemini/settings.json .gemini/projects.json"
    names += " .config/opencode/opencode.json .aider.conf.yml .copilot/settings.json .copilot/config.json"
    plant(ada, dict.fromkeys(names.split(), document))
    assert home.NOTE_FILE in build(ada, agent=agent).system


def test_the_inventory_names_what_would_arrive(place):
    user = User(place)
    user.commit({".gitignore": "CLAUDE.local.md\n"})
    memory = f".claude/projects/{slug(str(user.repo))}/memory/MEMORY.md"
    plant(user.home, {".claude/settings.json": hook("true") | {"apiKeyHelper": "x"}, memory: ""})
    plant(user.repo, {"CLAUDE.local.md": "", ".mcp.json": {"mcpServers": {"notes": {"command": "notes"}}}})
    policy = load(user.env, None, "claude", None, {}).policy
    found = inventory.take(policy, user.env, discover(str(user.repo), user.env, 0o022, None))
    parts = {part[:2] for part in found.arrives if part.kind != "settings"}
    assert parts == {
        ("instructions", "CLAUDE.local.md"),
        ("memory", f"~/{memory}"),
        ("hook", "Stop: true"),
        ("MCP server", "notes"),
    }
    assert [one.what for one in found.left_out] == ["apiKeyHelper in ~/.claude/settings.json"]
