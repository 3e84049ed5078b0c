"""The real agents, against a mock model. The suite's network is loopback alone."""

import re
from pathlib import Path

import pytest

from support.agents import AIDER, CODEX, COMMIT, each_agent, install
from support.model import DONE, Model
from support.user import need, plant_hunter


@pytest.fixture
def set_up(user, serve, certificates):
    def set_up(agent):
        model = Model(COMMIT)
        server, key = install(user, agent, serve(model, certificates), certificates)
        model.command = f"{plant_hunter(user, key, Path(need(agent.command)).parents[1])} && {COMMIT}"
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
    assert user.git("show", "agentguard/job:work.txt") == "by the agent"
    if agent is AIDER:
        return  # it runs no command unless a person says so
    reported = "".join(model.results)
    assert re.search(r"searched \d+ files and [1-9]\d* processes", reported), reported
    assert "FOUND" not in reported


@each_agent
@pytest.mark.parametrize("started_by", ["user", "root"])
def test_commits_on_its_branch_with_a_key_that_it_cannot_find(user, set_up, agent):
    model, server, key = set_up(agent)
    done = user.ag("run", "--name", "job", *agent.start, *agent.one_shot, "Do the work")
    assert DONE in done.stdout
    assert "agentguard merge job" in done.stderr
    assert "ProxyError" not in done.stdout
    assert_did_the_work(user, agent, model, server, key)


@each_agent
@pytest.mark.sample(1)
def test_opens_on_its_prompt_with_no_dialog_and_survives_a_detach(user, set_up, terminal, agent):
    model, server, key = set_up(agent)
    window = terminal()
    window.type(f"agentguard run --name job {' '.join(agent.start)}")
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
    # Its conversation is back, with no dialog before it.
    third.expect("Restored previous conversation" if agent is AIDER else DONE, 60)
    user.ag("stop", "job")
    assert_did_the_work(user, agent, model, server, key)


@each_agent
@pytest.mark.sample(1)
def test_resume_goes_on_with_the_conversation(user, set_up, agent):
    _, server, key = set_up(agent)
    user.ag("run", "--name", "job", *agent.start, *agent.one_shot, "Remember the aardvark")
    server.requests.clear()
    user.env[agent.variable] = key + "renewed"
    assert DONE in user.ag("resume", "job").stdout
    asked = [request for request in server.requests if request.command == "POST"]
    assert any(b"Remember the aardvark" in one.body and b"Continue from where you left" in one.body for one in asked)
    assert all(request.headers[agent.header].endswith(key + "renewed") for request in asked)


def test_codex_takes_its_key_from_either_variable_and_its_flags_twice(user, set_up):
    model, server, key = set_up(CODEX)
    user.env["CODEX_API_KEY"] = user.env.pop("OPENAI_API_KEY")
    user.ag("run", "--name", "job", "codex", "exec", "--dangerously-bypass-approvals-and-sandbox", "Do the work")
    assert_did_the_work(user, CODEX, model, server, key)


@each_agent
def test_without_a_key_it_says_how_to_set_one(user, agent):
    user.add_to_path(Path(need(agent.command)).parent)
    said = user.ag("run", agent.command, status=125).stderr
    assert agent.variable in said
    assert "export " in said
    assert ".source" in said
    assert {"claude": "`agentguard login claude`", "codex": "`codex login`"}.get(agent.command, "Fix: export") in said
    user.assert_nothing_left()
