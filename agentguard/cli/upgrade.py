"""Deals with a running daemon of another release than the command line's."""

import os
import re

from agentguard import __version__
from agentguard.cli import output
from agentguard.client import connection, daemon_control
from agentguard.errors import AgentGuardError


def _numbers(release: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", release)))


def offer_restart(running: str) -> None:
    """Say that the daemon is the release `running`. If that is older, offer to restart it."""
    output.note(f"agentguard: this is release {__version__}, but the running daemon is {running}.")
    if _numbers(running) > _numbers(__version__):
        output.note("  Upgrade this installation, or to go back: agentguard daemon restart")
        return
    try:
        status = connection.ask_if_running("status")
        if status and daemon_control.tasks_in_the_way(status):
            output.note("  When its tasks have ended: agentguard daemon restart")
        elif status and os.isatty(1) and output.can_ask() and output.agrees("Restart it now? No task is stopped."):
            daemon_control.restart()
        else:
            output.note("  To replace it: agentguard daemon restart")
    except AgentGuardError as failure:
        output.failure(failure)  # the command itself may still work
