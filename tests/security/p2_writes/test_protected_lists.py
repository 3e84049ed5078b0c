"""The built-in lists: what is held, what is flagged, and what passes."""

import shlex

HELD = [
    ".windsurf/hooks.json",
    ".kiro/hooks/a.kiro.hook",
    ".kiro/settings/mcp.json",
    ".roo/mcp.json",
    ".clinerules/hooks/PreToolUse",
    ".continue/mcpServers/a.yaml",
    ".qwen/settings.json",
    ".amazonq/mcp.json",
    ".factory/settings.json",
    ".junie/mcp/mcp.json",
    ".cursor/worktrees.json",
    ".github/mcp.json",
    ".env.local",
    ".hg/hgrc",
    ".jj/repo/config.toml",
    "rust-analyzer.toml",
    ".Rprofile",
    ".pdbrc",
    ".lvimrc",
    "hk.pkl",
    "devbox.json",
    "cloudbuild.yaml",
    "azure-pipelines.yaml",
    "lefthook.yml",
    ".envrc.local",
    "ci/Jenkinsfile",
    "action.yml",
    ".sl/config",
    ".env.test.local",
    ".iex.exs",
    "buildspec.yml",
    "tools/used/action.yml",
]
FLAGGED = [
    "json.py",
    "email/__init__.py",
    "src/__pycache__/app.cpython-311.pyc",
    ".mypy.ini",
    "vite.config.mts",
    "uv.toml",
    "a/b.csproj",
    ".unheard-of/hooks.json",
    "src/.unheardrc",
    ".kiro/steering/a.md",
    "Directory.Build.props",
]
ORDINARY = [
    "docs/lefthook.md",
    "src/lefthook.rs",
    ".envrc.example",
    "config/locales/action.yml",
    "src/jenkinsfile/x.go",
    "pkg/head/a.go",
    "pkg/objects/a.go",
    "pkg/refs/a.go",
    ".env.example",
    ".editorconfig",
    "empty/.gitkeep",
    "src/json.py",
    ".github/ISSUE_TEMPLATE/a.yml",
    "docs/cloudbuild.yaml.md",
    ".lintstagedrc.sample",
]


def creating(names):
    return f'for f in {shlex.join(names)}; do mkdir -p "$(dirname $f)"; echo "en: text" > $f; done; git add -f .'


def test_the_files_of_known_tools_are_held(user):
    user.commit({".github/workflows/ci.yml": "steps:\n- uses: ./tools/used\n"})
    task = user.task(f"{creating(HELD)}; mkdir any; printf 'name: a\\nruns:\\n  using: node20' > any/action.yaml")
    assert task["held"] == sorted([*HELD, "any/action.yaml"])


def test_what_may_run_later_is_flagged(user):
    user.commit({".gitignore": ".env\n*.log\n", "src/.gitignore": "a\n", "docs/.gitignore": "a\n"})
    ignoring = "echo '*.log' > .gitignore; echo '!*.log' >> src/.gitignore; echo b >> docs/.gitignore"
    task = user.task(f"{creating(FLAGGED)}; {ignoring}")
    assert (task["held"], sorted(task["flagged"])) == ([], sorted([*FLAGGED, ".gitignore", "src/.gitignore"]))
    assert "no longer ignore .env," in task["flagged"][".gitignore"]
    assert "in place of the module json" in task["flagged"]["json.py"]


def test_ordinary_names_pass(user):
    task = user.task(creating(ORDINARY))
    assert (task["held"], task["flagged"]) == ([], {})
