"""The real agents' activity, against a mock model. The suite's network is loopback alone."""

import json
import time

import pytest

from support.agents import AIDER, CLAUDE, CODEX, COPILOT, GEMINI, each_agent, install
from support.conversation import QUESTION, Conversation
from support.model import DONE
from support.user import wait_for

INTERRUPT = {"aider": ["C-c"], "opencode": ["Escape", "Escape"], "copilot": ["Escape", "Escape"]}


@pytest.fixture
def model(user, serve, certificates, agent):
    install(user, agent, serve(model := Conversation(), certificates), certificates)
    yield model
    model.release.set()


def wait(user):
    done = user.ag("wait", "--json", "--timeout", "60s", "job", status=None)
    assert done.returncode == 0, done.stdout + user.ag("logs", "--text", "job").stdout
    return json.loads(done.stdout)[0]


def assert_keeps_working(user):
    assert user.ag("wait", "--timeout", "2s", "job", status=124).stdout.split()[:2] == ["job", "working"]


@each_agent
@pytest.mark.sample(1)
def test_works_through_a_silent_tool_call_and_then_takes_a_queued_prompt(user, model, agent):
    user.ag("run", "-d", "--name", "job", *agent.start)
    user.ag("send", "job", "%%hang 1%%" if agent is AIDER else "%%run until test -e /tmp/go; do sleep 1; done%%")
    wait_for(lambda: model.obeyed, 90, lambda: user.ag("logs", "--text", "job").stdout)
    assert "queued" in user.ag("send", "job", "The aardvark,\nand the zebra").stderr
    assert_keeps_working(user)
    assert not any(b"aardvark" in body for body in model.bodies)
    model.release.set()
    user.ag("exec", "job", "--", "touch", "/tmp/go")
    task = wait(user)
    assert (task["reason"], task["queued"]) == ("idle", 0)
    assert any(b"The aardvark,\\nand the zebra" in body for body in model.bodies)
    assert task["last_message"] == (None if agent is AIDER else DONE)
    assert DONE in user.ag("logs", "--text", "job").stdout


@pytest.mark.slow
@each_agent
def test_a_compaction_a_resume_an_interrupt_and_a_dialog(user, model, terminal, agent):
    user.ag("run", "-d", "--name", "job", *agent.start)
    user.ag("send", "job", "Remember the aardvark")
    assert wait(user)["reason"] == "idle"
    user.ag("stop", "job")
    user.ag("send", "job", "And the zebra")
    assert wait(user)["reason"] == "idle"
    assert any(b"aardvark" in body and b"zebra" in body for body in model.bodies)

    if agent is not AIDER:  # it has no such command
        model.hangs_always = True
        user.ag("send", "job", "/compress" if agent is GEMINI else "/compact")
        wait_for(lambda: model.hanging, explain=lambda: user.ag("logs", "--text", "job").stdout)
        assert_keeps_working(user)
        model.hangs_always = False
        model.release.set()
        assert wait(user)["reason"] == "idle"
        model.release.clear()

    if agent is not AIDER:  # it answers its own questions
        user.ag("send", "job", "/model" if agent in (CODEX, COPILOT) else "%%ask 1%%")
        asking = wait(user)
        assert asking["reason"] == "asking", user.ag("logs", "--text", "job").stdout
        assert agent in (CODEX, COPILOT) or QUESTION in asking["question"]
    user.ag("send", "job", "%%hang 1%%")
    (window := terminal(rows=24, columns=80)).type("agentguard attach job")
    wait_for(lambda: "host$" not in window.screen())
    if agent is not AIDER:
        assert user.show("job")["queued"] == 1
        window.press("Escape")

    wait_for(lambda: (b"hang", b"1") in model.obeyed, explain=window.screen)
    assert_keeps_working(user)
    for key in INTERRUPT.get(agent.command, ["Escape"]):
        window.press(key)
        time.sleep(0.3)  # or two would be read as one key
    assert wait(user)["reason"] == "idle"
    if agent is CLAUDE:  # it has put the interrupted prompt back
        user.ag("send", "job", "Not into a draft")
        assert "unsent text" in wait(user)["question"]
        window.press("C-u")
        wait_for(lambda: any(b"Not into a draft" in body for body in model.bodies))
