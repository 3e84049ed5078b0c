"""The `login` command."""

import argparse

from agentguard.cli import output
from agentguard.cli.stdio import StdioRelay
from agentguard.cli.terminal import DetachKey, UserTerminal
from agentguard.client import connection
from agentguard.errors import AgentGuardError


def login(args: argparse.Namespace) -> int:
    agent, caller = args.agent, connection.caller()
    if args.remove:
        if connection.ask("logout", agent=agent, caller=caller):
            output.note(f"agentguard: forgot the login of {agent}. A running task keeps its token until that expires.")
        else:
            output.note(f"agentguard: {agent} has no login here.")
        return 0
    link = connection.begin("login", agent=agent, caller=caller)
    connection.answer(link)
    output.note(
        f"agentguard: {agent} signs in inside a sandbox. Open its link in your browser, and paste the code here."
    )
    terminal = UserTerminal()
    kept = StdioRelay(link, terminal, DetachKey("none"), "the login sandbox").run(
        {"op": "go", "terminal": terminal.describe()}
    )
    if kept is None:
        raise AgentGuardError("the terminal has gone, so nothing has changed.", "Try again.")
    output.note(
        f"agentguard: later tasks of {agent} use this login, unless you give them a key.",
        "  Its access token is within their reach.",
        f"  To forget it: agentguard login {agent} --remove",
    )
    return 0
