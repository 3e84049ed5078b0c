"""Each example of the pages on races and plans, with real Claude Code and Codex against a mock model."""

import json
import re
from pathlib import Path

import pytest

from support import agents
from support.isolation import CHECKOUT
from support.model import DONE, Model
from support.user import write

RACE, PLANS = ((CHECKOUT / f"docs/{page}.md").read_text() for page in ("race", "plans"))
PRICES = 'prices = [{ model = "*", input = 10000, output = 10000 }]'


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)


def follow(user, session):
    """Run each command of a console session, and compare what it prints, but for amounts and spacing."""

    def words(text):
        return [re.sub(r"\$[\d.]+", "$", line).split() for line in text.splitlines()]

    for example in re.split(r"(?m)^\$ ", session)[1:]:
        command, _, shown = example.partition("\n")
        printed = user.call("sh", "-c", command, env={"PATH": f"{Path(user.program).parent}:{user.env['PATH']}"}).stdout
        assert not shown or words(printed) == words(shown)


@pytest.fixture
def with_agents(user, serve, certificates):
    """`script(request's text, path)` gives the command that the model has the agent run, and its last words."""

    def install(script, check="true"):
        def respond(exchange):
            body, stream = exchange.read(), exchange.stream
            command, answer = script(body.decode(), exchange.path)
            unique = f'_{len(server.requests)}"'.encode()

            def edited(event):
                event = re.sub(rb'("(?:toolu|call|msg|item))_1"', lambda match: match[1] + unique, event)
                return event.replace(DONE.encode(), json.dumps(answer)[1:-1].encode())

            exchange.read, exchange.stream = lambda: body, lambda events: stream(map(edited, events))
            LastTurn(command)(exchange)

        server = serve(respond, certificates)
        for agent in (agents.CLAUDE, agents.CODEX):
            agents.install(user, agent, server, certificates)
        agents.route(user, server, certificates, agents.CLAUDE.host, agents.CODEX.host)
        user.defaults(f'check = "{check}"\n{PRICES}\n[network]\nunknown = "deny"\npresets = []\n')

    return install


class LastTurn(Model):
    """Has its command run once more after a step has been sent back."""

    def _messages(self, request):
        starts = [
            n for n, message in enumerate(request["messages"]) if "Your step was sent back" in json.dumps(message)
        ]
        return super()._messages(request | {"messages": request["messages"][max(starts, default=0) :]})


def test_every_example_is_among_those_below():
    assert [re.findall(r"(?m)^```(\w+)", page) for page in (RACE, PLANS)] == [["console"] * 2, ["console", "toml"]]


@pytest.mark.parametrize("winner", ["codex", pytest.param("claude", marks=pytest.mark.slow)])
def test_claude_code_and_codex_race_and_the_one_whose_work_passes_wins(user, with_agents, winner):
    def script(_, path):
        return f"echo {'codex' if 'responses' in path else 'claude'} > README", "Fixed."

    with_agents(script, f"grep {winner} README")
    session = blocks(RACE, "console")[0]
    if winner == "claude":
        session = session.replace("1  login-2  codex", "1  login-1  claude").replace(
            "2  login-1  claude", "2  login-2  codex"
        )

    follow(user, session)

    assert (user.git("show", "main:README"), len(user.branches())) == (winner, 1)


@pytest.mark.slow
def test_commands_race(user):
    follow(user, blocks(RACE, "console")[1])


def verdict(text, word):
    return f"{re.findall(r'VERDICT [0-9a-f]+:', text)[-1]} {word}"


@pytest.mark.slow
def test_a_plan_is_drafted_run_and_merged(user, with_agents):
    def script(text, _):
        if "You are planning" in text:
            return "ls", f"BEGIN PLAN\n```toml\n{blocks(PLANS, 'toml')[0]}```\nEND PLAN"
        if "You are verifying" in text:
            return "rm greet.py", verdict(text, "accept")
        return """echo 'import sys; print("Hello,", sys.argv[1])' > greet.py""", "It is written."

    with_agents(script)
    follow(user, blocks(PLANS, "console")[0])
    assert user.git("show", "main:EXAMPLE.txt") == "Hello, you"


DIAMOND = """
agent = "claude"
verifier = "codex"
steps = [
    { name = "base", prompt = "Begin the list.", check = "grep base list" },
    { name = "left", prompt = "Add left.", after = ["base"] },
    { name = "right", prompt = "Add right.", after = ["base"] },
    { name = "top", prompt = "Sum it up.", after = ["left", "right"], accept = "It is no draft." },
]
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_real_agents_take_a_diamond_through_a_failed_check_a_conflict_and_a_rejection(user, with_agents):
    def script(text, _):
        if "You are verifying" in text:
            is_draft = "SAW draft" in text
            return "sed 's/^/SAW /' summary", "A draft.\n" * is_draft + verdict(
                text, "reject" if is_draft else "accept"
            )
        step, is_back = "".join(re.findall(r"Your step: (\w+)", text)[:1]), "Your step was sent back" in text
        first, again = {
            "base": ("echo wrong > list", "echo base > list"),
            "top": ("echo draft > summary", "paste -sd, list > summary"),
        }.get(step, (f"echo {step} >> list", "git merge user/agentguard/p; sed -i '/^[<=>]/d' list; sort -o list list"))
        return f"{again if is_back else first}; git add -A; git commit -qm Work", f"{step} is done."

    with_agents(script)

    done = user.ag("plan", "run", "--yes", "--json", write(user.place / "p.toml", DIAMOND))

    steps = json.loads(done.stdout)["steps"]
    assert [one["kind"] for step in steps for one in step["setbacks"]] == ["check", "conflict", "rejected"]
    assert [(step["task"], step["report"]) for step in steps] == [
        (f"p-{s['name']}", f"{s['name']} is done.") for s in steps
    ]
    assert all(step["cost"] > 0 for step in steps)
    assert user.git("show", "agentguard/p:summary") == "base,left,right"
