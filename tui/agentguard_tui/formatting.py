"""Formats values as short texts for display."""

import datetime
import os
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from agentguard.client import formatting
from agentguard.client.cost import amount, spent
from agentguard.terminal.ansi import visible
from agentguard.util.wording import changes as changes
from agentguard.util.wording import count as count
from agentguard.util.wording import short as short

Record = dict[str, Any]

LIVE = ("starting", "running", "exporting")
_NEAR_BUDGET = 0.8
_BARS = "▁▂▃▄▅▆▇"  # no full block, which would join the row above
STATE_STYLES = {
    "waiting": "bold reverse yellow",
    "asking": "bold yellow",
    "idle": "bold cyan",
    "working": "green",
    "running": "green",
    "starting": "green",
    "exporting": "green",
    "failed": "bold red",
    "stopped": "dim",
    "exited": "red",
    "finished": "blue",
}
_console = Console()


def plain(value: object, style: str = "") -> Text:
    """Return a value as one line of text, with control characters escaped and no markup."""
    return Text.assemble((visible(str(value)), style))


def wrapped(text: Text, width: int, lead: Text | None = None) -> list[Text]:
    """Wrap a text, with `lead` before the first line and an indent as wide before the others."""
    lead = lead or Text()
    first, *more = text.wrap(_console, max(10, width - lead.cell_len), overflow="fold")
    return [Text.assemble(lead, first), *(Text(" " * lead.cell_len) + line for line in more)]


def clipped(text: Text, width: int, most: int) -> list[Text]:
    """Wrap a text into at most so many lines. If there is more, the last ends in an ellipsis."""
    if most == 1 or text.cell_len <= width:
        return [fitted(text, min(width, text.cell_len))]
    lines = wrapped(text[: width * (most + 1)], width)
    if lines[most:]:
        lines[most - 1].rstrip()
        lines[most - 1 :] = [fitted(lines[most - 1].append("…"), width)]
    return lines


def one_line(text: str) -> str:
    return " ".join(text.split())


def fitted(text: Text, width: int) -> Text:
    """Truncate or pad a text to a width."""
    text = text.copy()
    text.truncate(width, overflow="ellipsis", pad=True)
    return text


def size(number: float) -> str:
    """Format a number of bytes in four characters at most."""
    for unit in "BkMGT":
        if number < 999.5:
            return f"{number:.1f}{unit}" if number < 9.95 and unit != "B" else f"{number:.0f}{unit}"
        number /= 1000
    return "much"


def duration(seconds: float) -> str:
    length, unit = next(((s, u) for s, u in ((86400, "d"), (3600, "h"), (100, "m")) if seconds >= s), (1, "s"))
    return f"{max(0, int(seconds // (60 if unit == 'm' else length)))}{unit}"


def age(timestamp: str) -> str:
    return duration(formatting.seconds_since(timestamp))


def clock(timestamp: str) -> str:
    return datetime.datetime.fromisoformat(timestamp).astimezone().strftime("%H:%M:%S")


def sparkline(values: Sequence[float], width: int, least_top: float) -> str:
    """Draw the last values as bars, scaled to their highest or `least_top`, so that idling does not look like work."""
    values = list(values)[-width:]
    top = max([least_top, *values])
    return "".join(_BARS[round(value / top * (len(_BARS) - 1))] for value in values).rjust(width)


def agent(task: Record) -> str:
    return os.path.basename(task["command"][0]) if task["command"] else ""


def state(task: Record, *, waiting: bool = False) -> Text:
    """Return the word for what a task is doing, as `ls` has it."""
    label = formatting.status(task, waiting=waiting).removesuffix(" for you")
    return plain(label, STATE_STYLES.get(label.partition(" ")[0], "yellow"))


def verdict_style(task: Record) -> str:
    return {"passed": "green", "failed": "bold red"}.get(formatting.verdict(task), "dim")


def cost(task: Record) -> Text:
    """Return a task's cost as `ls` has it, in yellow near its budget."""
    is_near = task.get("budget") and spent(task) >= _NEAR_BUDGET * task["budget"]
    return plain(amount(task), "bold yellow" if is_near else "")
