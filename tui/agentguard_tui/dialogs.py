"""Dialogs and toasts."""

import shlex
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.notifications import SeverityLevel
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widgets import Checkbox, Input, Label, Static

from agentguard.errors import AgentGuardError
from agentguard_tui import command_line
from agentguard_tui.formatting import Record, plain
from agentguard_tui.key_bar import Choice
from agentguard_tui.lines import Lines, Sheet

TOAST_SECONDS = 4
_MAX_TOAST = 300


def show_toast(app: App[Any], title: str, body: str, severity: SeverityLevel = "information") -> None:
    """Show a toast, with its text escaped and cut to length."""
    body = body if len(body) <= _MAX_TOAST else body[:_MAX_TOAST] + "…"
    seconds = TOAST_SECONDS * (1 if severity == "information" else 3)
    app.notify(plain(body).plain, title=plain(title).plain, severity=severity, timeout=seconds, markup=False)


def explained(failure: AgentGuardError) -> str:
    message = " ".join(failure.message.split("\n"))
    return f"{message} {failure.fix}".strip()


def show_failure(app: App[Any], failure: AgentGuardError) -> None:
    show_toast(app, "That did not work", explained(failure), "error")


class Dialog(ModalScreen[str | None]):
    """A modal text with choices, each a key, a label and a CSS class. Its result is the key, or None if cancelled."""

    def __init__(
        self, title: str, body: str | Sheet, *choices: tuple[str, str, str], way_out: str = "Cancel", classes: str = ""
    ) -> None:
        super().__init__(classes=classes or ("" if isinstance(body, str) else "large"))
        self._heading, self._body = title, body
        self._choices = [*choices, ("escape", way_out, "")]

    def compose(self) -> ComposeResult:
        with Vertical(classes="box") as box:
            box.border_title = plain(self._heading)
            yield Static(plain(self._body)) if isinstance(self._body, str) else Lines()
            with Horizontal(classes="choices"):
                yield from (Choice(*choice) for choice in self._choices)

    def on_mount(self) -> None:
        if not isinstance(self._body, str):
            self.query_one(Lines).show(self._body)

    def on_key(self, event: events.Key) -> None:
        key = event.character if event.is_printable else event.key
        if key in ("q", "?") or any(key == choice[0] for choice in self._choices):
            event.stop()
            self._choose(key)

    def on_choice_clicked(self, event: Choice.Clicked) -> None:
        self._choose(event.key)

    def _choose(self, key: str | None) -> None:
        if self.is_active:
            self.dismiss(None if key in ("escape", "q", "?") else key)


class Field(Horizontal):
    """A labelled text input of a form."""

    def __init__(self, key: str, label: str, hint: str, value: str = "", suggestions: Sequence[str] = ()) -> None:
        suggester = SuggestFromList(suggestions) if suggestions else None
        super().__init__(Label(label), Input(value, hint, id=key, suggester=suggester, compact=True))


class FormCheckbox(Checkbox):
    """A checkbox of a form, on which enter submits."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "screen.submit")]
    BUTTON_INNER = " "

    def __init__(self, key: str, label: str) -> None:
        super().__init__(label, id=key, compact=True)

    def on_checkbox_changed(self) -> None:
        self.BUTTON_INNER = "✓" if self.value else " "
        self.refresh()


class Form(ModalScreen[Record | None]):
    """A modal form. It stays open until `submit` has succeeded, so that a mistake loses nothing that was typed."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel"),
        # Before the next key is handed out, or quick typing would go to the field that was left.
        Binding("down,tab", "app.focus_next", priority=True),
        Binding("up,shift+tab", "app.focus_previous", priority=True),
    ]

    def __init__(
        self, title: str, verb: str, submit: Callable[[Record], Awaitable[Record]], *fields: Field | FormCheckbox
    ) -> None:
        super().__init__()
        self._heading, self._verb, self._submit, self._fields = title, verb, submit, fields
        self._busy = False

    def compose(self) -> ComposeResult:
        with Vertical(classes="box") as box:
            box.border_title = plain(self._heading)
            yield from self._fields
            yield Static(id="outcome")
            with Horizontal(classes="choices"):
                yield Choice("enter", self._verb, "yes")
                yield Choice("escape", "Cancel")

    def on_choice_clicked(self, event: Choice.Clicked) -> None:
        (self.action_submit if event.key == "enter" else self.action_cancel)()

    def on_input_changed(self, event: Input.Changed) -> None:
        """Show which words of the command are taken for a prompt, before it is started."""
        if event.input.id != "command" or self._busy:
            return
        try:
            argv = command_line.split(event.value)
        except AgentGuardError:
            argv = []
        if argv and " " in argv[-1] and event.value.strip().endswith(argv[-1]):
            self._say(plain(f"Runs {shlex.join(argv[:-1])} with the prompt: {argv[-1]}", "dim"))
        else:
            self.query_one("#outcome").display = False

    def on_input_submitted(self) -> None:
        self.action_submit()

    def action_cancel(self) -> None:
        """Close the form. A start that is under way is abandoned, since its connection closes."""
        if self.is_active:
            self.dismiss(None)

    def action_submit(self) -> None:
        if not self._busy:
            self._busy = True
            self.run_worker(self._try())

    def _say(self, text: Text) -> None:
        outcome = self.query_one("#outcome", Static)
        outcome.display = True
        outcome.update(text)

    async def _try(self) -> None:
        values: Record = {field.id or "": field.value.strip() for field in self.query(Input)}
        values |= {box.id or "": box.value for box in self.query(Checkbox)}
        self._say(plain("Making the sandbox…", "dim"))
        try:
            outcome = await self._submit(values)
        except AgentGuardError as failure:
            self._say(plain(explained(failure), "red"))
            self._busy = False
        else:
            self.dismiss(outcome)
