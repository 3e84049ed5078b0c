"""The dialog that follows a plan's steps, and answers their proposals."""

import contextlib
import functools

from rich.text import Text

from agentguard.errors import AgentGuardError
from agentguard.orchestration import plan_record, plan_view
from agentguard.orchestration.plan_record import PlanStore
from agentguard_tui import formatting
from agentguard_tui.context import ActionContext
from agentguard_tui.dialogs import Dialog
from agentguard_tui.formatting import Record, plain
from agentguard_tui.key_bar import Choice
from agentguard_tui.line_view import Lines
from agentguard_tui.state import TaskStates

_REFRESH_SECONDS = 1  # the record is a file, whose changes the daemon does not announce
_MAX_AFTER = 24
_STYLES = {"done": "blue", "failed": "bold red", "error": "bold red", "returning": "yellow"}
_STYLES |= dict.fromkeys(("waiting", "blocked"), "dim")


def is_of_a_plan(_: TaskStates, task: Record) -> bool:
    return bool(task.get("group")) and task["group"] in plan_record.names()


def _quoted(text: str, width: int) -> list[Text]:
    """Wrap a text with a bar before each line, so that none can pass for our own."""
    lines = (
        line for one in text.strip().split("\n") for line in formatting.wrapped(plain(one.expandtabs()), width - 2)
    )
    return [Text.assemble(("┃ ", "magenta"), line) for line in lines]


def _cells(step: Record) -> list[Text]:
    style, after = _STYLES.get(step["state"], "green"), ", ".join(step["after"])
    return [
        plain(plan_view.label(step), style),
        plain(step["state"], style),
        plain(plan_view.amount(step["cost"])),
        formatting.fitted(plain(after, "dim"), min(len(after), _MAX_AFTER)),
        plain(step["task"] or ""),
    ]


def _plan_lines(plan: Record, width: int) -> list[Text]:
    rows = [[plain(label, "bold") for label in ("STEP", "STATE", "COST", "AFTER", "TASK")], *map(_cells, plan["steps"])]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    head, *body = (Text("  ").join(map(formatting.fitted, row, widths)) for row in rows)
    lines = [plain(plan_view.heading(plan), "bold"), Text(), head]
    for step, line in zip(plan["steps"], body, strict=True):
        lines.append(line)
        if remark := plan_view.remark(step):
            indent = Text(" " * (len(plan_view.label(step)) - len(step["name"])))
            text = plain(remark, "red" if step["state"] in ("failed", "error") else "yellow" if step["held"] else "dim")
            lines += [indent + one for one in formatting.clipped(text, width - len(indent), 2)]
    for one in plan["proposals"]:
        answer = {None: "open", True: "accepted", False: "rejected"}[one["accepted"]]
        title = plain(
            f"Proposal {one['number']} of {one['step']}: {answer}", "bold yellow" if answer == "open" else "dim"
        )
        lines += [Text(), title, *_quoted(one["text"], width)]
    if plan["state"] in ("failed", "paused"):
        again = f"To go on: agentguard plan run --name {plan['name']} {formatting.short(plan['file'])}"
        lines += [Text(), *formatting.wrapped(plain(again, "dim"), width)]
    return lines


class PlanDialog(Dialog):
    """Shows a plan's steps with their state and cost, as they change."""

    def __init__(self, store: PlanStore, states: TaskStates) -> None:
        self._store, self._states = store, states
        self.plan = plan_view.describe(store, store.load(), states.tasks)
        choices = ("a", "Answer a proposal", ""), ("r", "Go to the result", "")
        super().__init__(f"Plan {store.name}", self._lines, *choices, cancel_label="Close", classes="document")

    def _lines(self, width: int) -> list[Text]:
        return _plan_lines(self.plan, width)

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_SECONDS, self._read_again)
        self._offer_answer()

    def _offer_answer(self) -> None:
        self.query(Choice).first().display = any(one["accepted"] is None for one in self.plan["proposals"])

    def _read_again(self) -> None:
        with contextlib.suppress(AgentGuardError, OSError):  # it has been removed, and stays as last seen
            if (plan := plan_view.describe(self._store, self._store.load(), self._states.tasks)) != self.plan:
                self.plan = plan
                self.query_one(Lines).show(self._lines)
                self._offer_answer()


async def show(ui: ActionContext, task: Record) -> None:
    store = PlanStore(task["group"])
    while (key := await ui.ask(dialog := PlanDialog(store, ui.states))) == "a":
        if not (proposal := next((one for one in dialog.plan["proposals"] if one["accepted"] is None), None)):
            continue
        title = f"{proposal['step']} proposes this change to the spec"
        choices = ("y", "Accept", "yes"), ("n", "Reject", "no")
        text = functools.partial(_quoted, proposal["text"])
        if answer := await ui.ask(Dialog(title, text, *choices, classes="document")):
            store.answer(proposal["number"], accept=answer == "y")
    if key and store.name in ui.states.tasks:
        ui.choose(store.name)
