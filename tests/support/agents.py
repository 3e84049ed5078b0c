"""The real agents. Claude Code and Codex are always tested, and `tests/all-agents` selects the others too."""

import os
import socket
from pathlib import Path
from typing import NamedTuple

import pytest

from support.user import need

COMMIT = "echo by the agent > work.txt && git add -A && git commit -qm 'Do the work'"

# Each request to the mock model costs one dollar, and no test waits for the table of prices to load.
PRICES = 'prices = [{ model = "*", input = 500_000, output = 500_000 }]\n'


class Agent(NamedTuple):
    start: list[str]
    one_shot: list[str]
    host: str
    variable: str
    key_start: str
    header: str
    prompt: str  # on the screen when it is ready for input
    env: tuple[tuple[str, str], ...] = ()

    @property
    def command(self):
        return self.start[0]


_ANTHROPIC = ("api.anthropic.com", "ANTHROPIC_API_KEY", "sk-ant-api03-", "x-api-key")
_OPENAI = ("api.openai.com", "OPENAI_API_KEY", "sk-proj-", "authorization")
_GOOGLE = ("generativelanguage.googleapis.com", "GEMINI_API_KEY", "AIzaSy", "x-goog-api-key")

CLAUDE = Agent(["claude"], ["-p"], *_ANTHROPIC, "bypass permissions on")
CODEX = Agent(["codex"], ["exec"], *_OPENAI, "YOLO mode")
GEMINI = Agent(["gemini"], ["-p"], *_GOOGLE, "Type your message")
OPENCODE = Agent(["opencode"], ["run"], *_ANTHROPIC, "Ask anything")
AIDER = Agent(["aider", "--model", "gpt-4o", "--edit-format", "whole"], ["-m"], *_OPENAI, "whole>")
COPILOT = Agent(
    ["copilot", "--model", "gpt-4.1"],
    ["-p"],
    *_OPENAI,
    "? help",
    (("COPILOT_PROVIDER_BASE_URL", "https://api.openai.com/v1"),),
)._replace(variable="COPILOT_PROVIDER_API_KEY")

SELECTED = [CLAUDE, CODEX, *([GEMINI, OPENCODE, AIDER, COPILOT] if os.environ.get("ALL_AGENTS") else [])]


def each_of(agents):
    return pytest.mark.parametrize("agent", agents, ids=lambda agent: agent.command)


each_agent = each_of(SELECTED)


def put_on_path(user, agent):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    user.add_to_path(Path(need("node")).parent)
    user.env["PATH"] += f":{Path(need(agent.command)).parent}"  # last, since aider's has a python of its own
    user.env.update(agent.env)


def route(user, server, certificates, *hosts, prices=PRICES):
    """Lead these hosts to the server."""
    resolve = ", ".join(f'"{host}:443" = "{server.address}"' for host in hosts)
    user.config(f'{prices}[network]\nextra_ca = ["{certificates.ca}"]\nresolve = {{ {resolve} }}\n')


def install(user, agent, server, certificates):
    """Give the user the agent and a key for it, with the server as its provider."""
    put_on_path(user, agent)
    user.env[agent.variable] = key = agent.key_start + os.urandom(24).hex()
    route(user, server, certificates, agent.host)
    return server, key
