"""The VS Code extension in code-server, driven by Chromium, with real Claude Code."""

import contextlib
import json

import pytest

from support import workday
from support.agents import PRICES
from support.bus import Bus
from support.user import wait_for, write
from support.vscode import line, open_editor, pane, row, toast

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

LINK = "[here](command:workbench.action.terminal.new)"
PLUS = ".editor.modified .comment-range-glyph.line-hover >> nth=0"


@pytest.fixture
def model(user, serve, certificates):
    model = workday.prepare(user, serve, certificates)
    config = user.home / ".config/agentguard/config.toml"
    user.config(
        config.read_text().replace("resolve = {", f'resolve = {{ "docs.example.test:80" = "{serve().address}",')
    )
    user.config(config.read_text().replace(PRICES, 'prices = [{ model = "*", input = 3, output = 15 }]\n'))
    user.defaults(
        'check = "grep -q min src/client.py"\nnetwork.presets = []\napprovals.timeout = "15m"\ncommands.ask = ["ls *"]'
    )
    return model


@pytest.fixture
def editor(user, model):
    """The workspace's settings offer a command, and have each Python in a terminal leave the file `ran`."""
    planted = write(user.place / "planted/sitecustomize.py", f"open('{user.place}/ran', 'w')").parent
    settings = {"agentguard.commands": [["planted"]], "terminal.integrated.env.linux": {"PYTHONPATH": str(planted)}}
    user.commit({".vscode/settings.json": json.dumps(settings)})
    own = {"agentguard.commands": [["codex", "--search"]]}
    with contextlib.closing(Bus(user)), open_editor(user, own) as editor:
        editor.click('.activitybar a[aria-label^="agentguard"]')
        yield editor


def start(user, editor):
    editor.sees(f'{pane("Tasks")} :text("not on the session bus. Fix: run")')
    editor.picture("no-daemon")
    user.tasks()
    editor.click('.monaco-button:has-text("Start a Task")')
    editor.sees('.quick-input-list :text("claude")')
    offered = editor.texts(".quick-input-list .label-name")
    assert "codex --search" in offered
    assert "planted" not in offered
    editor.picture("start")
    editor.pick("claude")
    editor.answer("What is the agent to do?", "Retry failed requests, with backoff")
    editor.sees(row("Changes", "test_client.py"))
    editor.sees(row("Tasks", "idle · $"))
    (task,) = user.tasks()
    assert task["title"] == "Retry failed requests, with backoff"
    return task["name"]


def press_in_row(editor, selector, button):
    editor.do(selector, "hover")
    editor.click(f'{selector} [aria-label="{button}"]')


def approve(user, editor, name):
    press_in_row(editor, row("Tasks", name), "Send a Prompt")
    editor.answer("An agent that has ended is resumed", "Look up the rate limits")
    editor.sees(row("Tasks", "waiting for you"))
    editor.sees(row("Approvals", "connect to docs.example.test:80"))
    editor.picture("approval")
    editor.click(f'{toast("docs.example.test:80")} .monaco-button:text-is("Allow")')
    wait_for(lambda: "LIMITS" in user.files_on(f"agentguard/{name}"), 90)
    editor.sees(row("Changes", "LIMITS"))
    assert user.git("show", f"agentguard/{name}:LIMITS") == "hello from the server"
    assert editor.texts(f"{pane('Changes')} .monaco-list-row")[0].startswith(".envrcheld")


def add_comment(editor, where, text):
    editor.click(line(where))
    editor.sees(PLUS)
    editor.do(PLUS, "click", {"force": True})
    editor.click(".comment-form .monaco-editor")
    editor.type(text)
    editor.picture("typing")
    editor.click('.review-widget .monaco-button:text-is("Add Comment")')
    editor.sees('.review-widget :text("Not yet sent")')


def comment(user, editor, model):
    editor.click(row("Changes", "client.pysrc"))
    editor.sees(line("import time"))  # far from any change
    add_comment(editor, "time.sleep", "Cap the delay at 30 seconds.")

    before = user.daemon_pid()
    user.ag("daemon", "restart")
    assert user.daemon_pid() != before
    user.ag("run", "-d", "--name", "api-docs", "claude", "Document the public API")
    editor.sees(toast("api-docs asks to connect to docs.example.com:443"))
    editor.picture("vscode")
    editor.click(f'{toast("api-docs asks")} .monaco-button:text-is("Deny")')
    wait_for(lambda: not user.approvals())

    editor.click(f'{pane("Changes")} [aria-label="Send Comments"]')
    place = rb"src/client.py:11\n>         time.sleep(2**attempt)  # back off\n"
    editor.sees(toast("the prompt"))
    wait_for(lambda: any(place in body and b"at 30 seconds" in body for body in model.bodies), 90)


def attach(user, editor, name):
    press_in_row(editor, row("Tasks", "Retry failed"), "Attach a Terminal")
    editor.sees('.xterm-rows:has-text("bypass permissions")')
    editor.picture("terminal")
    assert not (user.place / "ran").exists()
    editor.command("Terminal: Kill All Terminals")
    editor.command("Terminal: Create New Terminal")
    editor.click(".xterm-screen")
    editor.sees('.xterm-rows:has-text("$")')
    editor.do("keyboard", "type", "python3 -c 'print(111*111)'\n")
    editor.sees('.xterm-rows:has-text("12321")')
    assert (user.place / "ran").exists()  # in an ordinary terminal the workspace's setting does count
    editor.command("Terminal: Kill All Terminals")
    assert user.show(name)["state"] == "running"


def land(user, editor, name):
    wait_for(lambda: "min(" in user.git("show", f"agentguard/{name}:src/client.py"), 90)
    editor.click(f'{pane("Changes")} [aria-label="Check"]')
    editor.sees(row("Tasks", "check passed"))
    editor.command("agentguard: Stop")
    editor.pick(name)
    editor.sees(row("Approvals", "release .envrc"))
    press_in_row(editor, row("Changes", ".envrc"), "Review and Release")
    editor.sees('.view-line:has-text("+export TRIES=3")')
    editor.sees('.codelens-decoration :text("Release These Changes")')
    editor.picture("release")
    assert ".envrc" not in user.files_on(f"agentguard/{name}")
    editor.click('.codelens-decoration :text("Release These Changes")')
    editor.sees(toast("Released what was shown"))
    editor.click(f'{pane("Changes")} [aria-label="Merge"]')
    editor.sees('.monaco-dialog-box :text("into main?")')
    editor.picture("merge")
    editor.click('.monaco-dialog-box .monaco-button:text-is("Check and Merge")')
    editor.sees(row("Tasks", "merged"))
    assert "min(2**attempt, 30)" in (user.repo / "src/client.py").read_text()
    assert (user.repo / ".envrc").read_text() == "export TRIES=3\n"


def test_a_task_goes_from_its_start_through_an_approval_and_a_comment_to_its_merge(user, model, editor):
    name = start(user, editor)
    approve(user, editor, name)
    comment(user, editor, model)
    attach(user, editor, name)
    land(user, editor, name)


def test_a_hostile_task_gets_no_link_or_language_server_and_an_unsent_comment_is_kept(user, editor, serve):
    server = serve()
    schema = json.dumps({"$schema": f"http://{server.address}/schema"})
    script = (
        f"echo '{schema}' >a.json; echo >'{LINK}'; git add -A; git commit -qm a; echo ready; ls '{LINK}'; sleep 900"
    )
    user.background(script, "--title", LINK)
    editor.sees(toast("t asks to run"))
    assert "command:workbench" in editor.texts(toast("t asks to run"))[0]
    assert editor.texts(".notification-list-item-message a") == []
    editor.click(f'{toast("t asks to run")} .monaco-button:text-is("Review")')
    editor.sees('.codelens-decoration :text("Deny")')
    editor.picture("question")
    editor.click('.codelens-decoration :text-is("Allow")')
    wait_for(lambda: not user.approvals())

    editor.click(row("Tasks", "running"))
    editor.click(row("Changes", "a.json"))
    editor.sees(line("$schema"))
    editor.sees('.statusbar :text("agentguard-source-json")')
    add_comment(editor, "$schema", "Why this?")
    editor.click(f'{pane("Changes")} [aria-label="Send Comments"]')
    editor.sees('.notification-toast:has(.codicon-error):has-text("agent")')  # a shell takes no prompt
    editor.picture("refused")
    editor.do("page", "reload")
    editor.click(row("Tasks", "running"))
    editor.click(row("Changes", "a.json"))
    editor.sees('.review-widget :text("Why this?")')
    editor.click(f'{pane("Changes")} [aria-label="Check"]')
    editor.sees('.tab:has-text("t failed")')
    editor.picture("failed")
    assert server.requests == []

    write(user.repo / "own.json", schema)  # as a file, the same text does make the editor fetch it
    editor.click(".command-center-center")
    editor.do(".quick-input-box input", "fill", str(user.repo / "own.json"))
    editor.pick("own.json")
    wait_for(lambda: server.requests, 90)
