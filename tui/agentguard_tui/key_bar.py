"""Rows of choices, each for a key or a click."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text
from textual import events
from textual.message import Message
from textual.widgets import Static


class Choice(Static):
    """A clickable label for a key."""

    class Clicked(Message):
        """Posted when a choice is clicked, with its key and the time."""

        def __init__(self, key: str, when: float) -> None:
            super().__init__()
            self.key, self.when = key, when

    def __init__(self, key: str, label: str, classes: str = "") -> None:
        super().__init__(classes=classes, markup=False)
        self.key = key
        self.relabel(label)

    def relabel(self, label: str) -> None:
        self.update(Text.assemble(({"escape": "esc"}.get(self.key, self.key), "bold"), " ", label))

    def on_click(self, event: events.Click) -> None:
        event.stop()
        self.post_message(self.Clicked(self.key, event.time))


class Hint(NamedTuple):
    """A key, what it does, and the screen's action for a click."""

    key: str
    label: str
    action: str


class KeyBar(Static):
    """The last line: as many keys as fit, each of which takes a click."""

    _shown: Text | None = None
    _places: Sequence[tuple[range, str]] = ()

    def show(self, hints: list[Hint], always: list[Hint]) -> None:
        """Show the first of `hints` that fit, and `always` at the right."""
        room = self.app.size.width - 1 - sum(len(f"{hint.key} {hint.label}  ") for hint in always)
        text, places = Text(), []

        def add(hint: Hint) -> None:
            start = len(text)
            text.append(hint.key, "bold blue").append(f" {hint.label}  ")
            places.append((range(start, len(text) - 1), hint.action))

        for hint in hints:
            if len(text) + len(f"{hint.key} {hint.label} ") <= room:
                add(hint)
        text.pad_right(max(0, room - len(text)))
        for hint in always:
            add(hint)
        text.rstrip()
        if text != self._shown:
            self._shown, self._places = text, places
            self.update(text, layout=False)

    def on_click(self, event: events.Click) -> None:
        for place, action in self._places:
            if event.x - self.gutter.left in place:
                self.call_later(self.screen.run_action, action)
