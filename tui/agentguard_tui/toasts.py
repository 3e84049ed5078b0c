"""Toasts: short reports. They have lines of their own in a screen's layout, so that they cover nothing."""

import math
import time

from rich.text import Text
from textual.message import Message
from textual.notifications import SeverityLevel
from textual.widgets import Static

from agentguard_tui import formatting
from agentguard_tui.formatting import plain

_KEPT = 50
_PROGRESS_SECONDS = 600
_FAILURE_LINES = 6
_COLOURS = {"information": "green", "warning": "yellow", "error": "red"}


class Toast(Message):
    """A report, which is posted to the application. One that has no `seconds` stays until it is dismissed."""

    def __init__(self, title: str, message: str, severity: SeverityLevel, seconds: float | None) -> None:
        super().__init__()
        self.title, self.message, self.severity = title, message, severity
        self.expires = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def stays(self) -> bool:
        return self.expires == math.inf

    def lines(self, width: int, most: int) -> list[Text]:
        colour = _COLOURS[self.severity]
        text = Text.assemble(plain(f"{self.title}: ", f"bold {colour}"), plain(self.message))
        text.append("  esc clears this" * self.stays, "dim")
        return [Text.assemble(("▌ ", colour), line) for line in formatting.clipped(text, width - 2, most)]


class ProgressToast(Toast):
    """Says that an action is under way. The next toast with its title, or a failure, takes its place."""

    def __init__(self, title: str, message: str) -> None:
        super().__init__(title, message, "information", _PROGRESS_SECONDS)


class ToastLog:
    """The toasts that have not expired, the oldest first."""

    def __init__(self) -> None:
        self._toasts: list[Toast] = []

    def current(self) -> list[Toast]:
        return [toast for toast in self._toasts if toast.expires > time.monotonic()]

    def add(self, new: Toast) -> None:
        over = [one for one in self._toasts if isinstance(one, ProgressToast) and (new.stays or one.title == new.title)]
        self._toasts = [toast for toast in self._toasts if toast not in over]
        staying = [new] if new.stays else [toast for toast in self._toasts if toast.stays]
        self._toasts = [*staying, *[toast for toast in (*self.current(), new) if not toast.stays][-_KEPT:]]

    def clear(self) -> None:
        self._toasts.clear()

    def clear_failure(self) -> None:
        self._toasts = [toast for toast in self._toasts if not toast.stays]


class ToastBar(Static):
    """Shows the failure of the user's last action, if any, and as many of the newest other toasts as fit."""

    _shown: list[Text] | None = None

    def show(self, log: ToastLog, most_lines: int) -> int:
        """Update the bar, and return its height."""
        width, toasts = self.app.size.width - 2, log.current()
        failure = [line for toast in toasts if toast.stays for line in toast.lines(width, _FAILURE_LINES)]
        room, others = max(1, most_lines - len(failure)), list[Text]()
        for toast in (toast for toast in reversed(toasts) if not toast.stays):
            if len(more := toast.lines(width, room) + others) > room:
                break
            others = more
        if (lines := others + failure) != self._shown:
            self._shown, self.display = lines, bool(lines)
            self.update(Text("\n").join(lines))
        return len(lines)
