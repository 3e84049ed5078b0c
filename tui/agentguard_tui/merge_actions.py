"""The actions that land a task's work: check, merge, rebase, pull request, and sending a failure back."""

import contextlib

from rich.text import Text

from agentguard.client.formatting import proposal, verdict
from agentguard.errors import AgentGuardError
from agentguard_tui import client, formatting, pane_render, prompt_actions
from agentguard_tui.context import ActionContext, caller_for
from agentguard_tui.dialogs import Dialog, show_toast
from agentguard_tui.form_dialogs import Field, Form, FormCheckbox, TextField
from agentguard_tui.formatting import Record, plain
from agentguard_tui.toasts import ProgressToast

_MAX_NAMED = 5
_ROW_STYLES = {"held": "bold yellow", "flagged": "magenta", "notice": "yellow"}


def _note(ui: ActionContext, task: Record, outcome: Record) -> None:
    """Keep the prompt of an outcome that is a failure or a conflict, for `fix`."""
    commit = outcome.get("commit") or outcome["task"]["tip"]
    ui.states.review(task).failure = (commit, outcome["prompt"]) if outcome["prompt"] else None


def _report(ui: ActionContext, task: Record, outcome: Record) -> None:
    fix = ["F sends that to its agent."] if outcome["prompt"] and task.get("agent_mode") else []
    body = " ".join([outcome["summary"].removeprefix(f"{task['name']} "), *outcome.get("notices", ()), *fix])
    show_toast(ui.app, task["name"], body, "error" if outcome["prompt"] else "information")


async def _run_check(ui: ActionContext, task: Record) -> Record:
    """Run the project's check, with its output in the check pane, and return the outcome."""
    review = ui.states.review(task)
    if review.checking:
        raise AgentGuardError(f"{task['name']} is being checked.", "Wait for that, in the check pane (8).")
    review.checking, review.outcome, review.output = True, None, bytearray()
    if ui.details.shows(task):
        ui.details.open("check")
    try:
        outcome = await client.stream("check", review.add_output, name=task["name"], caller=caller_for(task))
    finally:
        review.checking = False
    review.outcome = outcome
    _note(ui, task, outcome)
    return outcome


async def check(ui: ActionContext, task: Record) -> None:
    outcome = await _run_check(ui, task)
    if outcome["notices"] or not (ui.details.shows(task) and ui.details.pane == "check"):
        _report(ui, task, outcome)


def _merge_facts(task: Record, preview: Record | None) -> Text:
    target = f"{preview['into']} in " if preview else ""
    rows = [
        ("branch", f"{task['branch']}: {formatting.changes(task)}", ""),
        ("into", f"{target}{formatting.short(task['repository'])}", ""),
        ("conflicts", ", ".join(preview["conflicts"][:_MAX_NAMED]) if preview else "", "red"),
        ("check", verdict(task) or "not run", formatting.verdict_style(task)),
        ("held", task["held"] and f"stays out: {', '.join(task['held'][:_MAX_NAMED])}", "yellow"),
        ("flagged", ", ".join([*task["flagged"]][:_MAX_NAMED]), "magenta"),
        ("running", "what it has not committed stays out" * (task["state"] == "running"), ""),
    ]
    shown = ((plain(label, "dim"), plain(text, style)) for label, text, style in rows if text)
    return Text("\n").join(pane_render.labelled(shown, Dialog.TEXT_WIDTH))


async def merge(ui: ActionContext, task: Record) -> None:
    name, caller = task["name"], caller_for(task)
    choices = ("enter", "Merge", "yes"), ("c", "Check first", "yes"), ("s", "Squash", "yes"), ("a", "Apply", "yes")
    dialog = Dialog(f"Merge {name}?", _merge_facts(task, None), *choices)

    async def name_the_target() -> None:
        with contextlib.suppress(AgentGuardError):  # the merge will say why
            _note(ui, task, preview := await client.ask("preview-merge", name=name, caller=caller))
            dialog.rewrite(_merge_facts(ui.states.tasks.get(name, task), preview))

    ui.app.run_worker(name_the_target())
    if not (key := await ui.ask(dialog)):
        return
    checked = await _run_check(ui, task) if key == "c" else {}
    if checked.get("prompt"):
        why = "it conflicts" if checked["conflicts"] else "its check has failed"
        show_toast(ui.app, name, f"Not merged, since {why}.", "error")
        return
    how = {"s": "squash", "a": "apply"}.get(key, "merge")
    outcome = await client.ask("merge", name=name, caller=caller, how=how, checked=checked.get("tree"))
    files, checkout = formatting.count(outcome["files"], "file"), formatting.short(outcome["checkout"])
    if outcome["head"]:
        into = (outcome["into"] or "HEAD").removeprefix("refs/heads/")
        body = f"{'Squashed' if outcome['how'] == 'squash' else 'Merged'} into {into}: {files} changed."
    elif outcome["files"]:
        body = f"Applied to {checkout}: {files} changed, and left uncommitted."
    else:
        body = f"{checkout} has all of it already."
    show_toast(ui.app, name, " ".join((body, *outcome.get("notices", ()))))


async def rebase(ui: ActionContext, task: Record) -> None:
    body = "Its commits move to the tip of the branch that it began on. On a conflict, nothing changes."
    if await ui.ask(Dialog(f"Rebase {task['name']}?", body, ("enter", "Rebase", "yes"))):
        ui.app.post_message(ProgressToast(task["name"], "Rebasing…"))
        _note(ui, task, outcome := await client.ask("rebase", name=task["name"], caller=caller_for(task)))
        _report(ui, task, outcome)


async def fix(ui: ActionContext, task: Record) -> None:
    """Show the prompt for a conflict or a failed check, and send it. If it was found elsewhere, find it again."""
    name, review = task["name"], ui.states.review(task)
    if not (text := review.fix_prompt(task)):
        outcome = await client.ask("preview-merge", name=name, caller=caller_for(task))
        if not outcome["prompt"] and verdict(task) == "failed":
            outcome = await _run_check(ui, task)
        if not (text := outcome["prompt"]):
            _report(ui, task, outcome)
            return

    async def submit(values: Record) -> Record:
        await client.ask("sync", name=name, caller=caller_for(task))  # so that it has the branch to rebase onto
        return await prompt_actions.send(ui, task, values["prompt"])

    field = TextField("prompt", "", "", text, at_end=False)
    if await ui.ask(Form(f"Send back to {name}", "Send", submit, field, busy="Sending…")):
        review.failure = None


def _proposal_dialog(shown: Record) -> Dialog:
    task = shown["task"]
    rows = [
        *proposal(shown),
        *(("held", f"stays out: {path}") for path in task["held"][:_MAX_NAMED]),
        *(("flagged", f"{path}: {why}") for path, why in [*task["flagged"].items()][:_MAX_NAMED]),
        *(("notice", notice) for notice in shown["notices"]),
        ("notice", "Others can fetch it, and CI may run it."),
    ]
    lines = [(plain(label, _ROW_STYLES.get(label, "dim")), plain(text)) for label, text in rows]
    return Dialog(
        f"Update {shown['existing']}?" if shown["existing"] else f"Open a pull request for {task['name']}?",
        lambda width: pane_render.labelled(lines, width),
        ("enter", "Push" if shown["existing"] else f"Push, and open it with {shown['program']}", "yes"),
        ("e", "Edit", ""),
        classes="document",
    )


def _proposal_form(task: Record, shown: Record) -> Form:
    async def submit(values: Record) -> Record:
        options: Record = {key: value if key in ("draft", "body") else value or None for key, value in values.items()}
        proposed = await client.ask("show-pull-request", name=task["name"], caller=caller_for(task), **options)
        return {"options": options, "shown": proposed}

    fields = (
        Field("title", "Title", "", shown["title"]),
        TextField("body", "Body", "ctrl+j begins a line", shown["body"]),
        Field("branch", "Branch", "", shown["branch"]),
        Field("base", "Base", "", shown["base"]),
        FormCheckbox("draft", "As a draft", value=shown["draft"]),
    )
    return Form(f"Pull request for {task['name']}", "Show it", submit, *fields, busy="Reading its commits…")


async def pull_request(ui: ActionContext, task: Record) -> None:
    fields: Record = {"name": task["name"], "caller": caller_for(task)}
    shown = await client.ask("show-pull-request", **fields)
    while (key := await ui.ask(_proposal_dialog(shown))) == "e":
        if edited := await ui.ask(_proposal_form(task, shown)):
            fields, shown = fields | edited["options"], edited["shown"]
    if key:
        ui.app.post_message(ProgressToast(task["name"], "Pushing…"))
        outcome = await client.ask("pull-request", **fields, token=shown["token"])
        show_toast(ui.app, task["name"], f"{'Updated' if shown['existing'] else 'Opened'} {outcome['url']}")
