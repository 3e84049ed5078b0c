"""Forms: dialogs with fields."""

import shlex
from collections.abc import Awaitable, Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widget import Widget
from textual.widgets import Checkbox, Input, Label, Static, TextArea

from agentguard.errors import AgentGuardError
from agentguard.terminal.ansi import visible
from agentguard_tui import command_line
from agentguard_tui.dialogs import explained
from agentguard_tui.formatting import Record, plain
from agentguard_tui.key_bar import Choice


class Field(Horizontal):
    """A labelled input of one line."""

    def __init__(self, key: str, label: str, hint: str, value: str = "", suggestions: Sequence[str] = ()) -> None:
        suggester = SuggestFromList(suggestions) if suggestions else None
        super().__init__(Label(label), Input(visible(value), hint, id=key, suggester=suggester, compact=True))


class _SubmittingArea(TextArea):
    """A text area in which enter submits, and ctrl+j or shift+enter begins a line."""

    class Entered(Message):
        """Posted for enter."""

    def on_key(self, event: events.Key) -> None:
        if event.key in ("enter", "ctrl+j", "shift+enter", "alt+enter"):
            event.prevent_default()
            event.stop()
            if event.key == "enter":
                self.post_message(self.Entered())
            else:
                self.replace("\n", *self.selection, maintain_selection_offset=False)


class TextField(Horizontal):
    """An input of several lines. With `applies_to`, it is disabled while it is empty and the command fails that."""

    def __init__(
        self,
        key: str,
        label: str,
        hint: str,
        value: str = "",
        *,
        at_end: bool = True,
        applies_to: Callable[[str], bool] | None = None,
    ) -> None:
        text = visible(value, keep="\n\t")
        self.area = _SubmittingArea(text, id=key, placeholder=hint, compact=True, highlight_cursor_line=False)
        self.applies_to, self._at_end = applies_to, at_end
        super().__init__(*([Label(label)] if label else []), self.area, classes="" if label else "alone")

    def on_mount(self) -> None:
        if self._at_end:
            self.area.move_cursor(self.area.document.end)


class FormCheckbox(Checkbox):
    """A checkbox of a form, on which enter submits."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "screen.submit")]

    def __init__(self, key: str, label: str, *, value: bool = False) -> None:
        super().__init__(label, value, id=key, compact=True)
        self.BUTTON_INNER = "✓" if value else " "

    def on_checkbox_changed(self) -> None:
        self.BUTTON_INNER = "✓" if self.value else " "
        self.refresh()


class Form(ModalScreen[Record | None]):
    """A modal form. It stays open until `submit` has succeeded, so that a mistake loses nothing that was typed."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", priority=True),
        # Before the next key is handed out, or quick typing would go to the field that was left.
        Binding("tab", "leave(1)", priority=True),
        Binding("shift+tab", "leave(-1)", priority=True),
        Binding("down", "arrow(1)", priority=True),
        Binding("up", "arrow(-1)", priority=True),
    ]

    def __init__(
        self,
        title: str,
        verb: str,
        submit: Callable[[Record], Awaitable[Record]],
        *fields: Widget,
        busy: str = "Making the sandbox…",
    ) -> None:
        super().__init__()
        self._heading, self._verb, self._submit, self._fields, self._busy_text = title, verb, submit, fields, busy
        self._busy = False

    def compose(self) -> ComposeResult:
        with Vertical(classes="box") as box:
            box.border_title = plain(self._heading)
            yield from self._fields
            yield Static(id="outcome")
            with Horizontal(classes="choices"):
                yield Choice("enter", self._verb, "yes")
                yield Choice("escape", "Cancel")

    def on_mount(self) -> None:
        self._enable_what_applies()

    def _enable_what_applies(self) -> None:
        for field in self.query(TextField):
            if field.applies_to:
                field.disabled = not (field.area.text or field.applies_to(self.query_one("#command", Input).value))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leave the arrows to a text area, unless its cursor is at that edge."""
        if action != "arrow" or not isinstance(area := self.focused, TextArea):
            return True
        at_edge = area.navigator.is_last_wrapped_line if parameters[0] == 1 else area.navigator.is_first_wrapped_line
        return at_edge(area.cursor_location)

    def action_leave(self, step: int) -> None:
        self._enable_what_applies()
        (self.focus_next if step > 0 else self.focus_previous)()

    action_arrow = action_leave

    def on_choice_clicked(self, event: Choice.Clicked) -> None:
        (self.action_submit if event.key == "enter" else self.action_cancel)()

    def on_input_changed(self, event: Input.Changed) -> None:
        """Show which words of the command are taken for a prompt, before it is started."""
        if event.input.id != "command" or self._busy:
            return
        self._enable_what_applies()
        try:
            argv = command_line.split(event.value)
        except AgentGuardError:
            argv = []
        if argv and " " in argv[-1] and event.value.strip().endswith(argv[-1]):
            self._say(plain(f"Runs {shlex.join(argv[:-1])} with the prompt: {argv[-1]}", "dim"))
        else:
            self.query_one("#outcome").display = False

    def action_cancel(self) -> None:
        """Close the form. A start that is under way is abandoned, since its connection closes."""
        if self.is_active:
            self.dismiss(None)

    @on(Input.Submitted)
    @on(_SubmittingArea.Entered)
    def action_submit(self) -> None:
        if not self._busy:
            self._busy = True
            self.run_worker(self._try())

    def _say(self, text: Text) -> None:
        outcome = self.query_one("#outcome", Static)
        outcome.display = bool(text)
        outcome.update(text)

    async def _try(self) -> None:
        values: Record = {field.id or "": field.value.strip() for field in self.query(Input)}
        values |= {area.id or "": area.text.strip() for area in self.query(TextArea)}
        values |= {box.id or "": box.value for box in self.query(Checkbox)}
        self._say(plain(self._busy_text, "dim"))
        try:
            outcome = await self._submit(values)
        except AgentGuardError as failure:
            self._say(plain(explained(failure), "red"))
            self._busy = False
        else:
            self.dismiss(outcome)
