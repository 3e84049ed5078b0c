"""The actions that talk to a task's agent: a prompt, and comments on its diff, which go with the next prompt."""

from rich.text import Text
from textual.widgets import Static

from agentguard.client.connection import caller
from agentguard.errors import AgentGuardError
from agentguard_tui import client, formatting, review
from agentguard_tui.context import ActionContext
from agentguard_tui.dialogs import show_toast
from agentguard_tui.diff import SIGN_STYLES
from agentguard_tui.form_dialogs import Form, TextField
from agentguard_tui.formatting import Record, plain

_LISTED = 5
_DELIVERIES = {
    "sent": "It has the prompt.",
    "queued": "The prompt is queued until it is idle.",
    "resumed": "It goes on with its conversation.",
}


def _excerpt(lines: list[Text]) -> list[Static]:
    return [Static(Text("\n").join(lines), classes="excerpt")] if lines else []


async def send(ui: ActionContext, task: Record, text: str) -> Record:
    columns, rows = ui.details.terminal_size
    how = {"rows": rows, "columns": columns}
    sent: Record = await client.ask("send", name=task["name"], text=text, caller=caller(), how=how)
    notices = sent["notices"] if sent["delivery"] == "resumed" else []
    show_toast(ui.app, task["name"], " ".join([_DELIVERIES[sent["delivery"]], *notices]))
    return sent


async def prompt(ui: ActionContext, task: Record) -> None:
    """Ask for a prompt, and send it with the comments. If the user cancels, both are kept."""
    unsent = ui.states.review(task)

    async def submit(values: Record) -> Record:
        return await send(ui, task, review.as_prompt(values["prompt"], unsent.comments))

    listed = [plain(f"{one.where}  ", "magenta") + plain(formatting.one_line(one.text)) for one in unsent.comments]
    listed[_LISTED:] = [plain(f"and {len(listed) - _LISTED} more", "dim")] if listed[_LISTED:] else []
    hint = "anything to add to these comments" if listed else "what it is to do next"
    field = TextField("prompt", "", f"{hint}; ctrl+j begins a line", unsent.draft)
    verb = f"Send {formatting.count(len(unsent.comments), 'comment')}" if listed else "Send"
    if await ui.ask(Form(f"Prompt for {task['name']}", verb, submit, *_excerpt(listed), field, busy="Sending…")):
        unsent.draft = ""
        unsent.comments.clear()
        ui.details.diff.redraw()
    else:
        unsent.draft = field.area.text


async def comment(ui: ActionContext, task: Record) -> None:
    """Write, change or delete the comment at the diff's cursor. If the cursor is not drawn, only show it."""
    view, comments = ui.details.diff, ui.states.review(task).comments
    if not view.has_focus:
        view.focus()
        return
    if not (old := view.comment()):
        raise AgentGuardError("there is nothing to comment on here.", "Choose a line of one file, or its name.")

    async def submit(values: Record) -> Record:
        return values

    lines = [plain(line, SIGN_STYLES.get(line[0], "")) for line in review.quoted(old, _LISTED)]
    field = TextField("comment", "", "empty deletes it" if old.text else "p later sends all as one prompt", old.text)
    if values := await ui.ask(Form(f"Comment on {old.where}", "Keep", submit, *_excerpt(lines), field, busy="")):
        comments[:] = [one for one in comments if one != old]
        comments += [old._replace(text=values["comment"])] if values["comment"] else []
        view.mark = None
        view.redraw()
