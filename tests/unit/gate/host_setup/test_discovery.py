"""Find what the host's configuration runs or loads in a repository."""

import pytest

from agentguard.gate.host_setup.discovery import HostSetup
from agentguard.gate.protected_paths import Patterns
from agentguard.git.repository import read_config, user_git
from agentguard.policy.schema import Policy

from support.user import write


@pytest.mark.parametrize(
    ("folder", "held", "passing"),
    [("", ".config/x/y", "notes/a"), (".claude", "hooks/a", None), (".codex/worktrees/1/p", None, "src/a")],
)
def test_where_the_repository_is_decides_what_is_configuration(user, folder, held, passing):
    root = user.home / folder
    user.git("init", root)
    git = user_git(user.env, str(root), 0o022)
    rules = Patterns(HostSetup(git, f"{root}/.git", user.env).ask_all(read_config(git), Policy()).rules)
    assert [path for path in (held, passing) if path and rules.reason(path)] == ([held] if held else [])


def held_among(user, names, **env):
    git = user_git(user.env, str(user.repo), 0o022)
    found = HostSetup(git, f"{user.repo}/.git", user.env | env).ask_all(read_config(git), Policy())
    return list(filter(Patterns(found.rules).reason, names))


def hook_runs(user, command):
    write(user.repo / ".git/hooks/pre-commit", f"#!/bin/sh\n{command}\n", 0o755)


@pytest.mark.parametrize("name", ["KUBECONFIG", "XDG_CONFIG_DIRS", "NODE_PATH"])
def test_an_empty_entry_that_its_reader_skips_is_not_the_repository(user, name):
    assert held_among(user, ["README", "index.js", "named"], **{name: ":/elsewhere:named"}) == ["named"]


def test_an_empty_hooks_path_is_not_the_repository(user):
    user.git("config", "core.hooksPath", "")
    assert not held_among(user, ["README"])


@pytest.mark.parametrize(
    "text", ['source "$plugins/$name"', 'load() { . "$HOME/$1"; }', 'alias p="cd ~/project"\nalias s="node src"']
)
def test_a_start_up_file_that_runs_nothing_of_the_repository_holds_nothing(user, text):
    write(user.home / ".zshrc", text)
    assert not held_among(user, ["README", "src/app.py"])


@pytest.mark.parametrize(
    ("command", "held"),
    [
        ("uv run python -m tool", "tool.py"),
        ("uv run -m tool", "tool.py"),
        ("uv run --with x ci/a.py", "ci/a.py"),
        ("bash -euo pipefail ci/a", "ci/a"),
        ("bash < ci/a", "ci/a"),
        ("env -u X ci/a", "ci/a"),
        ("xargs -I {} ci/a {}", "ci/a"),
        ("flock lock ci/a", "ci/a"),
        ("make lint", "ci/format"),
        ("make lint", "rules.mk"),
        ("make -C ci", "ci/Makefile"),
        ("cd src && npm test", "src/package.json"),
        ("npx lint-staged", "package.json"),
        ("npx lint-staged", "ci/staged.js"),
    ],
)
def test_a_hooks_command_is_followed_past_options_and_into_manifests(user, command, held):
    write(user.repo / "Makefile", "include rules.mk\nlint: format\nformat: lint\n\tci/format\nrun:\n\tsrc/app.py\n")
    write(user.repo / "package.json", '{"lint-staged": {"*.js": ["node ci/staged.js"]}}')
    hook_runs(user, command)
    assert held_among(user, [held, "README", "src/app.py"]) == [held]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".pre-commit-config.yaml", "repos:\n- hooks:\n  - entry: python\n    args: [ci/a]"),
        (".pre-commit-config.yaml", "repos: [{hooks: [{entry: ci/a}]}]"),
        ("lefthook.yml", "pre-commit:\n  jobs:\n  - run: |\n      true\n      sh ci/a\n"),
        ("lefthook.yml", "[not yaml\nrun: sh ci/a"),
        ("lefthook.toml", '[pre-commit.commands.a]\nrun = "sh ci/a"'),
    ],
)
def test_a_hook_managers_commands_are_followed_however_they_are_written(user, file, text):
    write(user.repo / ".git/hooks/pre-commit", "#!/bin/sh\n", 0o755)
    write(user.repo / file, text)
    assert held_among(user, ["ci/a", "ci/b"]) == ["ci/a"]


def test_lefthooks_fallbacks_count_only_where_it_is_not_installed(user):
    hook = """#!/bin/sh
        call_lefthook()
        {
          if lefthook -h; then lefthook "$@"
          elif yarn lefthook -h; then yarn lefthook "$@"
          elif uv run lefthook -h; then uv run lefthook "$@"
          fi
        }
    """
    write(user.repo / ".git/hooks/pre-commit", hook, 0o755)
    manifests, folder = ["package.json", "pyproject.toml"], user.home / "bin"
    assert held_among(user, manifests, PATH=str(folder)) == manifests
    write(folder / "lefthook", "", 0o755)
    assert not held_among(user, manifests, PATH=str(folder))


def test_a_bookmark_of_the_repository_holds_nothing(user):
    (user.home / ".marks").mkdir()  # of oh-my-zsh's `jump`
    (user.home / ".marks/project").symlink_to(user.repo)
    assert not held_among(user, ["README"])


def test_a_config_file_that_a_hook_names_is_not_read_as_a_script(user):
    write(user.repo / ".git/hooks/pre-commit", "#!/bin/sh\nchecker --config=ci/checks.yaml\n", 0o755)
    write(user.repo / "ci/checks.yaml", "exclude: (src/app.py)\n")
    assert held_among(user, ["ci/checks.yaml", "src/app.py"]) == ["ci/checks.yaml"]


@pytest.mark.parametrize(
    ("command", "file", "text"),
    [
        ("make lint", "Makefile", "lint:\n\ttrue\n\n# why\n\t@ci/a\nrun:\n\tci/b\n"),
        ("make lint", "Makefile", "lint:\nifdef CI\n\ttrue\nelse\n\tci/a\nendif\n\nrun:\n\tci/b\n"),
        ("make lint", "Makefile", "check lint:\n\tci/a\nrun:\n\tci/b\n"),
        ("make lint", "Makefile", "lint: ; ci/a\nrun: ; ci/b\n"),
        ("make lint", "Makefile", "lint: one \\\n  two\ntwo:\n\tci/a\nrun:\n\tci/b\n"),
        ("make -j 4 V=1", "Makefile", "lint:\n\tci/a\n"),
        ("just lint", "justfile", '@lint mode="a:b":\r\n  true\r\n\r\n  ci/a\r\nrun lint:\r\n  ci/b\r\n'),
        ("npm run lint", "package.json", '\ufeff{"scripts": {"lint": "ci/a", "start": "ci/b"}}'),
    ],
)
def test_a_recipe_is_followed_however_it_is_written(user, command, file, text):
    hook_runs(user, command)
    write(user.repo / file, text)
    assert held_among(user, ["ci/a", "ci/b"]) == ["ci/a"]


@pytest.mark.parametrize(
    "code",
    [
        "from used import (\n    other,\n)",
        "from used import *",
        "# C:\\\nfrom used \\\n    import other",
        "from . import (\n    one,  # why\n    used,\n)",
        "import os, \\\r\n    used",
        "try: import used\nexcept ImportError: pass",
        "\ufeffimport used",
    ],
)
def test_an_import_is_followed_however_it_is_written(user, code):
    hook_runs(user, "python3 ci/main.py")
    write(user.repo / "ci/main.py", code)
    assert held_among(user, ["ci/used.py", "ci/other.py"]) == ["ci/used.py"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".mcp.json", '\ufeff{"mcpServers": {"a": {"command": "ci/a"}}}'),
        (".vscode/mcp.json", '// why\n{"servers": {"a": {"command": "${workspaceFolder}/ci/a"},}}'),
        ("opencode.jsonc", '{"mcp": {"a": {"command": ["sh", "ci/a"]}}}'),
    ],
)
def test_a_servers_command_is_followed_in_settings_with_comments_or_a_bom(user, file, text):
    write(user.repo / file, text)
    assert held_among(user, ["ci/a", "ci/b"]) == ["ci/a"]


def test_a_glob_is_followed_below_a_directory_with_brackets_in_its_name(user):
    hook_runs(user, 'for one in "[ci]"/*.sh; do . "$one"; done')
    write(user.repo / "[ci]/lint.sh", "ci/a\n")
    assert held_among(user, ["ci/a", "ci/b"]) == ["ci/a"]
