"""The actions that start a run: start, resume and fork."""

import math
import os
import shutil

from agentguard import paths
from agentguard.client.connection import caller
from agentguard.errors import AgentGuardError
from agentguard_tui import client, command_line, external_programs, formatting, prompt_actions
from agentguard_tui.context import ActionContext
from agentguard_tui.dialogs import show_toast
from agentguard_tui.form_dialogs import Field, Form, FormCheckbox, TextField
from agentguard_tui.formatting import Record


def _agents() -> list[str]:
    """Return the names of the agents that have a profile and are installed."""
    names = sorted(name.removesuffix(".toml") for name in os.listdir(paths.shipped("profiles")) if "." in name)
    return sorted(filter(shutil.which, names), key=lambda name: name != "claude")


def _is_agent(line: str) -> bool:
    """Tell whether a command is of a known agent, or has a profile of the user's."""
    program = os.path.basename("".join(line.split()[:1]))
    own = os.path.join(paths.config_dir(os.environ), "profiles", f"{program}.toml")
    return program in command_line.AGENTS or os.path.exists(own)


def _dollars(text: str) -> float:
    try:
        amount = float(text.removeprefix("$"))
    except ValueError:
        amount = math.nan
    if not 0 < amount < math.inf:
        raise AgentGuardError(f"the budget cannot be {text}.", "Give dollars, such as 5 or 0.50.")
    return amount


async def _launch(ui: ActionContext, operation: str, values: Record, wanted: Record, **fields: object) -> Record:
    size = ui.app.size if values["attach"] else ui.details.terminal_size
    return {"task": await client.launch(operation, wanted, size, **fields), "attach": values["attach"]}


async def _fill_in(ui: ActionContext, form: Form) -> None:
    if outcome := await ui.ask(form):
        task = outcome["task"]
        ui.choose(task["name"])
        if task["notices"]:
            show_toast(ui.app, task["name"], " ".join(task["notices"]), "warning")
        if outcome.get("prompt"):
            ui.states.review(task).draft = outcome["prompt"]  # should it be refused, `p` still has it
            await prompt_actions.send(ui, task, outcome["prompt"])
            ui.states.review(task).draft = ""
        if outcome["attach"]:
            await external_programs.attach(ui, task)


async def start(ui: ActionContext, chosen: Record | None) -> None:
    async def submit(values: Record) -> Record:
        if not (argv := command_line.split(values["command"])) or not argv[0]:
            raise AgentGuardError("there is no command to run.", "Name one, such as claude.")
        if not os.path.isdir(cwd := os.path.abspath(paths.expand(values["directory"], os.environ))):
            raise AgentGuardError(f"{cwd} is not a directory.", "Name a git repository, or a directory in one.")
        if (prompt := values["prompt"]) and not _is_agent(values["command"]):
            raise AgentGuardError(f"{argv[0]} is no agent, so it takes no prompt.", "Name one, or delete the prompt.")
        if prompt and os.path.basename(argv[0]) in command_line.AGENTS:
            argv, prompt = command_line.with_prompt(values["command"], prompt), ""
        policy: Record = {"network": {"allow": values["allow"].replace(",", " ").split()}}
        policy |= {"limits": {"budget": _dollars(values["budget"])}} if values["budget"] else {}
        wanted = {key: values[key] or None for key in ("name", "profile")}
        wanted |= {"argv": argv, "cwd": cwd, "dirty": values["dirty"], "policy": policy}
        return await _launch(ui, "run", values, wanted) | {"prompt": prompt}

    here, agents = caller()["cwd"], _agents()
    folders = (here.rsplit("/", up)[0] for up in range(here.count("/") + 1))
    if chosen and not any(os.path.exists(f"{folder}/.git") for folder in folders):
        here = chosen["repository"]
    known = sorted({formatting.short(task["repository"]) for task in ui.states.tasks.values()})
    form = Form(
        "Start a task",
        "Start",
        submit,
        Field("command", "Command", "an agent and its flags, or any program", "".join(agents[:1]), agents),
        TextField("prompt", "Prompt", "what an agent is to do; ctrl+j begins a line", applies_to=_is_agent),
        Field("directory", "Repository", "", formatting.short(here), known),
        Field("name", "Name", "made up, unless you give one"),
        Field("profile", "Profile", "standard; or readonly, hardened, one of yours"),
        Field("allow", "Allow hosts", "besides those of the policy"),
        Field("budget", "Budget", "dollars; the policy's, unless you give one"),
        FormCheckbox("dirty", "Bring my uncommitted changes"),
        FormCheckbox("attach", "Attach to its terminal"),
    )
    await _fill_in(ui, form)


async def resume(ui: ActionContext, task: Record) -> None:
    async def submit(values: Record) -> Record:
        return await _launch(ui, "resume", values, {"argv": command_line.split(values["command"])}, name=task["name"])

    command = Field("command", "Command", "none: an agent goes on, a program runs again")
    attach = FormCheckbox("attach", "Attach to its terminal")
    await _fill_in(ui, Form(f"Resume {task['name']}", "Resume", submit, command, attach))


async def fork(ui: ActionContext, task: Record, chosen: Record) -> None:
    async def submit(values: Record) -> Record:
        wanted = {"argv": command_line.split(values["command"]), "name": values["name"] or None}
        return await _launch(ui, "fork", values, wanted, name=task["name"], number=chosen["number"])

    fields = (
        Field("command", "Command", "none: the task's own"),
        Field("name", "Name", "made up, unless you give one"),
        FormCheckbox("attach", "Attach to its terminal"),
    )
    await _fill_in(ui, Form(f"Fork {task['name']} at {chosen['number']}", "Start", submit, *fields))
