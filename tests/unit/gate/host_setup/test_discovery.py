"""Find what the host's configuration runs or loads in a repository."""

import pytest

from agentguard.gate.host_setup.discovery import HostSetup
from agentguard.gate.protected_paths import Patterns
from agentguard.git.repository import read_config, user_git
from agentguard.policy.schema import Policy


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
