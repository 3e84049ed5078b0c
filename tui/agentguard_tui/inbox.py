"""The inbox screen."""

from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, OptionList, Static

from agentguard_tui import formatting
from agentguard_tui.approval_prompt import Prompt, time_left
from agentguard_tui.formatting import Record, plain
from agentguard_tui.line_view import Lines
from agentguard_tui.state import TaskStates
from agentguard_tui.status import StatusBar
from agentguard_tui.toasts import ToastBar

_EMPTY = """Nothing waits for an answer.

A task asks here before it reaches a host that its policy does not name,
and a change to a protected file waits here until you release it."""


class Inbox(Screen[None]):
    """Lists every open question, held files too, and shows the chosen one in full."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,i,q", "dismiss", "Back", key_display="esc"),
        Binding("j", "step(1)", "Next"),
        Binding("k", "step(-1)", "Previous"),
        Binding("space", "page(1)", "Read on"),
        Binding("b", "page(-1)", "Read back"),
        Binding("question_mark", "app.help", "Help"),
    ]

    def __init__(self, states: TaskStates, first: str | None = None) -> None:
        super().__init__()
        self._states = states
        self._first = first
        self._listed: list[str] = []
        self._rows: list[Text] = []

    def compose(self) -> ComposeResult:
        yield StatusBar()
        yield OptionList()
        yield Prompt()
        yield Static(_EMPTY, id="nothing")
        yield ToastBar()
        yield Footer(compact=True, show_command_palette=False)

    def on_screen_resume(self) -> None:
        self.query_one(Prompt).disarm()
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def _row(self, approval: Record, task_width: int) -> Text:
        row = Text.assemble(
            (f"{time_left(approval):>9}  ", "bold yellow" if approval["waiting"] else "dim"),
            formatting.fitted(plain(approval["task"], "bold"), task_width),
            plain(f"  {approval['kind']:7}  ", "dim"),
            plain(approval["subject"][:300]),
        )
        return formatting.fitted(row, max(20, self.size.width - 5))

    def redraw(self) -> None:
        """Update the list, keeping the cursor on its question as others come and go."""
        listing, approvals = self.query_one(OptionList), self._states.inbox()
        self.query_one(StatusBar).show(self._states)
        self.query_one(ToastBar).show(self._states.toasts, 2)
        listing.display = self.query_one(Prompt).display = bool(approvals)
        self.query_one("#nothing").display = not approvals
        task_width = min(20, max((len(one["task"]) for one in approvals), default=0))
        listed, rows = [one["id"] for one in approvals], [self._row(one, task_width) for one in approvals]
        if listed != self._listed:
            place = listing.highlighted or 0
            chosen = self._listed[place] if self._listed else self._first
            self._listed = listed
            listing.clear_options().add_options(rows)
            listing.border_title = f"Inbox · {len(listed)}"
            if listed:
                listing.highlighted = listed.index(chosen) if chosen in listed else min(place, len(listed) - 1)
                if not self.focused:
                    listing.focus()
        else:
            for index, (old, new) in enumerate(zip(self._rows, rows, strict=True)):
                if old != new:
                    listing.replace_option_prompt_at_index(index, new)
        self._rows = rows
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        place = self.query_one(OptionList).highlighted
        approval = None if place is None else self._states.approvals.get(self._listed[place])
        self.query_one(Prompt).show(approval, approval["kind"].title() if approval else "")

    def on_key(self, event: events.Key) -> None:
        self.on_option_list_option_highlighted()  # the cursor's last move may not have been reported yet
        self.query_one(Prompt).answer_by_key(event)

    def action_step(self, step: int) -> None:
        listing = self.query_one(OptionList)
        (listing.action_cursor_down if step > 0 else listing.action_cursor_up)()

    def action_page(self, step: int) -> None:
        body = self.query_one(Lines)
        body.scroll_relative(y=step * max(1, body.size.height - 1), animate=False)
