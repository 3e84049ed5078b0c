"""The table of the user's actions on a task, and the actions that stop, release and remove one."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from agentguard.client.connection import caller
from agentguard.errors import AgentGuardError
from agentguard_tui import (
    checkpoint_actions,
    client,
    diff,
    external_programs,
    formatting,
    merge_actions,
    plans,
    prompt_actions,
    races,
    start_actions,
)
from agentguard_tui.context import ActionContext
from agentguard_tui.dialogs import Dialog, show_toast
from agentguard_tui.formatting import LIVE, Record
from agentguard_tui.state import TaskStates


class Action(NamedTuple):
    """An action's key and texts, its function, and the test of whether it applies to a task."""

    key: str
    label: str
    help: str
    run: Callable[[ActionContext, Record], Awaitable[None]]
    possible: Callable[[TaskStates, Record], object]


async def _stop(ui: ActionContext, task: Record) -> None:
    name = task["name"]
    body, verb = f"Its work goes to the branch agentguard/{name}, and you can resume it later.", "Stop"
    if task["state"] == "failed":
        body, verb = f"Its work could not be exported: {task['error']}", "Try again"
    if await ui.ask(Dialog(f"Stop {name}?", body, ("enter", verb, "yes"))):
        await client.ask("stop", name=name)


async def _release(ui: ActionContext, task: Record) -> None:
    name = task["name"]
    notes, patch, whole = await client.read("show-release", name=name, paths=task["held"], caller=caller())
    if not whole:
        raise AgentGuardError("the held changes are too long to show here.", f"Run: agentguard release {name} PATH...")
    files, marks = diff.parse(patch), diff.marks_of(notes)
    dialog = Dialog(
        f"Held in {name}",
        lambda width: diff.RenderedDiff(files, marks, width, dark=ui.app.current_theme.dark),
        ("enter", f"Release {formatting.count(len(marks), 'change')}, exactly as shown", "yes"),
    )
    if await ui.ask(dialog):
        task = await client.ask("release", name=name, paths=list(notes["held"]), exported=notes["exported"])
        show_toast(ui.app, name, f"Released. {formatting.changes(task)}, on {task['branch']}.")


async def _remove(ui: ActionContext, task: Record) -> None:
    name, body = task["name"], "Its worktree and its output go. A branch that you have not merged stays."
    if not await ui.ask(Dialog(f"Remove {name}?", body, ("enter", "Remove", "yes"))):
        return
    try:
        task = await client.ask("remove", name=name, force=False)
    except AgentGuardError as failure:
        if "--force" not in failure.fix:
            raise
        if not await ui.ask(Dialog("Discard its work?", failure.message, ("D", "Discard it for good", "no"))):
            return
        task = await client.ask("remove", name=name, force=True)
    show_toast(ui.app, name, f"Removed. Its branch {task['branch']} stays." if task["branch"] else "Removed.")


def _has_work(_: TaskStates, task: Record) -> object:
    return task["branch"] and task["state"] in ("running", "finished")


def _has_ended(_: TaskStates, task: Record) -> bool:
    return task["state"] not in LIVE


# The key bar has them in this order, as far as they fit.
ACTIONS = {
    "pick": Action("W", "Winner", "Compare it with a rival; merge one, clear the rest", races.pick, races.is_attempt),
    "plan": Action("L", "Plan", "Follow its plan's steps, and answer proposals", plans.show, plans.is_of_a_plan),
    "fix": Action(
        "F", "Fix", "Send a failed check or a conflict back to its agent", merge_actions.fix, TaskStates.can_fix
    ),
    "prompt": Action(
        "p",
        "Prompt",
        "Give its agent a prompt, with your comments",
        prompt_actions.prompt,
        lambda _, task: task.get("agent_mode"),
    ),
    "attach": Action(
        "a",
        "Attach",
        "Use its terminal; ctrl+] comes back",
        external_programs.attach,
        lambda _, task: task["state"] == "running" and task["terminal"],
    ),
    "release": Action(
        "R",
        "Release",
        "Read its held changes, and let them through",
        _release,
        lambda _, task: task["state"] == "finished" and task["held"],
    ),
    "check": Action("C", "Check", "Run the project's check on the merged tree", merge_actions.check, _has_work),
    "merge": Action("m", "Merge", "Merge, squash or apply its branch", merge_actions.merge, _has_work),
    "resume": Action("r", "Resume", "Go on with it, in a fresh sandbox", start_actions.resume, _has_ended),
    "stop": Action(
        "x",
        "Stop",
        "End it, and export its work",
        _stop,
        lambda _, task: task["state"] in ("starting", "running", "failed"),
    ),
    "remove": Action("d", "Remove", "Remove its worktree and output", _remove, _has_ended),
    "pr": Action(
        "P", "Pull request", "Push its branch, and open a pull request", merge_actions.pull_request, _has_work
    ),
    "rebase": Action("b", "Rebase", "Rebase it onto the branch that it began on", merge_actions.rebase, _has_work),
    "shell": Action(
        "$", "Shell", "Open a shell in it", external_programs.shell, lambda _, task: task["state"] == "running"
    ),
    "edit": Action("e", "Edit", "Open its branch in your editor", external_programs.edit, _has_work),
}

TIMELINE_ACTIONS = {
    "checkpoint": checkpoint_actions.checkpoint,
    "rewind": checkpoint_actions.rewind,
    "undo": checkpoint_actions.undo,
    "fork": start_actions.fork,
}
