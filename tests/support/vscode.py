"""Runs the VS Code extension's scripts, and the extension itself in code-server with a real browser."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support.isolation import CHECKOUT
from support.requirements import need, skip_without
from support.user import wait_for, write

EXTENSION = CHECKOUT / "editors/vscode"
_SETTINGS = {
    "workbench.startupEditor": "none",
    "workbench.colorTheme": "Default Dark Modern",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.view.alwaysShowHeaderActions": True,
    "chat.disableAIFeatures": True,
    "comments.openView": "never",
    "git.enabled": False,
    "extensions.autoCheckUpdates": False,
    "extensions.autoUpdate": False,
    "telemetry.telemetryLevel": "off",
    "terminal.integrated.gpuAcceleration": "off",  # so that its text is in the page
}


def npm_run(script, place):
    """Run a script of its package.json. What it builds goes into `place`."""
    npm, _ = need("npm"), need("dbus-daemon")
    if not (EXTENSION / "node_modules").exists():
        skip_without("npm")  # tests/run installs them
    env = {"PATH": os.environ["PATH"], "HOME": place, "OUT": place, "TMPDIR": place}
    command = [npm, "run", "--no-update-notifier", script]
    done = subprocess.run(command, cwd=EXTENSION, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Editor:
    """A window on the user's repository. Its selectors are Playwright's, and each call waits for its element."""

    def __init__(self, browser):
        self._browser = browser

    def do(self, target, method, *args):
        print(json.dumps([target, method, *args]), file=self._browser.stdin, flush=True)
        answer = json.loads(self._browser.stdout.readline() or pytest.fail("the browser has ended"))
        if "error" in answer:
            if method != "screenshot":
                self.picture("failure")
            pytest.fail(answer["error"])
        return answer["value"]

    def picture(self, name):
        if directory := os.environ.get("PICTURES"):
            self.do("page", "screenshot", {"path": f"{directory}/{name}.png"})

    def click(self, selector):
        self.do(f"{selector} >> visible=true >> nth=0", "click")

    def sees(self, selector):
        self.do(f"{selector} >> visible=true >> nth=0", "waitFor")

    def texts(self, selector):
        return [text.replace("\xa0", " ") for text in self.do(selector, "allInnerTexts")]

    def type(self, text):
        self.do("keyboard", "insertText", text)

    def pick(self, label):
        self.click(f'.quick-input-list .monaco-list-row .label-name:has-text("{label}")')

    def command(self, title):
        self.click(".command-center-center")
        self.do(".quick-input-box input", "fill", f">{title}")
        self.pick(title)

    def answer(self, question, text):
        self.sees(f'.quick-input-message:has-text("{question}")')
        self.do(".quick-input-box input", "fill", text)
        self.do("keyboard", "press", "Enter")


def pane(title):
    return f'.pane:has(.pane-header h3.title:text-is("{title}"))'


def row(title, text):
    return f'{pane(title)} .monaco-list-row:has-text("{text}")'


def toast(text):
    return f'.notification-toast:has-text("{text}")'


def line(text, side="modified"):
    return f'.monaco-diff-editor .editor.{side} .view-line:has-text("{text}")'


@contextlib.contextmanager
def _running(command, **options):
    with subprocess.Popen(command, start_new_session=True, text=True, **options) as process:
        try:
            yield process
            if process.stdin:
                process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


@contextlib.contextmanager
def open_editor(user, own_settings):
    server, library = Path(need("code-server")), Path(need("playwright-core")).resolve().parent
    place = user.place / "editor"
    place.mkdir()
    npm_run("build", place)
    shutil.copytree(place / "extension", place / "extensions/agentguard")
    write(place / "data/User/settings.json", json.dumps(_SETTINGS))
    write(place / "data/Machine/settings.json", json.dumps(own_settings))
    write(user.home / ".profile", f"PATH={user.env['PATH']}\n")  # the editor asks a login shell
    command = [server, "--auth=none", "--bind-addr=127.0.0.1:0", "--disable-telemetry", "--disable-update-check"]
    command += ["--disable-workspace-trust", f"--user-data-dir={place}/data", f"--extensions-dir={place}/extensions"]
    env = user.env | {"PATH": f"{server.parent}:{user.env['PATH']}"}  # for the Node that it comes with
    env["EXTENSIONS_GALLERY"] = "{}"
    driver = [need("node"), Path(__file__).with_name("browser.cjs"), library, need("chromium")]
    log = place / "server.log"
    with (
        log.open("w") as output,
        _running(command, env=env, cwd=place, stdout=output, stderr=output),
        _running(driver, env=user.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as browser,
    ):
        address = wait_for(lambda: re.search(r"listening on (http://\S+)", log.read_text()), 120, log.read_text)[1]
        editor = Editor(browser)
        editor.do("page", "goto", f"{address}?folder={user.repo}")
        yield editor
