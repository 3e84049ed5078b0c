"""Runs each command of docs/day.md, with the real agents and a mock model."""

import re
from pathlib import Path

import pytest

from support import workday
from support.forge import Forge
from support.isolation import CHECKOUT
from support.user import wait_for, write

COMMANDS = re.findall(r"^\$ (.*)", (CHECKOUT / "docs/day.md").read_text(), re.MULTILINE)
URL = "https://github.com/ada/billing/pull/7"


@pytest.mark.slow
def test_the_manuals_first_page_lands_all_its_tasks(user, serve, certificates, terminal):
    workday.prepare(user, serve, certificates)
    user.git("remote", "add", "origin", (forge := Forge(user)).add("billing.git"))
    user.git("push", "-qu", "origin", "main")
    user.add_to_path(write(user.home / "bin/gh", f"#!/bin/sh\necho {URL}\n", 0o755).parent, Path(user.program).parent)
    for command in COMMANDS:
        print("$", command)
        if " attach " in command:
            (window := terminal(rows=30, columns=100)).type(command)
            window.expect(workday.QUESTION)
            window.press("Enter")
            wait_for(lambda: user.show("invoice-ids")["activity"] == "idle", 90, window.screen)
            window.press("C-]")
            window.expect_prompt()
        else:
            print(user.sh(f"({command}) 2>&1", input="y\n", timeout=240))
    assert user.git("show", "main:src/tax.py") == "RATE = 0.2"
    assert "min(2**attempt, 30)" in user.git("show", "main:src/client.py")
    assert forge.refs("billing.git")["refs/heads/agentguard/invoice-ids"] == user.git(
        "rev-parse", "agentguard/invoice-ids"
    )
    assert [(task["name"], task["pull_request"]) for task in user.tasks()] == [("invoice-ids", URL)]
