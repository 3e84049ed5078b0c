"""Dialogs and toasts."""

from typing import Any

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.containers import Horizontal, Vertical
from textual.notifications import SeverityLevel
from textual.screen import ModalScreen
from textual.widgets import Static

from agentguard.errors import AgentGuardError
from agentguard_tui.formatting import plain
from agentguard_tui.key_bar import Choice
from agentguard_tui.line_view import Lines, Renderer
from agentguard_tui.toasts import Toast

TOAST_SECONDS = 5
_MAX_TOAST = 1000


def show_toast(app: App[Any], title: str, body: str, severity: SeverityLevel = "information") -> None:
    seconds = TOAST_SECONDS * (1 if severity == "information" else 3)
    app.post_message(Toast(plain(title).plain, plain(body[:_MAX_TOAST]).plain, severity, seconds))


def explained(failure: AgentGuardError) -> str:
    message = " ".join(failure.message.split("\n"))
    return f"{message} {failure.fix}".strip()


def show_failure(app: App[Any], failure: AgentGuardError) -> None:
    """Show why an action has failed, until the user's next action or esc."""
    app.post_message(Toast("That did not work", plain(explained(failure)[:_MAX_TOAST]).plain, "error", None))


class Dialog(ModalScreen[str | None]):
    """A modal text with choices, each a key, a label and a CSS class. Its result is the key, or None if cancelled."""

    TEXT_WIDTH = 70

    def __init__(
        self,
        title: str,
        body: str | Text | Renderer,
        *choices: tuple[str, str, str],
        cancel_label: str = "Cancel",
        classes: str = "",
    ) -> None:
        super().__init__(classes=classes or ("large" if callable(body) else ""))
        self._heading, self._renderer = title, body if callable(body) else None
        self._text = Static("" if callable(body) else plain(body) if isinstance(body, str) else body)
        self._choices = [*choices, ("escape", cancel_label, "")]

    def compose(self) -> ComposeResult:
        with Vertical(classes="box") as box:
            box.border_title = plain(self._heading)
            yield Lines() if self._renderer else self._text
            with Horizontal(classes="choices"):
                yield from (Choice(*choice) for choice in self._choices)

    def on_mount(self) -> None:
        if self._renderer:
            self.query_one(Lines).show(self._renderer)

    def rewrite(self, body: Text) -> None:
        self._text.update(body)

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
