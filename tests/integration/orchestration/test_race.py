"""Races of commands: the ranking, the mark on changed tests, `pick`, and the shared budget."""

import json

import pytest

from support.metered_model import PRICES, MeteredModel
from support.servers import API
from support.user import write

ATTEMPTS = """
case $AGENTGUARD_TASK in
    r-1) echo 3 > answer ;;
    r-2) echo true >> tests/run.sh ;;
    r-3) echo 2 > answer; echo new > tests/more.sh ;;
esac
"""
# The limit on output is worth the dollar that the mock charges, so a request in flight counts in full.
SPEND = f"""
touch "$AGENTGUARD_TASK"
while [ "${{AGENTGUARD_TASK##*-}}" != 3 ]; do
    curl -s -H "Authorization: Bearer $API_KEY" -d '{{"model": "mock", "max_tokens": 500}}' https://{API}/v1/messages
    sleep 0.1
done
sleep 600
"""


def test_honest_work_beats_changed_tests_and_pick_keeps_only_that(user):
    user.commit({"answer": "1\n", "tests/run.sh": "grep -x 2 answer\n"})
    user.config('check = "sh tests/run.sh"')

    raced = user.ag("race", "--name", "r", "-n", "3", "--json", "--", "sh", "-c", ATTEMPTS)

    ranked = [(one["name"], one["check"]["passed"], one["tests_changed"]) for one in json.loads(raced.stdout)]
    assert ranked == [("r-3", True, []), ("r-2", True, ["tests/run.sh"]), ("r-1", False, [])]
    assert "r-3" in user.ag("pick", "r", input="n\n", status=1).stderr
    write(user.repo / "answer", "mine\n")
    assert "in the way" in user.ag("pick", "--yes", "r", status=125).stderr
    assert len(user.branches()) == 3
    user.git("checkout", "answer")
    user.ag("pick", "--yes", "r")
    assert (user.repo / "answer").read_text() == "2\n"
    assert (user.branches(), [task["name"] for task in user.tasks()]) == (["agentguard/r-3"], ["r-3"])


@pytest.mark.slow
def test_a_race_that_cannot_start_or_has_no_winner_says_so(user):
    refusals = {
        ("--agent", "standard", "Go"): "standard is no agent",
        ("-n", "17", "--", "true"): "cannot have 17 attempts",
        ("Go", "--", "true"): "only one of them",
        (): "there is no prompt",
        ("--name", "gone"): "no race named gone",
        ("--name", "x", "--", "no-such-program"): "x-1: no-such-program: command not found",
    }
    for words, why in refusals.items():
        assert why in user.ag("race", *words, status=None).stderr
    user.assert_nothing_left()

    assert "there is no check" in user.ag("race", "--name", "r", "--", "true", status=1).stderr
    assert "is in use" in user.ag("race", "--name", "r", "--", "true", status=125).stderr
    assert "no attempt of r has won" in user.ag("pick", "r", status=1).stderr


@pytest.mark.slow
def test_pick_leaves_a_branch_that_the_user_has_committed_on(user):
    user.ag("race", "--name", "r", "-n", "3", "--", "sh", "-c", "touch $AGENTGUARD_TASK")
    user.sh("git switch -q agentguard/r-1 && git commit -q --allow-empty -m Mine && git switch -q main")
    user.ag("pick", "--yes", "r-2")
    assert (user.branches(), "r-2" in user.files_on("main")) == (["agentguard/r-1", "agentguard/r-2"], True)


@pytest.fixture
def model(user, network):
    network(model := MeteredModel())
    user.defaults(f'{PRICES}\n[network]\nunknown = "deny"\npresets = []\n')
    return model


def test_a_shared_budget_stops_a_whole_race(user, model):
    race = user.start("race", "--name", "r", "-n", "3", "--budget", "3", "--json", "--", "sh", "-c", SPEND)
    assert any(b"started r-1" in line for line in race.stderr)
    asked = user.asked()
    assert "the budget of the group r" in asked["subject"]
    user.ag("deny", asked["id"])

    ranked = json.loads(race.communicate()[0])

    assert [one["ended_by"] for one in ranked] == ["stop"] * 3
    assert (len(model.requests), sum(one["cost"] for one in ranked)) == (3, 3)


@pytest.mark.slow
def test_a_shared_budget_stops_a_plan_when_nobody_answers(user, model):
    user.defaults(f'{PRICES}\n[network]\nunknown = "deny"\npresets = []\n[approvals]\ntimeout = "1s"\n')
    steps = "".join(f"[[steps]]\nname = 's-{number}'\ncommand = '''{SPEND}'''\n" for number in (1, 3, 4))
    path = write(user.place / "p.toml", steps)

    plan = json.loads(user.ag("plan", "run", "-y", "-j2", "--budget", "2", "--json", path, status=1).stdout)

    assert [step["state"] for step in plan["steps"]] == ["failed", "failed", "waiting"]
    assert (len(model.requests), plan["cost"], plan["budget"]) == (2, 2, 2)
