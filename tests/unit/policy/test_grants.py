"""A runner's question may add to a policy only what it shows."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from agentguard.daemon.runners.calls import RunnerCalls
from agentguard.policy import commands, grants, pushes
from agentguard.policy.hosts import Target
from agentguard.policy.network import NetworkRules
from agentguard.policy.requests import RequestFacts
from agentguard.policy.schema import CommandsPolicy, NetworkPolicy, RequestRule
from agentguard.policy.verdicts import Question
from agentguard.protocol import runner as messages

TARGETS = (Target("a.test", 443), Target("a.test", 80), Target("a.test", 22), Target("2606:4700::1111", 8443))


def real_questions(target):
    """Return a question of each kind, as the daemon gets it."""
    rules = NetworkRules(NetworkPolicy(unknown="ask", rules=(RequestRule(host=str(target), action="ask"),)), {})
    updates = [pushes.Update(f"refs/heads/{name}", "0", "1", "create") for name in "abcde"]
    verdicts = [
        NetworkRules(NetworkPolicy(unknown="ask"), {}).connection(target),
        rules.request(RequestFacts(target, True, ("POST", "PUT"), "/v1/a:b/", "q=1")),
        pushes.decide((), pushes.Push(target, "/me/a b.git", updates)),
        commands.decide(CommandsPolicy(unknown="ask"), "/bin/rm", ["rm", "-r", "a b"], whole=True),
        rules.request(RequestFacts(target, False, ("GET",), "/")),
    ]
    return [msgspec.json.decode(msgspec.json.encode(one.question), type=Question) for one in verdicts]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_proxys_own_questions_pass(target):
    for question in real_questions(target):
        assert question.grant, question
        assert grants.is_as_shown(question), question


def test_a_question_whose_grant_is_another_reaches_nobody():
    host, request, push, command, _ = real_questions(TARGETS[0])
    (rule,), (push_rule,) = request.grant["rules"], push.grant["push"]
    forged = [
        host._replace(table="filesystem", grant={"read": ["~"]}),
        host._replace(grant={**host.grant, "ssh": ["forge:a"]}),
        host._replace(grant={"allow": ["b.test:443"]}),
        host._replace(subject="*", grant={"allow": ["*"]}),
        host._replace(kind="budget"),
        host._replace(kind="release", grant=None),
        command._replace(table="network"),
        *(request._replace(grant={"rules": [rule | one]}) for one in ({"host": "b.test:443"}, {"methods": []})),
        request._replace(grant={"rules": [rule | {"path": "/v1"}]}),
        *(push._replace(grant={"push": [push_rule | one]}) for one in ({"force": True}, {"refs": ["refs/heads/x"]})),
    ]
    asked = []

    async def ask(name, question, effect, **_):
        asked.append(question)

    async def answers():
        frozen = SimpleNamespace(policy=SimpleNamespace(approvals=SimpleNamespace(timeout="1s", notify=False)))
        services = SimpleNamespace(approvals=SimpleNamespace(ask=ask))
        calls = RunnerCalls(SimpleNamespace(task=SimpleNamespace(name="t"), services=services, frozen=frozen))
        return [await calls.answer(messages.Ask(one), {}) for one in (host, *forged)]

    first, *others = asyncio.run(answers())
    assert (first, asked) == (None, [host])
    assert all("something else than it shows" in one for one in others)
