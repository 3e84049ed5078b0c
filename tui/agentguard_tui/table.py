"""The table of tasks. Columns are dropped, the least needed first, as the terminal narrows."""

import os
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.coordinate import Coordinate
from textual.widgets import DataTable

from agentguard.client import formatting
from agentguard_tui.formatting import LIVE, Record, agent, duration, fitted, plain, size, sparkline, state
from agentguard_tui.state import TaskStates, UsageHistory

# Each column's least and greatest width. CPU and MEMORY have a sparkline before their five characters.
_COLUMNS = {
    "TASK": (12, 32),
    "REPO": (7, 24),
    "AGENT": (6, 12),
    "BACKEND": (7, 7),
    "STATE": (8, 10),
    "AGE": (3, 3),
    "CPU": (9, 21),
    "MEMORY": (9, 21),
    "TRAFFIC": (11, 11),
    "FILES": (5, 5),
    "HELD": (4, 4),
    "ASKS": (4, 4),
}
_DROP_ORDER = ("BACKEND", "TRAFFIC", "AGENT", "REPO", "MEMORY", "CPU", "FILES", "AGE")
_NUMBERS = ("AGE", "CPU", "MEMORY", "TRAFFIC", "FILES", "HELD", "ASKS")
_MARK_WIDTH = 2


def _names(task: Record) -> dict[str, Text]:
    mark = Text("▲ ", "bold red") if task.get("alerts") else Text(" " * _MARK_WIDTH)
    return {
        "TASK": Text.assemble(mark, plain(task["name"], "bold" if task["state"] in LIVE else "")),
        "REPO": plain(os.path.basename(task["repository"])),
        "AGENT": plain(agent(task)),
        "BACKEND": plain(task["backend"], "dim"),
        "STATE": state(task),
    }


def _numbers(board: TaskStates, task: Record, asks: int, widths: dict[str, int]) -> dict[str, Text]:
    usage = board.usage.get(task["name"]) or UsageHistory()
    sent, received = board.traffic(task)
    files = max(task["files_changed"], usage.last.get("files") or 0)
    held = max(task.get("held_count") or len(task["held"]), usage.last.get("protected", 0))
    cells = {
        "AGE": plain(duration(formatting.seconds_since(task["created"])), "dim"),
        "TRAFFIC": plain(f"↑{size(sent):>4} ↓{size(received):>4}" if sent or received else ""),
        "FILES": plain(files or ""),
        "HELD": plain(held or "", "bold yellow"),
        "ASKS": plain(f" {asks} " if asks else "", "bold reverse yellow"),
    }
    if usage.cpu and "CPU" in widths:
        bars = sparkline(usage.cpu, widths["CPU"] - 5, 1)
        cells["CPU"] = Text.assemble((bars, "green"), f"{usage.cpu[-1]:5.0%}")
    if usage.memory and "MEMORY" in widths:
        bars = sparkline(usage.memory, widths["MEMORY"] - 5, max(256e6, 1.5 * max(usage.memory)))
        cells["MEMORY"] = Text.assemble((bars, "magenta"), f"{size(usage.memory[-1]):>5}")
    return cells


def _widths(room: int, names: list[dict[str, Text]]) -> tuple[dict[str, int], int]:
    """Return the widths of the columns that fit, and the gap after each."""
    widths = {label: least for label, (least, _) in _COLUMNS.items()}
    wanted = {label: most for label, (_, most) in _COLUMNS.items()}
    for label in names[0] if names else ():
        wanted[label] = min(wanted[label], max(row[label].cell_len for row in names))
    widths["TASK"] = max(widths["TASK"], min(wanted["TASK"], 22))
    widths["STATE"] = max(widths["STATE"], wanted["STATE"])
    gap = 2 if room >= 130 else 1
    for label in _DROP_ORDER:
        if sum(widths.values()) + gap * len(widths) > room:
            del widths[label]
    spare = room - sum(widths.values()) - gap * len(widths)
    for group in (("TASK", "REPO", "AGENT"), ("CPU", "MEMORY")):
        while spare > 0 and (growing := [one for one in group if one in widths and widths[one] < wanted[one]]):
            widths[min(growing, key=widths.__getitem__)] += 1
            spare -= 1
    widths["TASK"] += max(0, spare)
    return widths, gap


class TaskTable(DataTable[Text]):
    """A table with one row for each task."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
        Binding("g,home", "scroll_top", show=False),
        Binding("G,end", "scroll_bottom", show=False),
        Binding("left", "screen.turn(-1)", show=False),
        Binding("right", "screen.turn(1)", show=False),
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

    def show(self, board: TaskStates, tasks: list[Record], room: int) -> None:
        """Update the rows, keeping the cursor on its task wherever that moves."""
        texts = {name: _names(task) for name, task in board.tasks.items()}
        widths, gap = drawn = _widths(room, list(texts.values()))
        asks = [one["task"] for one in board.waiting()]

        def cell(label: str, text: Text) -> Text:
            if label in _NUMBERS:
                text.pad_left(max(0, widths[label] - text.cell_len))
            return fitted(text, widths[label])

        rows = []
        for task in tasks:
            cells = texts[task["name"]] | _numbers(board, task, asks.count(task["name"]), widths)
            rows.append([cell(label, Text.assemble(cells.get(label, ""))) for label in widths])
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
