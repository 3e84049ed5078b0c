"""A row of choices, each for a key or a click."""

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
