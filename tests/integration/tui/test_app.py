"""The TUI: keys pressed against a real daemon."""

import asyncio
import json
import select
import socket
import sqlite3
import sys
import time

import pytest
from agentguard_tui import approval_prompt, dialogs

from agentguard.client import connection, daemon_control

from support.runners import kill, kill_daemon, runner_pid
from support.servers import API, OTHER
from support.tui import in_a_loop, opened
from support.user import secret, wait_for, write

GET = f"curl -fsS https://{OTHER}/"
HELLO = "hello from the server"
# Markup, a colour, a title, a bidi mark and a byte that is not UTF-8, as printf reads them.
HOSTILE = r"[b]x[/nope]\033[31m\033]0;title\007\342\200\256\377"
SHOWN = r"[b]x[/nope]\x1b[31m\x1b]0;title\x07\u202e"


@pytest.fixture(autouse=True)
def quick_prompts_and_lasting_toasts(monkeypatch):
    monkeypatch.setattr(dialogs, "TOAST_SECONDS", 3600)
    monkeypatch.setattr(approval_prompt, "STILL_SECONDS", 0.05)


@pytest.fixture
def server(user, serve, certificates):
    """OTHER is there, and not allowed. API is allowed, but a DELETE asks."""
    server = serve(tls=certificates)
    user.defaults("network.presets = []")
    user.config(f"""approvals.timeout = "10m"
        [network]
        allow = ["{API}"]
        deny = ["bad.example.test"]
        rules = [{{ host = "{API}", methods = ["DELETE"], action = "ask" }}]
        extra_ca = ["{certificates.ca}"]
        resolve = {{ "{OTHER}:443" = "{server.address}", "{API}:443" = "{server.address}" }}
    """)
    return server


class Shell:
    """A task that runs what it is told."""

    def __init__(self, user, name="t"):
        self._process = user.start("run", "--name", name, "sh", text=True, bufsize=1)

    def begin(self, line):
        self._process.stdin.write(f"{line}\n")


@in_a_loop
async def test_a_blocked_curl_completes_after_y_and_fails_after_n(user, server):
    async with opened(user, (80, 24)) as ui:
        for key, name in (("y", "allowed"), ("n", "denied")):
            user.ag("run", "-d", "--name", name, *GET.split())
            await ui.see(f"{name} wants to connect to {OTHER}:443", "Anything that the task can read", "m left")
            assert ui.row(name)["STATE"].startswith("waiting ")
            assert server.connections == (key == "n")
            await ui.armed()
            await ui.press(key)
            await ui.until(lambda: not ui.app.states.approvals)
            assert (user.wait(name)["exit_code"] == 0) == (key == "y")
            assert (HELLO in user.ag("logs", name).stdout) == (key == "y")
        assert server.connections == 1


@in_a_loop
@pytest.mark.slow
async def test_a_key_meant_for_something_else_answers_nothing(user, server, monkeypatch):
    shell = Shell(user)
    async with opened(user) as ui:

        async def refused(*keys):
            """From a prompt that would take a yes, to one that does not."""
            await ui.armed()
            with monkeypatch.context() as patch:
                patch.setattr(approval_prompt, "STILL_SECONDS", 3600)
                await ui.press(*keys)
                assert not ui.app.main_screen.prompt.armed
                await ui.until(lambda: all(worker.name != "_resolve" for worker in ui.app.workers))
            assert user.approvals()
            await ui.press("escape")

        monkeypatch.setattr(approval_prompt, "STILL_SECONDS", 3600)
        shell.begin(f"{GET} & curl -fsS -X DELETE https://{API}/x")
        await ui.see("and 1 more")
        await ui.press("y", "t", "exclamation_mark", "n")  # it has only just appeared
        await ui.click("Choice.yes")
        monkeypatch.setattr(approval_prompt, "STILL_SECONDS", 0.05)
        await ui.press("escape")
        await refused("h", "e", "y")
        await refused("slash", "y", "enter", "y")
        await refused("question_mark", "y", "escape", "y")
        assert (len(user.approvals()), server.requests) == (2, [])
        await refused("y", "y")  # the first is an answer; the second must not be one to the next question
        await ui.until(lambda: len(server.requests) == 1)
        assert len(user.approvals()) == 1
        await ui.until(lambda: len(ui.app.states.approvals) == 1 and "and 1 more" not in ui.text())
        await ui.armed()
        await ui.click("Choice.yes")
        await ui.until(lambda: len(server.requests) == 2)


@in_a_loop
@pytest.mark.slow
async def test_a_yes_for_the_task_or_always_shows_in_the_policy(user, server):
    shell = Shell(user)
    async with opened(user, (100, 40)) as ui:
        await ui.press("5")
        await ui.until(lambda: "bad.example.test" in ui.pane() and ".envrc" in ui.pane())
        for key, url, allowed in (("t", f"https://{OTHER}/", f"{OTHER}:443"), ("!", "http://b.example.test/", "b.")):
            shell.begin(f"curl -fsS -m 60 {url} &")
            await ui.see(f"allow all connections to {allowed}")
            await ui.armed()
            await ui.press(key)
            await ui.until(lambda allowed=allowed: f", {allowed}" in ui.pane())
    config = (user.home / ".config/agentguard/config.toml").read_text()
    assert "b.example.test:80" in config
    assert config.count(OTHER) == 1


@in_a_loop
async def test_a_question_that_does_not_fit_is_answered_only_where_all_of_it_can_be_read(user, server):
    Shell(user).begin(f"curl -fsS -X DELETE 'https://{API}/x?{'a' * 450}&end=1'")
    async with opened(user, (80, 24)) as ui:
        await ui.see("y Read all of it")
        assert "end=1" not in ui.text()
        await ui.armed()
        await ui.press("y")
        await ui.see("Inbox · 1", "end=1")
        assert (len(user.approvals()), server.requests) == (1, [])
        await ui.armed()
        await ui.press("y")
        await ui.until(lambda: server.requests)
        await ui.see("Nothing waits")


@in_a_loop
@pytest.mark.slow
async def test_a_command_is_asked_about_and_an_alert_is_marked_listed_and_told(user):
    user.config('commands = { ask = ["touch *"], deny = ["true *"] }\napprovals.timeout = "10m"')
    shell = Shell(user)
    async with opened(user, (120, 30)) as ui:
        shell.begin("touch asked; echo went on")
        await ui.see("t wants to run touch asked", "with the task's rights")
        assert ui.row("t")["TASK"] == "t"
        await ui.armed()
        await ui.press("y")
        await ui.see("│ went on")
        shell.begin("for n in 1 2 3; do /bin/true '[/nope]'; done")
        await ui.press("6")
        await ui.see("▲ t", "▲ 1 with alerts", "6 Info ▲1", "'[/nope]' (3 times)")
        assert ui.toasts().count("▲ t: command: ") == 1
    async with opened(user) as ui:
        await ui.see("▲ t")


@in_a_loop
@pytest.mark.slow
async def test_the_panes_follow_a_running_task(user, server):
    shell = Shell(user)
    async with opened(user, (140, 40)) as ui:
        shell.begin("echo one; echo two >&2")
        await ui.see("│ one", "│ two")
        await ui.press("2")
        shell.begin(f"curl -s https://{API}/; curl -s https://bad.example.test/")
        await ui.see(f"allowed  {API}:443", "refused  bad.example.test:443")
        await ui.press("3")
        shell.begin("echo 'x = 1' >> src/app.py; echo 'export A=1' > .envrc")
        await ui.see("changed  src/app.py", ".envrc   PROTECTED", "3 Files ▲1")
        await ui.press("right")
        await ui.see("2 + x = 1", "HELD: ")
        shell.begin("echo 'def later(): pass' >> src/app.py")
        await ui.see("3 + def later(): pass")
        line = next(line for line in ui.app.main_screen.details.view.lines if "def later" in line.plain)
        assert "def" in [line.plain[span.start : span.end] for span in line.spans if span.style]
        shell.begin("python3 -c 'x = b\"x\" * 60_000_000\nwhile True: pass'")
        usage = ui.app.states.usage["t"]
        await ui.until(lambda: usage.cpu and usage.cpu[-1] > 0.02 and usage.memory[-1] > 60e6)
        row = ui.row("t")
        assert [row[label] for label in ("REPO", "AGENT", "BACKEND", "STATE", "FILES", "HELD")] == [
            *("project", "sh", "jail", "running", "2", "1")
        ]
        await ui.click("#tab-info")
        await ui.see("of memory", "profile standard", "k received", "│ CPU ", "│ memory ")


@in_a_loop
async def test_a_task_goes_from_start_to_removal_by_the_keyboard(user):
    async with opened(user, (80, 24)) as ui:
        await ui.see("No tasks yet", "agentguard run claude")
        await ui.press("s")
        await ui.fill(command="no-such-program", name="job")
        await ui.press("enter")
        await ui.see("command not found", "job")  # and what was typed is still there
        await ui.fill(command="sh -c 'echo a > a; echo b > .envrc; echo ready; exec sleep 600'")
        await ui.press("enter")
        await ui.see("│ ready", "a Attach")
        await ui.press("m", "d", "x", "escape")  # the first two are not for a running task
        assert user.show("job")["state"] == "running"
        await ui.press("x", "enter")
        await ui.see("stopped", "r Resume")
        await ui.press("r")
        await ui.fill(command="touch more")
        await ui.press("enter")
        await ui.until(lambda: (ui.row("job")["STATE"], ui.row("job")["CHANGES"]) == ("finished", "+1 -0"))
        await ui.press("d", "enter")
        await ui.see("exists nowhere else: held .envrc")
        await ui.press("enter", "d", "escape", "R")  # only D discards
        await ui.see("Held in job", "1 + b")
        assert ".envrc" not in user.files_on("agentguard/job")
        await ui.press("enter")
        await ui.until(lambda: "Released" in ui.toasts())
        await ui.press("m", "enter")
        await ui.until(lambda: "Merged into main: 3 files" in ui.toasts())
        assert {"a", "more", ".envrc"} <= user.files_on("main")
        await ui.press("d", "enter")
        await ui.see("No tasks yet")
    user.assert_nothing_left()


@in_a_loop
async def test_held_files_are_answered_in_the_inbox_and_a_failure_is_told(user):
    user.task("echo one > .envrc; mkdir .vscode; echo two > .vscode/tasks.json; echo theirs > README")
    user.commit({"README": "ours\n"})
    user.ag("daemon", "stop")
    async with opened(user) as ui:
        await ui.see("2 in the inbox")
        await ui.press("y", "i")
        await ui.see("1 + one", "y Release")
        await ui.armed()
        await ui.press("n")
        await ui.see("1 + two")
        await ui.armed()
        await ui.press("y")
        await ui.see("Nothing waits")
        assert user.show("t")["held"] == [".envrc"]
        await ui.press("escape", "m", "enter")
        await ui.until(lambda: "That did not work" in ui.toasts() and "README" in ui.toasts())
        await ui.press("d", "enter")
        await ui.see("Discard its work?")
        await ui.press("D")
        await ui.see("No tasks yet")


@in_a_loop
async def test_an_agents_text_stays_text_everywhere(user, server):
    async with opened(user, (160, 40)) as ui:
        script = f"""text=$(printf '{HOSTILE}'); name=$(echo "$text" | tr / _); mkdir .vscode
            echo "$text" > ".vscode/$name"; printf '[b]x[/nope]\\342\\200\\256after \\033]0;title\\007ready\\n'
            curl -sg -X DELETE 'https://{API}/x?[/nope]'; sleep 600"""
        user.background(script)
        name = SHOWN.replace("/", "_")

        async def shows(keys, *texts):
            await ui.press(*keys)
            await ui.see(*texts)
            assert ui.text().replace("\n", "").isprintable()

        await shows("1", r"[b]x[/nope]\u202eafter ready", "query: ")
        await ui.until(lambda: name in ui.toasts())
        await ui.armed()
        await ui.press("n")
        await ui.until(lambda: "Denied DELETE" in ui.toasts() and "▲ t: refused" in ui.toasts())
        await shows("3", name)
        await shows("4", name, f"1 + {SHOWN}")
        user.ag("stop", "t")
        await ui.see("1 ended")
        ui.app.states.toasts.clear()
        await shows("3", name, "HELD")
        await shows("6", f"held        .vscode/{name}")
        await shows("m", "stays out:", f"│          .vscode/{name}")
        await shows(["escape", "R"], "Held in t", f"1 + {SHOWN}")
        await shows(["escape", "i"], f"t has changed .vscode/{name}")
        await ui.armed()
        await shows("y", "Nothing waits", "Released", f".vscode/{name[:20]}")


@in_a_loop
@pytest.mark.slow
async def test_it_outlives_its_daemon_and_starts_one_only_when_told_or_for_a_runner(user, monkeypatch):
    def meets_the_ending_daemon(*_, **__):
        monkeypatch.setattr(daemon_control, "begin_again", begin_again)
        raise connection.daemon_gone()

    begin_again = daemon_control.begin_again
    monkeypatch.setattr(daemon_control, "begin_again", meets_the_ending_daemon)
    user.background("echo work > work; echo ready; sleep 600")
    async with opened(user) as ui:
        await ui.see("│ ready")
        seen = ui.app.states.snapshots
        kill_daemon(user)
        await ui.until(lambda: ui.app.states.snapshots == seen + 1 and not ui.app.states.daemon_problem)
        await ui.see("│ ready", "1 running")
        kill(runner_pid(user))
        await ui.press("4")
        await ui.see("cut short", "1 + work")
        user.ag("daemon", "stop")
        await ui.see("The daemon is not running")
        await ui.press("1", "2", "3")
        await asyncio.sleep(1)
        assert not json.loads(user.ag("daemon", "status", "--json", status=None).stdout)["running"]
        user.task("true", name="later")
        await ui.see("later", "2 ended")

        seen = ui.app.states.snapshots
        await asyncio.to_thread(user.ag, "daemon", "restart")
        await ui.until(lambda: ui.app.states.snapshots == seen + 1)


@in_a_loop
async def test_it_leaves_nothing_at_systemds_socket_that_would_undo_a_stop(user):
    user.data.mkdir(parents=True)
    with socket.create_server(str(user.data / "control.sock"), family=socket.AF_UNIX) as listener:
        script = 'exec 3<&0 </dev/null; LISTEN_PID=$$ exec "$0" daemon run'
        with user.start_program("sh", "-c", script, user.program, stdin=listener):
            user.background("trap 'sleep 0.3; exit' TERM; echo ready; sleep 600 & wait")
            async with opened(user) as ui:
                await ui.see("│ ready")
                with user.start("daemon", "stop"):
                    while not ui.app.states.daemon_problem:
                        await ui.press("2", "1")
                assert not select.select([listener], [], [], 0)[0]


def multiply(user, count):
    """Records enough for a long table, from the one task that there is."""
    user.ag("daemon", "stop")
    with sqlite3.connect(user.data / "state.db") as database:
        record, frozen = database.execute("SELECT record, frozen FROM tasks").fetchone()
        for name in (f"copy-{number:02}" for number in range(count - 1)):
            copy = {**json.loads(record), "name": name, "directory": name}
            database.execute("INSERT INTO tasks VALUES (?, ?, ?)", (name, json.dumps(copy), frozen))
    database.close()


@in_a_loop
@pytest.mark.slow
async def test_a_hundred_tasks_in_a_small_window_by_key_mouse_filter_and_palette(user):
    user.task("true")
    multiply(user, 100)
    async with opened(user, (80, 24)) as ui:
        table = ui.app.main_screen.table
        await ui.see("Tasks · 100", "STATE", "TITLE", "q Quit")
        await ui.press("G", "k")
        await ui.see("  copy-98", "─ copy-97")
        user.task("true", name="newer")
        await ui.see("Tasks · 101", "  copy-97")
        assert table.chosen == "copy-97"
        await ui.press("slash", *"y-4", "enter")
        await ui.see("Tasks · 10 of 101")
        await ui.press("g")
        await ui.click(table, offset=(5, 4))
        await ui.see("─ copy-42")
        await ui.press("colon", *"to newer")
        await ui.see("Go to newer")
        await ui.press("enter")
        await ui.see("Tasks · 101", "─ newer")
        await ui.press("z")
        await ui.until(lambda: "Tasks · " not in ui.text())
        await ui.press("escape", "question_mark")
        await ui.see("Merge, squash or apply")
        await ui.press("escape", "ctrl+t")
        await ui.until((user.data / "tui.json").exists)
    async with opened(user) as ui:
        assert not ui.app.current_theme.dark


@pytest.mark.slow
def test_the_start_dialog_takes_the_rest_of_the_line_as_an_agents_prompt(user, terminal):
    user.add_to_path(write(user.home / "bin/claude", "#!/bin/sh\n", 0o755).parent)
    user.env["ANTHROPIC_API_KEY"] = "made-up-key-for-a-stand-in"
    window = terminal(rows=24, columns=80)
    window.type("agentguard tui")
    window.expect("No tasks yet")
    window.press("s")
    window.expect("Start a task")
    window.press("claude Fix the user's login")
    window.press("Enter")
    (task,) = wait_for(user.tasks, explain=window.screen)
    assert task["command"] == ["claude", "Fix the user's login"]
    wait_for(lambda: "Start a task" not in window.screen(), explain=window.screen)
    window.press("s")
    window.expect("Start a task")
    window.press("claude -c What's left?")
    window.expect("Runs claude -c with the prompt: What's left?")


def test_in_a_real_terminal_it_answers_attaches_comes_back_and_quits(user, server, terminal):
    window = terminal(rows=24, columns=80)
    window.type("agentguard tui")
    window.expect("No tasks yet")
    window.press("s")
    window.expect("Start a task")
    window.press("env PS1='inside$ ' sh", "Tab", "Tab", "t", "Enter")  # all at once, as over a slow line
    window.expect("│ inside$")
    window.press("/", "run", "Enter")
    window.expect("Filter: run")
    window.expect("a Attach")
    window.press("a")
    wait_for(lambda: "Tasks" not in window.screen() and "inside$" in window.screen(), explain=window.screen)
    window.type(GET)
    user.asked()
    window.press("C-]")
    window.expect("y Allow once")

    def answered():
        """A key that comes too early only makes the prompt wait longer."""
        window.press("y")
        time.sleep(1.5)
        return server.requests

    wait_for(answered, 60)
    window.expect(f"│ {HELLO}")
    window.press("q")
    window.expect_prompt()
    assert window.flags("alternate_on", "mouse_any_flag", "cursor_flag") == ["0", "0", "1"]
    assert user.show("t")["state"] == "running"


def test_without_a_terminal_it_says_so(user):
    assert "tui needs a terminal" in user.ag("tui", status=125).stderr


def test_a_crash_report_holds_no_variable(user):
    code = """if True:
        import os
        from agentguard_tui.app import AgentGuard
        async def fail(pilot):
            pilot.app.call_later(lambda key=os.environ["KEY"]: 1 / 0)
        AgentGuard().run(headless=True, auto_pilot=fail)"""
    said = user.call(sys.executable, "-c", code, env={"KEY": (key := secret())}).stderr
    assert "ZeroDivisionError" in said
    assert key not in said


@pytest.mark.parametrize(
    ("package", "strangers"),
    [
        ("agentguard.cli", "agentguard_tui textual rich"),
        ("agentguard.daemon", "agentguard_tui textual"),
        ("agentguard_tui", "tui agentguard.daemon agentguard.cli agentguard.policy agentguard.gate"),
    ],
)
def test_the_core_and_the_tui_load_nothing_of_each_other(user, package, strangers):
    code = f"""import importlib, pkgutil, sys, {package}
for found in pkgutil.iter_modules({package}.__path__): importlib.import_module("{package}." + found.name)
print(*sys.modules)"""
    loaded = set(user.call(sys.executable, "-c", code).stdout.split())
    assert f"{package}.main" in loaded
    assert not loaded & set(strangers.split())
