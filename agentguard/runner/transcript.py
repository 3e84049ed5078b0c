"""Turns a terminal's output into the text that it showed: what has scrolled away, then the last screen."""

import re
import time

import pyte

from agentguard.runner.terminal_emulator import Emulator
from agentguard.terminal import ansi
from agentguard.util import timeouts

MAX_BYTES = 1024 * 1024  # of output; the emulator is slow
_MAX_SECONDS = timeouts.scaled(20)
_PIECE_BYTES = 8192
_MAX_LINES = 20_000
_COLUMNS = 400  # the log does not say how wide the terminal was, and too wide does little harm
_USUAL_ROWS = 60
_MAX_ROWS = 200
_ROW = re.compile(rb"\x1b\[(?:([0-9]{1,3});[0-9]{1,3}H|[0-9]{1,3};([0-9]{1,3})r)")
_SWITCH = re.compile(rb"\x1b\[\?(?:47|1047|1049)[hl]")


class _ScrollbackScreen(pyte.Screen):
    def __init__(self, columns: int, lines: int) -> None:
        self.scrollback: list[str] = []
        super().__init__(columns, lines)

    def text_of(self, y: int) -> str:
        row = self.buffer[y]
        return "".join(row[x].data[:4] for x in range(max(row, default=-1) + 1)).rstrip()

    def index(self) -> None:
        top, bottom = self.margins or (0, self.lines - 1)
        if self.cursor.y == bottom and top == 0:
            self.scrollback.append(self.text_of(0))
        super().index()


def render(output: bytes) -> str:
    """Render the output. Slow: call it in a thread."""
    rows = max((int(row or bottom) for row, bottom in _ROW.findall(output)), default=0)
    screen = _ScrollbackScreen(_COLUMNS, min(rows, _MAX_ROWS) if rows > 1 else _USUAL_ROWS)
    emulator = Emulator(screen.lines, screen.columns, screen)
    deadline = time.monotonic() + _MAX_SECONDS
    for part in _SWITCH.split(output)[-64:]:
        for start in range(0, len(part), _PIECE_BYTES):
            if time.monotonic() > deadline:
                return "agentguard: this output takes too long to render. To print it as it came: --raw\n"
            emulator.feed(part[start : start + _PIECE_BYTES], spell_bidi=True)
        screen.scrollback += map(screen.text_of, range(screen.lines))
        screen.reset()
    text = "\n".join(ansi.visible(line.replace("\u00a0", " ")) for line in screen.scrollback[-_MAX_LINES:])
    return re.sub(r"\n{3,}", "\n\n", text).strip("\n") + "\n"
