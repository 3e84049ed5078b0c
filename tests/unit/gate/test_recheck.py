"""The daemon's own check of changed names. `worker/test_check.py` compares it with the worker's on random histories."""

import pytest
from msgspec.structs import replace

from agentguard.errors import AgentGuardError
from agentguard.gate import recheck
from agentguard.gate.protected_paths import Rule
from agentguard.gate.rules import GateRules
from agentguard.git.command import Git


@pytest.fixture
def git(user):
    return Git("git", str(user.repo), user.env).own(str(user.repo / ".git"))


def test_only_released_or_trusted_content_passes(user, git):
    old = user.git("rev-parse", "HEAD")
    rules = GateRules(user.commit({"bin/tool": "1"}), rules=[Rule("/bin", "it is on PATH")])
    tip = user.commit({"bin/tool": "2"})
    content = "100644 " + user.git("rev-parse", "HEAD:bin/tool")
    for allowed in ({"released": {"bin/tool": [content]}}, {"trusted": [tip]}, {"released_selections": ["bin/"]}):
        recheck.check_commits(git, tip, replace(rules, **allowed), lambda: None)
    for commit, other in (
        (tip, {}),
        (tip, {"released": {"bin/tool": ["absent"]}}),
        (old, {}),
        (old, {"trusted": [old]}),
    ):
        with pytest.raises(AgentGuardError, match="let bin/tool through, though it is on PATH"):
            recheck.check_commits(git, commit, replace(rules, **other), lambda: None)


def test_a_merge_may_change_only_the_protected_paths_that_the_branch_does(user, git):
    base = user.git("rev-parse", "HEAD")
    theirs, result = user.commit({"a": "1"}), user.commit({".envrc": "1"})
    recheck.check_merge(git, base, result, result, GateRules(base))
    with pytest.raises(AgentGuardError, match=r"let \.envrc through"):
        recheck.check_merge(git, base, result, theirs, GateRules(base))
