"""The approval prompt: a question, and the keys that answer it.

The keys work only once this very question has been visible, with the keyboard idle, for a moment. So a key that was
meant for the last question, a dialog, the filter or an agent's terminal never answers it.
"""

import functools
import math
from collections.abc import Sequence

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.timer import Timer
from textual.widgets import Static

from agentguard.client import formatting
from agentguard.errors import AgentGuardError
from agentguard_tui import client, diff
from agentguard_tui.dialogs import show_failure, show_toast
from agentguard_tui.formatting import Record, duration, plain, wrapped
from agentguard_tui.key_bar import Choice
from agentguard_tui.line_view import Lines, note

STILL_SECONDS = 0.8

_SCOPES = {"y": "once", "t": "task", "!": "always"}
_WANTS = {
    "host": "wants to connect to",
    "request": "wants to send",
    "push": "wants to push to",
    "command": "wants to run",
    "release": "has changed",
    "budget": "wants to spend more:",
}


def time_left(approval: Record) -> str:
    if not approval["expires"]:
        return "held"
    if not approval["waiting"]:
        return "next try"
    return f"{duration(math.ceil(-formatting.seconds_since(approval['expires'])))} left"


def _question_lines(approval: Record, dark: bool, width: int) -> Sequence[Text]:
    wants = _WANTS.get(approval["kind"], f"asks about a {approval['kind']}:")
    who = Text.assemble(plain(approval["task"], "bold"), plain(f" {wants} "), plain(approval["subject"], "bold yellow"))
    top, why = wrapped(who, width), wrapped(plain(approval["why"]), width)
    if approval["kind"] == "release":
        return diff.RenderedDiff(diff.parse(approval["detail"]), {}, width, dark=dark, top=[*top, *why])
    detail = formatting.detail(approval)
    top += [Text.assemble(("│ ", "dim"), part) for line in detail for part in wrapped(plain(line), width - 2)]
    if approval["covers"]:
        why += wrapped(plain(f"t and ! allow {approval['covers']}.", "dim"), width)
    return [*top, *why]


class Prompt(Vertical):
    """Shows one approval request, and sends the user's answer."""

    class Overflowed(Message):
        """Posted when the user tries to allow a question that is only partly visible."""

    def __init__(self, most_lines: int | None = None) -> None:
        """Make a prompt as high as its question, up to `most_lines`; without that, one that scrolls."""
        super().__init__()
        self.approval: Record | None = None
        self._most_lines = most_lines
        self._armed_at: float | None = None
        self._timer: Timer | None = None
        self._round = 0
        self._body = Lines()
        self._body.can_focus = most_lines is None

    def compose(self) -> ComposeResult:
        yield self._body
        with Horizontal(classes="choices"):
            yield Choice("y", "Allow once", "yes")
            yield Choice("t", "For this task", "yes")
            yield Choice("!", "Always", "yes")
            yield Choice("n", "Deny", "no")
            yield Static(id="left", markup=False)

    @property
    def armed(self) -> bool:
        return self._armed_at is not None

    @property
    def rows(self) -> int:
        """Return how high the prompt is, with its border and its choices."""
        return min(len(self._body.lines), self._most_lines or 0) + 3 if self.approval else 0

    @property
    def _cut(self) -> bool:
        in_sight = self._body.region.intersection(self.screen.region).height
        return self._most_lines is not None and len(self._body.lines) > in_sight

    def show(self, approval: Record | None, title: str) -> None:
        before, self.approval = self.approval, approval
        self.border_title = plain(title)
        self.query_one(".choices").display = bool(approval)
        if (before and before["id"]) != (approval and approval["id"]):
            self.disarm()
            renderer = approval and (lambda width: _question_lines(approval, self.app.current_theme.dark, width))
            self._body.show(renderer or note(), fresh=True)
        if approval:
            self._update_layout(approval)

    def on_resize(self) -> None:
        if self.approval:
            self.call_after_refresh(self._update_layout, self.approval)

    def _update_layout(self, approval: Record) -> None:
        too_long = self._most_lines is not None and len(self._body.lines) > self._most_lines
        if self._most_lines:
            self._body.styles.height = min(len(self._body.lines), self._most_lines)
        held = approval["kind"] == "release"
        labels = {"y": "Release" if held else "Allow once", "n": "Keep it held" if held else "Deny"}
        labels |= {"y": "Read all of it"} if too_long else {}
        for choice in self.query(Choice):
            choice.display = choice.key in "yn" or (_SCOPES[choice.key] in approval["scopes"] and not too_long)
            if choice.key in labels:
                choice.relabel(labels[choice.key])
        self.query_one("#left", Static).update(time_left(approval))

    def disarm(self) -> None:
        """Disable the answer keys, and restart their delay once the prompt has been drawn."""
        self._armed_at, self._round = None, self._round + 1
        self.remove_class("armed")
        self.call_after_refresh(self._wait, self._round)

    def _wait(self, turn: int) -> None:
        if self._timer:
            self._timer.stop()
        if self.approval:
            self._timer = self.set_timer(STILL_SECONDS, functools.partial(self._arm, turn))

    def _arm(self, turn: int) -> None:
        if turn == self._round and self.screen.is_active:
            self._armed_at = Message().time  # on the clock that stamps keys
            self.add_class("armed")

    def answer_by_key(self, event: events.Key) -> None:
        """Handle a key that no text field has taken: answer with it, or else disarm."""
        if event.character in (*_SCOPES, "n"):
            event.stop()
            self._answer(event.character, event.time)
        else:
            self.disarm()

    def on_choice_clicked(self, event: Choice.Clicked) -> None:
        event.stop()
        self._answer(event.key, event.when)

    def _answer(self, key: str, when: float) -> None:
        if not (approval := self.approval) or (key != "n" and _SCOPES[key] not in approval["scopes"]):
            return
        in_time = self._armed_at is not None and when >= self._armed_at and self.screen.is_active
        self.disarm()
        if key != "n" and self._cut:
            self.post_message(self.Overflowed())
        elif in_time:
            self.app.run_worker(self._resolve(approval, key != "n", _SCOPES.get(key, "once")))

    async def _resolve(self, approval: Record, allow: bool, scope: str) -> None:
        app = self.app
        try:
            await client.ask("resolve", start=False, id=approval["id"], allow=allow, scope=scope, by="the TUI")
        except AgentGuardError as failure:
            show_failure(app, failure)
            return
        if approval["kind"] == "release":
            body = f"Released {approval['subject']}." if allow else f"{approval['subject']} stays held."
        else:
            body = f"Allowed {formatting.allowed(approval, scope)}." if allow else f"Denied {approval['subject']}."
        show_toast(app, approval["task"], body)
