"""The `tui` command. It execs the TUI, so that the core never imports it."""

import argparse
import os

from agentguard import paths
from agentguard.errors import AgentGuardError


def tui(args: argparse.Namespace) -> int:
    if not (os.isatty(0) and os.isatty(1) and os.isatty(2)):
        raise AgentGuardError(
            "tui needs a terminal.", "For a script: agentguard ls --json, agentguard approvals --json"
        )
    command = paths.python_command("agentguard_tui.main")
    os.execv(command[0], command)
