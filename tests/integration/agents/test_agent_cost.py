"""The real agents' cost and budget, against a mock model."""

import subprocess

import pytest

from support.agents import CODEX, each_agent, install
from support.metered_model import MeteredModel
from support.model import Model
from support.user import wait_for

pytestmark = pytest.mark.slow


def refusals(user):
    return sum(alert["count"] for alert in user.show("t")["alerts"] if alert["kind"] == "limit")


@each_agent
def test_each_request_is_counted_and_a_refusal_is_shown_and_not_retried(user, serve, certificates, agent):
    server, _ = install(user, agent, serve(Model("true"), certificates), certificates)
    command = [*agent.start, *agent.one_shot, "Do the work"]

    def answered():
        return sum(one.command == "POST" and "count" not in one.path.lower() for one in server.requests)

    user.ag("run", "--name", "t", *command)
    task, count = user.show("t"), answered()
    assert (task["tokens"]["input"], task["tokens"]["output"], task["cost"]) == (count, count, count) != (0, 0, 0)

    run = user.start("resume", "--budget", str(count), "t", "--", *command, stdin=subprocess.DEVNULL)
    user.ag("deny", wait_for(user.approvals, 120)[0]["id"])
    assert f"this task has spent ${count}.00" in " ".join(b" ".join(run.communicate()).decode().split())
    assert answered() == count
    assert refusals(user) <= 2, "one may be for a title, or for the choice of a model"


def test_codex_over_websocket(user, serve, certificates):
    server, _ = install(user, CODEX, serve(model := MeteredModel(), certificates), certificates)
    command = ["codex", "exec", "-c", "model_providers.agentguard.supports_websockets=true", "Do the work"]

    user.ag("run", "--name", "t", *command)
    count = len(model.requests)
    assert {one.headers.get("Upgrade") for one in server.requests} == {"websocket"}
    assert user.show("t")["tokens"]["output"] == 200 * count > 0

    run = user.start("resume", "--budget", "1", "t", "--", *command, stdin=subprocess.DEVNULL)
    user.ag("deny", wait_for(user.approvals, 120)[0]["id"])
    assert b"of its budget of $1.00" in run.communicate()[1]
    assert (len(model.requests), run.returncode) == (count, 1)
    assert refusals(user) <= 2, "one may be for its warm-up"
