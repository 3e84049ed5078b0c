"""The actions that hand the terminal to another program: the task's own, a shell in it, or the user's editor."""

import os
import signal
import subprocess

from textual.app import SuspendNotSupported

from agentguard import paths
from agentguard.errors import FAILED, AgentGuardError
from agentguard_tui import client, formatting
from agentguard_tui.context import ActionContext
from agentguard_tui.dialogs import show_toast
from agentguard_tui.formatting import Record


def _run(ui: ActionContext, argv: list[str], by_hand: str) -> int:
    try:
        with ui.app.suspend():
            # A ctrl+c that comes before or after the program has the terminal is not for us.
            before = signal.signal(signal.SIGINT, lambda *_: None)
            try:
                return subprocess.run(argv, check=False).returncode
            finally:
                signal.signal(signal.SIGINT, before)
    except SuspendNotSupported:
        raise AgentGuardError("this terminal cannot be handed over.", f"Run: {by_hand}") from None


async def attach(ui: ActionContext, task: Record) -> None:
    by_hand = f"agentguard attach {task['name']}"
    if _run(ui, paths.python_command("agentguard.cli.main", "attach", task["name"]), by_hand) == FAILED:
        raise AgentGuardError(f"the terminal of {task['name']} was lost.", f"See: {by_hand}")


async def shell(ui: ActionContext, task: Record) -> None:
    by_hand = f"agentguard exec {task['name']} -- sh"
    argv = paths.python_command("agentguard.cli.main", "exec", task["name"], "--", "sh", "-c", 'exec "${SHELL:-sh}"')
    if _run(ui, argv, by_hand) == FAILED:
        raise AgentGuardError(f"the shell in {task['name']} was lost.", f"See: {by_hand}")


async def edit(ui: ActionContext, task: Record) -> None:
    """Open the user's worktree of the branch in their editor, or the file of it that the diff's cursor is in."""
    file = ui.details.diff.file if ui.details.pane == "diff" else None
    path = worktree = os.path.realpath(await client.ask("open", name=task["name"]))
    if file and os.path.isfile(real := os.path.realpath(os.path.join(worktree, file.path))):
        path = real if paths.is_within(real, worktree) else worktree
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    # As for git, the variable is a line for sh. The path is an argument, and never part of that line.
    if status := _run(ui, ["/bin/sh", "-c", f'{editor} "$@"', editor, path], f"agentguard open {task['name']}"):
        raise AgentGuardError(f"{editor} has ended with status {status}.", "Name your editor in VISUAL or EDITOR.")
    show_toast(ui.app, task["name"], f"What you commit in {formatting.short(worktree)} reaches the task.")
