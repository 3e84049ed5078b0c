"""Prints output for the user. Any of it may quote an agent, so control characters are always escaped."""

from __future__ import annotations

import os
import sys

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.util.wording import count as count
from agentguard.util.wording import short as short

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def _write(fd: int, lines: tuple[str, ...]) -> None:
    if not all(line.isprintable() for line in lines):
        from agentguard.terminal.ansi import visible

        lines = tuple(map(visible, lines))
    frames.write_all(fd, "".join(f"{line}\n" for line in lines).encode())


def out(*lines: str) -> None:
    """Print lines to stdout."""
    _write(1, lines)


def note(*lines: str) -> None:
    """Print lines to stderr, ignoring write errors."""
    try:
        _write(2, lines)
    except OSError:
        pass


def as_json(value: object) -> None:
    import json

    frames.write_all(1, json.dumps(value, indent=2).encode() + b"\n")


def failure(error: AgentGuardError) -> None:
    """Print an error and its fix to stderr."""
    first, *more = error.message.split("\n")
    note(
        f"agentguard: {first}",
        *(f"  {line}" for line in more),
        *([f"  Fix: {error.fix}"] if error.fix else []),
    )


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows as lines with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def cut(text: str, width: int) -> str:
    """Truncate `text` to `width`, ending in "..." if it was longer."""
    return text if len(text) <= width else text[: width - 3] + "..."


def size(number: float) -> str:
    """Format a number of bytes in decimal units."""
    unit = next((unit for power, unit in enumerate("kMG", 2) if number < 1000**power), "T")
    return f"{number / 1000 ** ('kMGT'.index(unit) + 1):.1f} {unit}B"


def clock(timestamp: str, form: str = "%H:%M:%S") -> str:
    """Format an ISO 8601 timestamp in local time."""
    import datetime

    return datetime.datetime.fromisoformat(timestamp).astimezone().strftime(form)


def can_ask() -> bool:
    """Tell whether the user is there to answer: this is a terminal's foreground job."""
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def agrees(question: str) -> bool:
    """Ask a yes-or-no question, and tell whether the answer is yes."""
    frames.write_all(2, f"{question} [y/N] ".encode())
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not (os.isatty(0) and answer):
        note("")
    return answer.strip().lower() in (b"y", b"yes")


def confirm(question: str) -> None:
    """Ask a yes-or-no question, and raise AgentGuardError unless the answer is yes."""
    if not agrees(question):
        raise AgentGuardError("not confirmed, so nothing was changed.", "Answer y, or pass --yes.", status=1)
