"""A program that an agent would download in each task."""

from agentguard.agents import home
from agentguard.policy.load import load

from support.user import write


def test_opencode_without_ripgrep_on_path_says_to_install_it(place):
    env = {"HOME": str(place), "PATH": str(place / "bin")}
    agent = load(env, None, "opencode", None, {}, ()).policy.agent

    def fixes():
        return [one.fix for one in home.seed(agent, env, {}, repo=f"{place}/r", cwd=f"{place}/r").left_out]

    assert fixes() == ["install ripgrep"]
    write(place / "bin/rg", "", 0o755)
    assert fixes() == []
