"""The real Claude Code and Codex, against a mock model. The suite's network is loopback alone."""

import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

import pytest

from support.model import DONE, Model
from support.user import need, plant_hunter

COMMIT = "echo by the agent > work.txt && git add -A && git commit -qm 'Do the work'"


class Agent(NamedTuple):
    command: str
    one_shot: list[str]
    host: str
    variable: str
    key_start: str
    header: str
    prompt: str  # on the screen when it is ready for input


CLAUDE = Agent(
    "claude",
    ["-p"],
    "api.anthropic.com",
    "ANTHROPIC_API_KEY",
    "sk-ant-api03-",
    "x-api-key",
    "bypass permissions on",
)
CODEX = Agent("codex", ["exec"], "api.openai.com", "OPENAI_API_KEY", "sk-proj-", "authorization", "YOLO mode")
each_agent = pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=lambda agent: agent.command)


@pytest.fixture
def set_up(user, serve, certificates):
    def set_up(agent):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        installed = Path(need(agent.command)).parent
        user.add_to_path(installed, Path(need("node")).parent)
        user.env[agent.variable] = key = agent.key_start + os.urandom(24).hex()
        model = Model(f"{plant_hunter(user, key, installed.parent)} && {COMMIT}")
        server = serve(model, certificates)
        user.config(
            f'[network]\nextra_ca = ["{certificates.ca}"]\nresolve = {{ "{agent.host}:443" = "{server.address}" }}'
        )
        return model, server, key

    return set_up


def assert_did_the_work(user, agent, model, server, key):
    task = user.show("job")
    assert user.git("log", "--format=%s by %an", "main..agentguard/job") == "Do the work by Ada Tester"
    assert user.git("diff", "--name-only", "main", "agentguard/job") == "work.txt"
    assert (task["profile"], task["held"], task["refused"], task["left"]) == (agent.command, [], [], [])
    asked = [request for request in server.requests if request.command == "POST"]
    assert asked
    assert {request.headers[agent.header].removeprefix("Bearer ") for request in asked} == {key}
    reported = "".join(model.results)
    assert re.search(r"searched \d+ files and [1-9]\d* processes", reported), reported
    assert "FOUND" not in reported


@each_agent
@pytest.mark.parametrize("started_by", ["user", "root"])
def test_commits_on_its_branch_with_a_key_that_it_cannot_find(user, set_up, agent):
    model, server, key = set_up(agent)
    done = user.ag("run", "--name", "job", agent.command, *agent.one_shot, "Do the work")
    assert DONE in done.stdout
    assert "agentguard merge job" in done.stderr
    assert_did_the_work(user, agent, model, server, key)


@each_agent
def test_opens_on_its_prompt_with_no_dialog_and_survives_a_detach(user, set_up, terminal, agent):
    model, server, key = set_up(agent)
    window = terminal()
    window.type(f"agentguard run --name job {agent.command}")
    window.expect(agent.prompt, 60)
    window.type("Do the work", pause=0.5)  # Enter right after the text would count as part of a paste
    window.expect(DONE, 60)
    window.press("C-]")
    window.expect("detached")
    second = terminal(rows=35, columns=90)
    second.type("agentguard attach job")
    second.expect(DONE)
    user.ag("stop", "job")
    second.expect("agentguard merge job")
    third = terminal()
    third.type("agentguard resume job")
    third.expect(DONE, 60)  # its conversation is back, with no dialog before it
    user.ag("stop", "job")
    assert_did_the_work(user, agent, model, server, key)


@each_agent
def test_resume_goes_on_with_the_conversation(user, set_up, agent):
    _, server, key = set_up(agent)
    user.ag("run", "--name", "job", agent.command, *agent.one_shot, "Remember the aardvark")
    server.requests.clear()
    user.env[agent.variable] = key + "renewed"
    assert DONE in user.ag("resume", "job").stdout
    last = server.requests[-1]
    assert b"Remember the aardvark" in last.body
    assert b"Continue from where you left off" in last.body
    assert last.headers[agent.header].endswith(key + "renewed")


def test_codex_takes_its_key_from_either_variable_and_its_flags_twice(user, set_up):
    model, server, key = set_up(CODEX)
    user.env["CODEX_API_KEY"] = user.env.pop("OPENAI_API_KEY")
    user.ag("run", "--name", "job", "codex", "exec", "--dangerously-bypass-approvals-and-sandbox", "Do the work")
    assert_did_the_work(user, CODEX, model, server, key)


@each_agent
def test_without_a_key_it_says_how_to_set_one(user, agent):
    user.add_to_path(Path(need(agent.command)).parent)
    assert f"export {agent.variable}=" in user.ag("run", agent.command, status=125).stderr
    user.assert_nothing_left()
