"""The variables and commands that a devcontainer.json gives a run."""

import subprocess

import pytest

from agentguard.daemon.planning import devcontainer
from agentguard.errors import AgentGuardError
from agentguard.policy.devcontainer.settings import Devcontainer
from agentguard.policy.load import load


def settings(**fields):
    return Devcontainer(file="f.json", digest="", **fields)


@pytest.mark.parametrize(
    ("agent", "locked"),
    [
        ("claude", ["ANTHROPIC_BASE_URL", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CONFIG_DIR", "ANTHROPIC_API_KEY"]),
        ("codex", ["OPENAI_BASE_URL", "CODEX_HOME"]),
        ("opencode", ["OPENCODE_CONFIG", "XDG_CONFIG_HOME"]),
        ("sh", ["Http_Proxy", "NO_PROXY", "NODE_EXTRA_CA_CERTS", "GIT_SSH_COMMAND"]),
    ],
)
def test_it_can_neither_set_nor_unset_what_chooses_the_provider_or_the_proxy(tmp_path, agent, locked):
    policy = load({"HOME": str(tmp_path)}, None, agent, None, {}).policy
    asked = settings(container_env=dict.fromkeys((*locked, "DATABASE_URL"), "x"), remote_env=dict.fromkeys(locked))
    allowed, named = devcontainer.without_locked(asked, policy)
    assert (allowed.container_env, allowed.remote_env) == ({"DATABASE_URL": "x"}, {})
    assert all(name in str(named) for name in locked)


def test_variables_that_multiply_are_refused():
    asked = settings(container_env={"A": "x" * 5000}, remote_env={"B": "${containerEnv:A}" * 5000})
    with pytest.raises(AgentGuardError, match=r"variables of f\.json come to more than"):
        devcontainer.variables(asked, "/repo", {"PATH": "/bin"})


def test_no_word_of_an_array_and_no_path_is_read_by_the_shell(tmp_path):
    (root := tmp_path / "it's $(here)").mkdir()
    words = ["a b", "$HOME", "'; exit 7; '", "*", "", "two\nlines"]
    commands = {
        "onCreateCommand": [["printf", "[%s]", *words, "${containerWorkspaceFolder}"]],
        "postStartCommand": [["pwd"]],
    }
    env = {"HOME": str(root), "PATH": "/usr/bin:/bin"}
    argv = devcontainer.after_commands(settings(commands=commands), str(root), env, ["echo", "$0"], required=True)
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
    assert "".join(f"[{word}]" for word in (*words, root)) in done.stderr
    assert (done.stdout, done.stderr.splitlines()[-1]) == ("$0\n", str(root))
