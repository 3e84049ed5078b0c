"""The user's actions on a task, each with its dialogs and its report of the outcome."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

from textual.app import App, SuspendNotSupported

from agentguard import paths
from agentguard.client.connection import caller
from agentguard.errors import FAILED, AgentGuardError
from agentguard_tui import client, command_line, diff, formatting
from agentguard_tui.dialogs import Dialog, Field, Form, FormCheckbox, show_toast
from agentguard_tui.formatting import Record
from agentguard_tui.state import TaskStates


class Action(NamedTuple):
    """An action's key and help text, and the test of whether it applies to a task."""

    key: str
    help: str
    possible: Callable[[Record], object]


ACTIONS = {
    "attach": Action(
        "a", "Use the task's terminal; ctrl+] comes back", lambda task: task["state"] == "running" and task["terminal"]
    ),
    "stop": Action("x", "End it, and export its work", lambda task: task["state"] in ("starting", "running", "failed")),
    "resume": Action("r", "Go on with it, in a fresh sandbox", lambda task: task["state"] not in formatting.LIVE),
    "release": Action(
        "R", "Read its held changes, and let them through", lambda task: task["state"] == "finished" and task["held"]
    ),
    "merge": Action(
        "m", "Merge, squash or apply its branch", lambda task: task["state"] == "finished" and task["branch"]
    ),
    "remove": Action("d", "Remove its worktree and output", lambda task: task["state"] not in formatting.LIVE),
}


def _agents() -> list[str]:
    """Return the names of the agents that have a profile and are installed."""
    names = sorted(name.removesuffix(".toml") for name in os.listdir(paths.shipped("profiles")) if "." in name)
    return sorted(filter(shutil.which, names), key=lambda name: name != "claude")


class TaskActions:
    """Carries out the user's actions. Each method runs in a worker, and raises AgentGuardError."""

    def __init__(self, app: App[Any], board: TaskStates, choose: Callable[[str], None]) -> None:
        self._app, self._board, self._choose = app, board, choose

    async def _launch(self, operation: str, values: Record, wanted: Record, **fields: object) -> Record:
        width, height = self._app.size
        # Unless the user attaches, the task's terminal is sized for a pane.
        size = (width, height) if values["attach"] else (max(40, width - 5), max(24, height - 6))
        return {"task": await client.launch(operation, wanted, size, **fields), "attach": values["attach"]}

    async def _fill_in(self, form: Form) -> None:
        if outcome := await self._app.push_screen_wait(form):
            task = outcome["task"]
            self._choose(task["name"])
            if task["notices"]:
                show_toast(self._app, task["name"], " ".join(task["notices"]), "warning")
            if outcome["attach"]:
                await self.attach(task)

    async def start(self, chosen: Record | None) -> None:
        async def submit(values: Record) -> Record:
            if not (argv := command_line.split(values["command"])) or not argv[0]:
                raise AgentGuardError("there is no command to run.", "Name one, such as claude.")
            if not os.path.isdir(cwd := os.path.abspath(paths.expand(values["directory"], os.environ))):
                raise AgentGuardError(f"{cwd} is not a directory.", "Name a git repository, or a directory in one.")
            allow = values["allow"].replace(",", " ").split()
            wanted = {key: values[key] or None for key in ("name", "profile")}
            wanted |= {"argv": argv, "cwd": cwd, "dirty": values["dirty"], "policy": {"network": {"allow": allow}}}
            return await self._launch("run", values, wanted)

        here, agents = caller()["cwd"], _agents()
        folders = (here.rsplit("/", up)[0] for up in range(here.count("/") + 1))
        if chosen and not any(os.path.exists(f"{folder}/.git") for folder in folders):
            here = chosen["repository"]
        known = sorted({formatting.short(task["repository"]) for task in self._board.tasks.values()})
        form = Form(
            "Start a task",
            "Start",
            submit,
            Field("command", "Command", "an agent and its prompt, or any program", "".join(agents[:1]), agents),
            Field("directory", "Repository", "", formatting.short(here), known),
            Field("name", "Name", "made up, unless you give one"),
            Field("profile", "Profile", "standard; or readonly, hardened, one of yours"),
            Field("allow", "Allow hosts", "besides those of the policy"),
            FormCheckbox("dirty", "Bring my uncommitted changes"),
            FormCheckbox("attach", "Attach to its terminal"),
        )
        await self._fill_in(form)

    async def resume(self, task: Record) -> None:
        async def submit(values: Record) -> Record:
            return await self._launch(
                "resume", values, {"argv": command_line.split(values["command"])}, name=task["name"]
            )

        command = Field("command", "Command", "none: an agent goes on, a program runs again")
        attach = FormCheckbox("attach", "Attach to its terminal")
        await self._fill_in(Form(f"Resume {task['name']}", "Resume", submit, command, attach))

    async def attach(self, task: Record) -> None:
        try:
            with self._app.suspend():
                # A ctrl+c that comes before or after the task has the terminal is not for us.
                before = signal.signal(signal.SIGINT, lambda *_: None)
                try:
                    status = subprocess.run(paths.python_command("agentguard.cli.main", "attach", task["name"]))
                finally:
                    signal.signal(signal.SIGINT, before)
        except SuspendNotSupported:
            raise AgentGuardError(
                "this terminal cannot be handed over.", f"Run: agentguard attach {task['name']}"
            ) from None
        if status.returncode == FAILED:
            raise AgentGuardError(f"the terminal of {task['name']} was lost.", f"See: agentguard attach {task['name']}")

    async def stop(self, task: Record) -> None:
        name = task["name"]
        body, verb = f"Its work goes to the branch agentguard/{name}, and you can resume it later.", "Stop"
        if task["state"] == "failed":
            body, verb = f"Its work could not be exported: {task['error']}", "Try again"
        if await self._app.push_screen_wait(Dialog(f"Stop {name}?", body, ("enter", verb, "yes"))):
            await client.ask("stop", name=name)

    async def release(self, task: Record) -> None:
        name = task["name"]
        notes, patch, whole = await client.read("show-release", name=name, paths=task["held"], caller=caller())
        if not whole:
            raise AgentGuardError(
                "the held changes are too long to show here.", f"Run: agentguard release {name} PATH..."
            )
        files, marks = diff.parse(patch), diff.marks_of(notes)
        dialog = Dialog(
            f"Held in {name}",
            lambda width: diff.RenderedDiff(files, marks, width, dark=self._app.current_theme.dark),
            ("enter", f"Release {formatting.count(len(marks), 'change')}, exactly as shown", "yes"),
        )
        self._app.clear_notifications()
        if await self._app.push_screen_wait(dialog):
            task = await client.ask("release", name=name, paths=list(notes["held"]), exported=notes["exported"])
            show_toast(self._app, name, f"Released. {formatting.changes(task)}, on {task['branch']}.")

    async def merge(self, task: Record) -> None:
        body = f"{task['branch']} has {formatting.changes(task)}, for {formatting.short(task['repository'])}."
        body += f" What is held stays out: {', '.join(task['held'][:5])}." if task["held"] else ""
        body += f" Flagged for a closer look: {', '.join([*task['flagged']][:5])}." if task["flagged"] else ""
        choices = ("enter", "Merge", "yes"), ("s", "Squash", "yes"), ("a", "Apply, uncommitted", "yes")
        if not (key := await self._app.push_screen_wait(Dialog(f"Merge {task['name']}?", body, *choices))):
            return
        how = {"enter": "merge", "s": "squash", "a": "apply"}[key]
        # Into the checkout that the dialog named, wherever we were started.
        outcome = await client.ask("merge", name=task["name"], caller=caller() | {"cwd": task["repository"]}, how=how)
        files, checkout = formatting.count(outcome["files"], "file"), formatting.short(outcome["checkout"])
        if outcome["head"]:
            into = (outcome["into"] or "HEAD").removeprefix("refs/heads/")
            body = f"{'Squashed' if outcome['how'] == 'squash' else 'Merged'} into {into}: {files} changed."
        elif outcome["files"]:
            body = f"Applied to {checkout}: {files} changed, and left uncommitted."
        else:
            body = f"{checkout} has all of it already."
        show_toast(self._app, task["name"], " ".join((body, *outcome.get("notices", ()))))

    async def remove(self, task: Record) -> None:
        name, ask = task["name"], self._app.push_screen_wait
        body = "Its worktree and its output go. A branch that you have not merged stays."
        if not await ask(Dialog(f"Remove {name}?", body, ("enter", "Remove", "yes"))):
            return
        try:
            task = await client.ask("remove", name=name, force=False)
        except AgentGuardError as failure:
            if "--force" not in failure.fix:
                raise
            if not await ask(Dialog("Discard its work?", failure.message, ("D", "Discard it for good", "no"))):
                return
            task = await client.ask("remove", name=name, force=True)
        show_toast(self._app, name, f"Removed. Its branch {task['branch']} stays." if task["branch"] else "Removed.")

    async def checkpoint(self, task: Record, chosen: Record) -> bool:
        """Take a checkpoint. Like `rewind` and `undo`, return whether to reload the timeline."""
        taken = await client.ask("checkpoint", name=task["name"], label="")
        body = "Took checkpoint" if taken["new"] else "Nothing has changed since checkpoint"
        show_toast(self._app, task["name"], f"{body} {taken['number']}.")
        return True

    async def rewind(self, task: Record, chosen: Record) -> bool:
        body = f"Its commits and files go back to how they were at {formatting.clock(chosen['time'])}."
        return await self._rewind(task, chosen["number"], f"Rewind {task['name']} to {chosen['number']}?", body)

    async def undo(self, task: Record, chosen: Record) -> bool:
        body = "Its commits and files go back to how they were before that."
        return await self._rewind(task, None, f"Undo the last rewind of {task['name']}?", body)

    async def _rewind(self, task: Record, number: int | None, title: str, body: str) -> bool:
        body += " What it has now becomes a checkpoint first."
        body += " It is running, and is not told." * (task["state"] == "running")
        if not await self._app.push_screen_wait(Dialog(title, body, ("enter", "Rewind", "yes"))):
            return False
        done = await client.ask("rewind", name=task["name"], number=number)
        show_toast(self._app, task["name"], f"At checkpoint {done['to']}. What it had is checkpoint {done['saved']}.")
        return True

    async def fork(self, task: Record, chosen: Record) -> None:
        async def submit(values: Record) -> Record:
            wanted = {"argv": command_line.split(values["command"]), "name": values["name"] or None}
            return await self._launch("fork", values, wanted, name=task["name"], number=chosen["number"])

        fields = (
            Field("command", "Command", "none: the task's own"),
            Field("name", "Name", "made up, unless you give one"),
        )
        title = f"Fork {task['name']} at {chosen['number']}"
        await self._fill_in(Form(title, "Start", submit, *fields, FormCheckbox("attach", "Attach to its terminal")))
