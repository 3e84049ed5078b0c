"""The `exec` command, which runs another command in a running task."""

from __future__ import annotations

import os

from agentguard.cli import output
from agentguard.cli.stdio import StdioRelay
from agentguard.cli.terminal import DetachKey, UserTerminal
from agentguard.client import connection
from agentguard.errors import AgentGuardError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

_MAX_SECONDS = 1e9


def _seconds(duration: str | None) -> float | None:
    if duration is None:
        return None
    from agentguard.util.durations import seconds

    try:
        return min(seconds(duration), _MAX_SECONDS)
    except ValueError as error:
        raise AgentGuardError(f"--timeout cannot be {duration}.", f"W{str(error)[1:]}.") from None


def _variables(given: list[str], terminal: UserTerminal) -> dict[str, str]:
    """Return the variables from `--env`, plus our TERM and COLORTERM, which may differ from the task's."""
    env = {name: os.environ[name] for name in ("TERM", "COLORTERM") if terminal.streams and name in os.environ}
    for name, has_value, value in (one.partition("=") for one in given):
        if not name or not has_value:
            raise AgentGuardError(f"--env cannot be {name}{has_value}{value}.", "Write NAME=VALUE.")
        env[name] = value
    return env


def execute(args: Namespace) -> int:
    if not args.command or not args.command[0]:
        raise AgentGuardError("there is no command to run.", f"Name one, as in: agentguard exec {args.task} -- bash")
    terminal = UserTerminal()
    call = {
        "op": "exec",
        "argv": args.command,
        "env": _variables(args.env, terminal),
        "directory": args.cwd or "",
        "timeout": _seconds(args.timeout),
        "terminal": terminal.describe(),
        "joined": os.path.sameopenfile(1, 2),
    }
    link = connection.begin("errands", name=args.task, watching=True)
    if (ended := StdioRelay(link, terminal, DetachKey("none"), args.task).run(call)) is None:
        return 128 + 1  # the terminal has gone, and the command goes with us
    if "errno" in ended:
        where = args.cwd or "its directory"
        raise AgentGuardError(
            f"cannot run it in {where}: {os.strerror(ended['errno'])}.", "Name a directory in the task."
        )
    if "unrunnable" in ended:
        message, fix = ended["unrunnable"]
        raise AgentGuardError(message, fix, ended["exit_code"])
    if ended["timed_out"]:
        output.note(f"agentguard: the command was killed after its {args.timeout}, with all that it had started.")
    return int(ended["exit_code"])
