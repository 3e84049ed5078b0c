"""The list of a task's checkpoints, which stays visible above the chosen one's diff."""

from rich.text import Text
from textual import events
from textual.message import Message
from textual.widget import Widget

from agentguard_tui import formatting
from agentguard_tui.formatting import Record, plain

KEYS = {"older": ",", "newer": ".", "checkpoint": "c", "rewind": "w", "undo": "u", "fork": "f"}


def _row(one: Record, previous: int, digits: int) -> Text:
    mark = ("●", "bold green") if one["current"] else ("◆", "blue") if one["kept"] else ("○", "dim")
    lead = Text.assemble(mark, (f" {one['number']:>{digits}}", "bold"), (f"  {formatting.clock(one['time'])}  ", "dim"))
    if not one["number"]:
        return lead + plain("the task's start", "dim")
    lines = (f"+{one['insertions']}".rjust(6), "green"), (f" -{one['deletions']}".ljust(6), "red")
    notes = [
        plain(f"from {one['parent']}" * (one["parent"] != previous), "cyan"),
        plain(f"{len(one['held'])} held" * bool(one["held"]), "bold yellow"),
        plain("incomplete" * bool(one["left"]), "red"),
        plain(one["label"], "italic"),
        plain(one["subject"]),
    ]
    return Text.assemble(
        lead,
        formatting.count(one["files_changed"], "file").ljust(9),
        *lines,
        " ",
        Text(" · ").join(filter(None, notes)),
    )


class Timeline(Widget):
    """Lists checkpoints, newest first. Until the user chooses one, it selects the one that the worktree is at."""

    class Moved(Message):
        """Posted when the user chooses a checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.checkpoints: list[Record] = []
        self._number: int | None = None
        self._top = 0

    @property
    def chosen(self) -> Record | None:
        wanted = (one for one in self.checkpoints if one["number"] == self._number)
        return next(wanted, None) or next((one for one in self.checkpoints if one["current"]), None)

    def show(self, checkpoints: list[Record]) -> None:
        self.checkpoints = checkpoints[::-1]
        self.refresh(layout=True)

    def follow(self) -> None:
        self._number = None

    def step(self, older: int) -> None:
        if chosen := self.chosen:
            self._choose(self.checkpoints.index(chosen) + older)

    def _choose(self, index: int) -> None:
        if 0 <= index < len(self.checkpoints):
            self._number = self.checkpoints[index]["number"]
            self.refresh()
            self.post_message(self.Moved())

    def on_click(self, event: events.Click) -> None:
        if event.y < self.size.height - 1:
            self._choose(self._top + event.y)

    def on_mouse_scroll_down(self) -> None:
        self.step(1)

    def on_mouse_scroll_up(self) -> None:
        self.step(-1)

    def get_content_height(self, *_: object, **__: object) -> int:
        return len(self.checkpoints) + 1

    def render(self) -> Text:
        listed, width, room = self.checkpoints, self.size.width, max(1, self.size.height - 1)
        if not (chosen := self.chosen):
            return Text()
        self._top = top = max(0, min(listed.index(chosen) - room // 2, len(listed) - room))
        digits, rows = len(str(listed[0]["number"])), []
        for one, before in list(zip(listed, [*listed[1:], listed[-1]], strict=True))[top : top + room]:
            cursor = Text("▸", "bold blue") if one is chosen else Text(" ")
            rows.append(row := formatting.fitted(Text.assemble(cursor, _row(one, before["number"], digits)), width))
            if one is chosen:
                row.stylize_before("on #1c2b3f" if self.app.current_theme.dark else "on #ddeafc")
        rule = Text.assemble(
            *(part for name, key in KEYS.items() for part in ((f" {key}", "bold"), (f" {name} ", "dim")))
        )
        place = f" {listed.index(chosen) + 1} of {len(listed)} ─" * (len(listed) > room)
        rule = Text.assemble(("─", "dim"), rule, (place.rjust(width - rule.cell_len - 1, "─"), "dim"))
        return Text("\n").join([*rows, formatting.fitted(rule, width)])
