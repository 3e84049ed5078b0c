"""Filters a task's terminal output within a share of a processor, since the runner's time is under no limit."""

import asyncio
import time

from agentguard.protocol import frames
from agentguard.protocol.runner import TerminalInfo
from agentguard.terminal.osc_filter import OscFilter

SHARE = 0.1
BURST_SECONDS = 0.05

_SLICE_BYTES = 2048  # the worst slice takes about two milliseconds


class CpuBudget:
    """A token bucket of processor time."""

    def __init__(self, now: float) -> None:
        self._left, self._updated = BURST_SECONDS, now

    def charge(self, seconds: float, now: float) -> float:
        """Count time that was just used, and return how long to pause."""
        self._left = min(BURST_SECONDS, self._left + (now - self._updated) * SHARE) - seconds
        self._updated = now
        return max(0.0, -self._left / SHARE)


class TerminalFilter:
    """Removes the escape sequences that could use the clipboard or a file, unless the policy allows them."""

    def __init__(self, budget: CpuBudget, *, allow_all: bool) -> None:
        self._budget = budget
        self._filter = None if allow_all else OscFilter()

    async def feed(self, data: bytes) -> bytes:
        if not self._filter:
            return data
        kept = []
        for start in range(0, len(data), _SLICE_BYTES):
            began = time.thread_time()
            kept.append(self._filter.feed(data[start : start + _SLICE_BYTES]))
            if pause := self._budget.charge(time.thread_time() - began, time.monotonic()):
                await asyncio.sleep(pause)
        return b"".join(kept)


def terminal_frame_kinds(terminal: TerminalInfo | None) -> set[int]:
    """Return the kinds of frame that are written to the user's terminal."""
    streams = terminal.streams if terminal else ()
    return {frames.TERMINAL, *(kind for fd, kind in ((1, frames.STDOUT), (2, frames.STDERR)) if fd in streams)}
