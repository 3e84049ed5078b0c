"""The table of tasks. Columns are dropped, the least needed first, as the terminal narrows."""

import os
import shlex
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.coordinate import Coordinate
from textual.widgets import DataTable

from agentguard.client.formatting import verdict
from agentguard_tui import formatting
from agentguard_tui.formatting import LIVE, Record, fitted, plain
from agentguard_tui.state import TaskStates

# Each column's least and greatest width. TITLE gets what the others leave.
_COLUMNS = {
    "TASK": (8, 30),
    "STATE": (11, 13),
    "TITLE": (14, 60),
    "CHANGES": (7, 13),
    "FILES": (5, 5),
    "HELD": (4, 4),
    "CHECK": (6, 8),
    "CONFLICTS": (9, 22),
    "COST": (5, 9),
    "AGENT": (5, 10),
    "REPO": (4, 16),
    "BACKEND": (7, 9),
    "AGE": (3, 4),
}
_OPTIONAL = ("BACKEND", "FILES", "AGE", "AGENT", "REPO", "HELD")  # these give way to a long title
_ESSENTIAL = ("COST", "CONFLICTS", "CHECK", "CHANGES")
_NUMBERS = ("CHANGES", "FILES", "HELD", "COST", "AGE")
_NARROW_WIDTHS = {"TASK": 18, "CONFLICTS": 9}
_NARROW = 110
_MARK_WIDTH = 2
_MAX_TEXT = 300

_Row = dict[str, Text]


def _changes(task: Record, files: int) -> Text:
    if task.get("merged"):
        return plain("merged", "magenta")
    if task["branch"]:
        return Text.assemble((f"+{task['insertions']}", "green"), (f" -{task['deletions']}", "red"))
    return plain(formatting.count(files, "file") if files else "", "dim")


def _conflicts(states: TaskStates, task: Record) -> Text:
    others = sorted(task.get("conflicts", ()), key=lambda other: other in states.tasks)
    return Text(" ").join(plain(other, "yellow" if other in states.tasks else "bold red") for other in others)


def _cells(states: TaskStates, task: Record) -> _Row:
    sample, is_live = states.sample(task), task["state"] in LIVE
    files = max(task["files_changed"], sample.get("files") or 0)
    held = max(task.get("held_count") or len(task["held"]), sample.get("protected", 0))
    mark = Text("▲ ", "bold red") if task.get("alerts") else Text(" " * _MARK_WIDTH)
    check = (
        plain("running", "cyan") if states.is_checking(task) else plain(verdict(task), formatting.verdict_style(task))
    )
    return {
        "TASK": Text.assemble(mark, plain(task["name"], "bold" if is_live else "")),
        "STATE": states.status_text(task),
        "TITLE": plain(task["title"]) if task.get("title") else plain(shlex.join(task["command"])[:_MAX_TEXT], "dim"),
        "CHANGES": _changes(task, files),
        "FILES": plain(files or ""),
        "HELD": plain(held or "", "bold yellow"),
        "CHECK": check,
        "CONFLICTS": _conflicts(states, task),
        "COST": formatting.cost(task),
        "AGENT": plain(formatting.agent(task), "dim"),
        "REPO": plain(os.path.basename(task["repository"]), "dim"),
        "BACKEND": plain(task["backend"], "dim"),
        "AGE": plain(formatting.age(task["created"]), "dim"),
    }


def _with_question(title: Text, task: Record, width: int) -> Text:
    """Put the question of an agent that asks after its title, or in its place if both do not fit."""
    if not task.get("question"):
        return title
    question = plain(task["question"].partition("\n")[0][:_MAX_TEXT], "yellow")
    return Text("  ").join([title, question]) if title.cell_len + 2 + question.cell_len <= width else question


def _widths(room: int, rows: list[_Row]) -> tuple[dict[str, int], int]:
    """Return the widths of the columns that fit, and the gap after each."""
    longest = {label: max((row[label].cell_len for row in rows), default=0) for label in _COLUMNS}
    widths = {label: max(least, min(most, longest[label])) for label, (least, most) in _COLUMNS.items()}
    gap, wanted = 1 if room < _NARROW else 2, min(widths["TITLE"], room // 3)
    widths |= {label: min(widths[label], most) for label, most in _NARROW_WIDTHS.items() if room < _NARROW}

    def left() -> int:
        return room - sum(widths.values()) + widths["TITLE"] - gap * len(widths)

    empty = [label for label in (*_OPTIONAL, *_ESSENTIAL) if not longest[label]]
    if "HELD" in empty:
        del widths["HELD"]
    for labels, least in (((*_OPTIONAL[:2], *empty, *_OPTIONAL), wanted), (_ESSENTIAL, _COLUMNS["TITLE"][0] - 4)):
        for label in labels:
            if left() < least:
                widths.pop(label, None)
    widths["TITLE"] = max(1, left())
    return widths, gap


class TaskTable(DataTable[Text]):
    """A table with one row for each task."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
        Binding("g,home", "scroll_top", show=False),
        Binding("G,end", "scroll_bottom", show=False),
        Binding("left", "screen.switch_pane(-1)", show=False),
        Binding("right", "screen.switch_pane(1)", show=False),
        Binding("enter", "screen.do('attach')", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cell_padding=0, cursor_foreground_priority="renderable")
        self.names: list[str] = []
        self._drawn: tuple[dict[str, int], int] | None = None

    @property
    def chosen(self) -> str | None:
        return self.names[self.cursor_row] if 0 <= self.cursor_row < len(self.names) else None

    def choose(self, name: str | None) -> bool:
        if name not in self.names:
            return False
        self.move_cursor(row=self.names.index(name))
        return True

    def on_resize(self) -> None:
        self.call_after_refresh(self._scroll_cursor_into_view)

    def show(self, states: TaskStates, tasks: list[Record], room: int) -> None:
        """Update the rows, keeping the cursor on its task wherever that moves."""
        texts = {name: _cells(states, task) for name, task in states.tasks.items()}
        widths, gap = drawn = _widths(room, list(texts.values()))

        def cell(label: str, text: Text) -> Text:
            if label in _NUMBERS:
                text.pad_left(max(0, widths[label] - text.cell_len))
            return fitted(text, widths[label])

        rows = []
        for task in tasks:
            cells = texts[task["name"]]
            cells["TITLE"] = _with_question(cells["TITLE"], task, widths["TITLE"])
            rows.append([cell(label, cells[label]) for label in widths])
        names = [task["name"] for task in tasks]
        if (names, drawn) == (self.names, self._drawn):
            for y, row in enumerate(rows):
                for x, (old, new) in enumerate(zip(self.get_row_at(y), row, strict=True)):
                    if old != new:
                        self.update_cell_at(Coordinate(y, x), new)
            return
        chosen, place, scrolled = self.chosen, self.cursor_row, self.scroll_y
        self.clear(columns=True)
        for label, width in widths.items():
            self.add_column(cell(label, Text(" " * _MARK_WIDTH * (label == "TASK") + label)), width=width + gap)
        self.add_rows(rows)
        self.names, self._drawn, self.scroll_y = names, drawn, scrolled
        if not self.choose(chosen):
            self.move_cursor(row=max(0, min(place, len(names) - 1)))
