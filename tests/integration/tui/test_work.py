"""The TUI as a place to work, with a stand-in for an agent: who needs the user, prompts, comments and landing."""

import asyncio

import pytest
from agentguard_tui import dialogs

from support import stand_in
from support.forge import Forge
from support.tui import in_a_loop, opened
from support.user import wait_for, write


@pytest.fixture(autouse=True)
def agent_and_lasting_toasts(user, monkeypatch):
    stand_in.install(user)
    monkeypatch.setattr(dialogs, "TOAST_SECONDS", 3600)


async def inside(user, script):
    done = await asyncio.to_thread(user.ag, "exec", "job", "--", "sh", "-ec", script)
    return done.stdout


@in_a_loop
async def test_an_agent_is_started_answered_reviewed_sent_back_and_merged_in_a_small_window(user):
    user.config('check = "echo looking; test -e mended"')
    async with opened(user, (80, 24)) as ui:
        await ui.press("s")
        await ui.fill(command="fake", prompt="ask one", name="job")
        await ui.press("enter")
        await ui.see("asking for", "Delete <b>everything</b>?", "a answers", "1 asking")
        await asyncio.to_thread(user.task, "true", name="newer")
        table = ui.app.main_screen.table
        await ui.until(lambda: table.names == ["job", "newer"])
        await ui.press("j", "space")
        assert table.chosen == "job"

        await inside(user, r"printf 'a\nb\nc\n' > new; git add new; git commit -qm '[b]Add it'; touch /tmp/one")
        await ui.until(lambda: ui.row("job")["STATE"].startswith("idle") and ui.row("job")["CHANGES"] == "+3 -0")
        await ui.press("4")
        await ui.see("A new", "1 commit", "[b]Add it")
        await ui.press("c", "j", "j", "j", "v", "j", "c")
        await ui.see("Comment on new:2-3")
        await ui.fill(comment="Why these?")
        await ui.press("enter", "q")
        await ui.see("has not been sent")
        await ui.press("escape")
        await ui.see("┃ Why these?", "1 comment  not sent yet")
        await ui.press("p", "o", "ctrl+j", "k", "enter")
        await ui.until(lambda: not ui.app.screen.is_modal and "did o k" in ui.app.states.tasks["job"]["last_message"])
        typed = (await inside(user, "cat prompts.txt")).splitlines()[1]
        assert typed == "o k Address these review comments on your changes. new:2-3 > +b > +c Why these?"
        assert "not sent yet" not in ui.text()

        await ui.press("m", "c")
        await ui.see("│ looking", "Not merged", "F sends it back")
        await ui.until(lambda: ui.row("job")["CHECK"] == "failed")
        assert "new" not in user.files_on("main")
        await ui.press("F")
        await ui.see("Send back to job")
        await ui.press("enter")
        await ui.until(lambda: "did With your work" in ui.app.states.tasks["job"]["last_message"])
        assert (await inside(user, "cat prompts.txt")).endswith("The output ends: looking\n")
        await inside(user, "touch mended; git add -A; git commit -qm Mend")
        await ui.until(lambda: ui.row("job")["CHECK"] == "(failed)")
        await ui.press("m", "c")
        await ui.told("Merged into main")
        await ui.until(lambda: [ui.row("job")[label] for label in ("CHECK", "CHANGES")] == ["passed", "merged"])
        assert {"new", "mended"} <= user.files_on("main")


@pytest.mark.slow
@in_a_loop
async def test_a_conflict_goes_back_and_the_rebased_work_becomes_a_pull_request(user):
    script = '#!/bin/sh\necho "$@" > "$HOME/asked"; echo https://forge.test/a/b/pull/7\n'
    user.add_to_path(write(user.home / "bin/gh", script, 0o755).parent)
    user.git("remote", "add", "origin", (forge := Forge(user)).add("app.git"))
    user.git("fetch", "-q")
    user.ag("run", "-d", "--name", "job", "fake")
    await inside(user, "echo theirs > README; git commit -qam Theirs")
    user.commit({"README": "ours\n"})
    async with opened(user, (120, 36)) as ui:
        await ui.see("conflicts with main  README", "F sends it back", "1 idle")
        assert ui.row("job")["CONFLICTS"] == "main"
        await ui.press("F")
        await ui.see("git rebase main")
        await ui.press("enter")
        await ui.until(lambda: "did Your work conflicts" in (ui.app.states.tasks["job"]["last_message"] or ""))
        await ui.press("b", "enter")
        await ui.told("job: conflicts with main in README")
        user.commit({"README": "hello\n"})
        await ui.press("b", "enter")
        await ui.told("job: is on main")
        assert "Rebasing" not in ui.toasts()
        await ui.press("P")
        await ui.see("to agentguard/job of", "Theirs")
        await ui.press("e")
        await ui.see("Pull request for job")
        await ui.fill(title="Mine", branch="ada/job")
        await ui.press("enter")
        await ui.see("to ada/job of", "Mine")
        assert list(forge.refs("app.git")) == ["refs/heads/main"]
        await ui.press("enter")
        await ui.see("pull request  https://forge.test/a/b/pull/7")
    assert forge.refs("app.git")["refs/heads/ada/job"] == user.git("rev-parse", "agentguard/job")
    assert "--title=Mine" in (user.home / "asked").read_text()


@pytest.mark.slow
def test_in_a_real_terminal_a_task_fits_its_pane_and_has_a_shell_and_an_editor(user, terminal):
    user.env["EDITOR"] = "sh -c 'cat \"$0\" > ~/edited'"
    user.background("""echo text > 'a $(b)'; git add -A; git commit -qm A; trap 'stty size' WINCH; echo ready
        while :; do sleep 0.1; done""")
    window = terminal(rows=40, columns=100)
    window.type("agentguard tui")
    window.expect("│ 31 96")
    window.press("a")
    window.expect("40 100")
    window.press("C-]")
    wait_for(lambda: window.screen().count("│ 31 96") == 2, explain=window.screen)
    window.press("$")
    wait_for(lambda: "Tasks" not in window.screen(), explain=window.screen)
    window.type("touch by-hand; exit")
    window.expect("Tasks")
    window.press("4")
    window.expect("A by-hand")
    window.expect("m Merge")
    window.press("e")
    window.expect("reaches the task")
    assert (user.home / "edited").read_text() == "text\n"
