"""The actions of the timeline. Each is given the chosen checkpoint."""

from agentguard_tui import client, formatting
from agentguard_tui.context import ActionContext
from agentguard_tui.dialogs import Dialog, show_toast
from agentguard_tui.formatting import Record


def _reload(ui: ActionContext) -> None:
    ui.details.timeline.follow()
    ui.details.reload()


async def checkpoint(ui: ActionContext, task: Record, chosen: Record) -> None:
    taken = await client.ask("checkpoint", name=task["name"], label="")
    body = "Took checkpoint" if taken["new"] else "Nothing has changed since checkpoint"
    show_toast(ui.app, task["name"], f"{body} {taken['number']}.")
    _reload(ui)


async def rewind(ui: ActionContext, task: Record, chosen: Record) -> None:
    body = f"Its commits and files go back to how they were at {formatting.clock(chosen['time'])}."
    await _rewind(ui, task, chosen["number"], f"Rewind {task['name']} to {chosen['number']}?", body)


async def undo(ui: ActionContext, task: Record, chosen: Record) -> None:
    body = "Its commits and files go back to how they were before that."
    await _rewind(ui, task, None, f"Undo the last rewind of {task['name']}?", body)


async def _rewind(ui: ActionContext, task: Record, number: int | None, title: str, body: str) -> None:
    body += " What it has now becomes a checkpoint first."
    body += " It is running, and is not told." * (task["state"] == "running")
    if await ui.ask(Dialog(title, body, ("enter", "Rewind", "yes"))):
        done = await client.ask("rewind", name=task["name"], number=number)
        show_toast(ui.app, task["name"], f"At checkpoint {done['to']}. What it had is checkpoint {done['saved']}.")
        _reload(ui)
