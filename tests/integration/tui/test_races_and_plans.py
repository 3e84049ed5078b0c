"""The TUI's keys for a race and a plan."""

import asyncio

import pytest
from agentguard_tui import dialogs

from support.tui import in_a_loop, opened
from support.user import write

ATTEMPTS = """
case $AGENTGUARD_TASK in
    r-1) echo 'print("[b]one")' > src/app.py ;;
    r-2) echo 'print("two")' > src/app.py; echo 'x=1' > .envrc ;;
    r-3) rm tests/run.sh ;;
esac
"""
PLAN = """steps = [
    { name = "a", command = 'touch a; echo "SPEC CHANGE: Use [b]tabs."' },
    { name = "b", command = "touch b", after = ["a"], check = "false" },
    { name = "c", command = "touch c", after = ["a", "b"] },
]"""


@pytest.mark.slow
@in_a_loop
async def test_two_attempts_are_compared_and_the_winner_is_all_that_stays(user, monkeypatch):
    monkeypatch.setattr(dialogs, "TOAST_SECONDS", 3600)
    user.commit({"tests/run.sh": "true\n"})
    await asyncio.to_thread(user.ag, "race", "--name", "r", "-n3", "--check", "true", "--", "sh", "-c", ATTEMPTS)
    async with opened(user, (80, 24)) as ui:
        ui.app.main_screen.choose("r-1")
        await ui.see("Winner")
        await ui.press("W")
        await ui.see("Is r-1 the winner?", "ranked 1 of 3", '"[b]one"', '"two"', "HELD", "discard 2")
        await ui.press("n")
        await ui.see("ranked 3 of 3", "TESTS", "tests/run.sh")
        await ui.press("n")
        await ui.see("ranked 2 of 3")
        await ui.press("s")
        await ui.see("Is r-2 the winner?")
        await ui.press("M")
        await ui.told("Merged into main: 1 file changed. Removed r-1")
        await ui.until(lambda: ui.app.main_screen.table.names == ["r-2"])
    assert (user.branches(), user.git("show", "main:src/app.py")) == (["agentguard/r-2"], 'print("two")')


@pytest.mark.slow
@in_a_loop
async def test_a_plan_is_followed_and_its_proposal_accepted(user):
    process = user.start("plan", "run", "--fix", "0", write(user.place / "p.toml", PLAN))
    process.stdin.write(b"y\n")
    process.stdin.flush()
    async with opened(user, (80, 24)) as ui:
        await ui.until(lambda: "p-a" in ui.app.states.tasks)
        ui.app.main_screen.choose("p-a")
        await ui.press("L")
        await ui.see("p: running, 1 of 3 steps", "✓ a", "○ b", "Proposal 1 of a: open", "┃ Use [b]tabs.")
        await ui.press("a")
        await ui.see("a proposes this change")
        await ui.press("y")
        await ui.see("p: failed", "✗ b", "The check `false` fails", "blocked", "1 of a: accepted", "To go on")
        assert "Answer a proposal" not in ui.text()
        await ui.press("r")
        await ui.until(lambda: ui.app.main_screen.table.chosen == "p")
    process.communicate()
