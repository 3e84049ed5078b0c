"""Emulates a task's terminal, to redraw its screen for a client that attaches or watches.

Only the recent output is kept, and it is interpreted only for a client, or to tell an agent's activity.
It is never replayed as it came, or the terminal would answer its old queries.
"""

import asyncio
import codecs
import contextlib
import itertools
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from agentguard.protocol.channel import Channel
from agentguard.terminal import ansi
from agentguard.util import timeouts

if TYPE_CHECKING:
    import pyte
    from pyte.screens import Char

_KEPT_BYTES = 192 * 1024
_DRAW_SECONDS = timeouts.scaled(3)
_FRAME_SECONDS = 0.1
_MAX_SIZE = 1000

# What the emulator understands. It would misread the rest, and print parts of it.
_UNDERSTOOD = re.compile(rb"\x1b(?:\[[0-9;]*[@-HJ-MPXa-hlmr`]|\[\?[67][hl]|[78cDEM])")
_SWITCH = re.compile(rb"\x1b\[\?(?:47|1047|1049)([hl])")
_SCROLL = re.compile(rb"\x1b\[([0-9]{0,3})([ST])")
_COLOURS = ("black", "red", "green", "brown", "blue", "magenta", "cyan", "white")
_BIDI = re.compile("[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
# At a character without width, pyte gives up the rest of the text.
_WIDTHLESS = re.compile("[\x80-\x9f\u200b-\u200d\u2028\u2029\u2060-\u2064\ufe00-\ufe0f\ufeff]")
_MAX_MARKS = 4  # characters in one cell

Line = list[tuple[str, str]]  # pieces of text, each with the escape sequence that sets its style


class Emulator:
    """Draws output on a pyte screen: a new one of this size, unless one is given."""

    def __init__(self, rows: int, columns: int, screen: "pyte.Screen | None" = None) -> None:
        import pyte

        self.screen = screen or pyte.Screen(min(columns, _MAX_SIZE), min(rows, _MAX_SIZE))
        self._stream = pyte.Stream(self.screen)
        self._joiner = ansi.Joiner()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes, *, spell_bidi: bool = False) -> None:
        data = ansi.SEQUENCE.sub(lambda found: _translated(found[0], self.screen.lines), self._joiner.feed(data))
        text = _WIDTHLESS.sub("", self._decoder.decode(data))
        text = _BIDI.sub(lambda found: ansi.visible(found[0]) if spell_bidi else "", text)
        deadline = time.monotonic() + _DRAW_SECONDS
        for start in range(0, len(text), 256):
            # pyte raises on a sequence with too many parameters, and then starts afresh.
            with contextlib.suppress(TypeError, ValueError, IndexError, UnboundLocalError):
                self._stream.feed(text[start : start + 256])
            if time.monotonic() > deadline:
                break

    def resize(self, rows: int, columns: int) -> None:
        """Resize as a terminal does: blank lines go from the bottom before any go from the top."""
        screen, rows, columns = self.screen, min(rows, _MAX_SIZE), min(columns, _MAX_SIZE)
        written = (y for y, row in screen.buffer.items() if any(cell.data != " " for cell in row.values()))
        lost = max(0, max([screen.cursor.y, *written]) + 1 - rows)
        kept = {y - lost: row for y, row in screen.buffer.items() if lost <= y < lost + rows}
        screen.buffer.clear()
        screen.buffer.update(kept)
        screen.lines, screen.margins = rows, None
        screen.resize(rows, columns)
        screen.cursor.y, screen.cursor.x = max(0, screen.cursor.y - lost), min(screen.cursor.x, columns - 1)
        screen.dirty.clear()
        screen.dirty.update(range(rows))


class Screen:
    """The recent output and the modes of a task's terminal."""

    def __init__(self, rows: int, columns: int) -> None:
        self.size = rows, columns
        self.earlier_size = self.size  # before the last resize
        self.resized_at = float("-inf")  # by the monotonic clock
        self.fed = 0  # bytes, in all
        self._fed_at_resize = 0
        self._modes = ansi.Modes()
        self._recent = bytearray()

    @property
    def bracketed_paste(self) -> bool:
        return self._modes.bracketed_paste

    def feed(self, data: bytes) -> None:
        self._modes.feed(data)
        self._recent += data
        self.fed += len(data)
        if len(self._recent) > 2 * _KEPT_BYTES:
            del self._recent[:-_KEPT_BYTES]

    def resize(self, rows: int, columns: int) -> None:
        if (rows, columns) == self.size:
            return
        if self.fed > self._fed_at_resize:
            self.earlier_size = self.size
        self.size, self._fed_at_resize, self.resized_at = (rows, columns), self.fed, time.monotonic()

    def split_at_resize(self, latest: bytes) -> tuple[bytes, bytes]:
        """Split the latest output into what was written for the earlier size, and for the present one."""
        cut = max(0, len(latest) - (self.fed - self._fed_at_resize))
        return latest[:cut], latest[cut:]

    def since(self, fed: int) -> bytes | None:
        """Return the output after the first `fed` bytes, or None if the screen must be emulated afresh."""
        if (new := self.fed - fed) > _KEPT_BYTES:
            return None
        # With a little before it, in case a switch of screens was cut in two.
        return None if _SWITCH.search(self._recent[-new - 7 :]) else bytes(self._recent[len(self._recent) - new :])

    def redraw(self, rows: int, columns: int) -> bytes:
        """Return output that draws the screen on a terminal of this size. Slow: call it in a thread."""
        emulator, (before, after) = Emulator(*self.earlier_size), self.split_at_resize(self.on_this_screen())
        emulator.feed(before)
        emulator.resize(*self.size)
        emulator.feed(after)
        screen = emulator.screen
        height, width = screen.lines, screen.columns
        lines = [_line([screen.buffer[y][x] for x in range(min(width, columns))]) for y in range(height)]
        used = max([screen.cursor.y, *(y for y, line in enumerate(lines) if line)]) + 1
        top = max(0, used - rows)
        drawn = "".join(f"\x1b[{y - top + 1};1H{lines[y]}" for y in range(top, used))
        cursor = f"\x1b[{max(screen.cursor.y - top, 0) + 1};{screen.cursor.x + 1}H{_style(screen.cursor.attrs)}"
        # The user's own screen scrolls away, rather than being wiped.
        room = b"" if self._modes.alternate_screen else b"\n" * rows
        return room + self._modes.redo() + f"\x1b[H\x1b[J{drawn}{cursor}".encode()

    def on_this_screen(self) -> bytes:
        """Return the recent output that went to the screen now in use, main or alternate."""
        first, *rest = _SWITCH.split(bytes(self._recent[-_KEPT_BYTES:]))
        if self._modes.alternate_screen:
            return rest[-1] if rest else first
        before = b"" if rest[:1] == [b"l"] else first
        return before + b"".join(text for switch, text in zip(rest[::2], rest[1::2], strict=True) if switch == b"l")


class ScreenFollower:
    """Renders a Screen incrementally, interpreting each byte once."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self._fed = 0
        self._size: tuple[int, int] | None = None
        self._emulator: Emulator | None = None
        self._emulated_size = screen.earlier_size
        self._data = b"", b""  # the new output, from before the last resize and from after it
        self._lines: dict[int, Line] = {}

    def catch_up(self) -> bool:
        """Take the screen's new output, in the thread that feeds it. Return whether `lines` needs to run again."""
        screen = self.screen
        if (self._fed, self._size) == (screen.fed, screen.size):
            return False
        data = screen.since(self._fed) if self._emulator else None
        if data is None:
            self._emulator, self._emulated_size, data = None, screen.earlier_size, screen.on_this_screen()
        self._fed, self._size, self._data = screen.fed, screen.size, screen.split_at_resize(data)
        return True

    @property
    def cursor(self) -> tuple[int, int]:
        """Return the cursor's row and column, as of the last call of `lines`."""
        return (self._emulator.screen.cursor.y, self._emulator.screen.cursor.x) if self._emulator else (0, 0)

    def lines(self) -> list[Line]:
        """Render the screen, down to its last line that is not blank. Slow: call it in a thread."""
        assert self._size is not None
        if not self._emulator:
            self._emulator, self._lines = Emulator(*self._emulated_size), {}
        (before, after), self._data = self._data, (b"", b"")
        self._emulator.feed(before, spell_bidi=True)
        if self._emulated_size != self._size:
            self._emulator.resize(*self._size)
            self._emulated_size, self._lines = self._size, {}
        self._emulator.feed(after, spell_bidi=True)
        screen = self._emulator.screen
        for y in screen.dirty:
            row = screen.buffer[y]
            cells = _trimmed([row[x] for x in range(min(max(row, default=-1) + 1, screen.columns))])
            runs = ([*run] for _, run in itertools.groupby(cells, lambda cell: cell[1:]))
            self._lines[y] = [("".join(cell.data[:_MAX_MARKS] for cell in run), _style(run[0])) for run in runs]
        screen.dirty.clear()
        used = max((y for y, line in self._lines.items() if line), default=-1) + 1
        return [self._lines.get(y, []) for y in range(used)]


async def stream_screen(
    follower: ScreenFollower,
    client: Channel,
    next_change: Callable[[], asyncio.Event | None],
    feed: Callable[[], None] | None = None,
) -> None:
    """Send a client the screen whenever it changes, until `next_change` gives None. `feed` runs first, in a thread."""
    shown = None
    while True:
        changed, began = next_change(), time.monotonic()
        if feed:
            await asyncio.to_thread(feed)
        if follower.catch_up() and (lines := await asyncio.to_thread(follower.lines)) != shown:
            client.send_message({"event": "screen", "lines": (shown := lines)})
        if not changed:
            return
        # Whatever the task prints, rendering takes a quarter of a core at most.
        await asyncio.sleep(max(_FRAME_SECONDS, 3 * (time.monotonic() - began)))
        await client.drain()
        await changed.wait()


def _translated(sequence: bytes, height: int) -> bytes:
    if scroll := _SCROLL.fullmatch(sequence):
        # Scrolling is a line feed at the bottom of the region, or a reverse one at its top.
        move, step = (b"B", b"\x1bD") if scroll[2] == b"S" else (b"A", b"\x1bM")
        return b"\x1b7\x1b[%d%s%s\x1b8" % (height, move, step * min(int(scroll[1] or 1), height))
    if sequence in (b"\x1b[s", b"\x1b[u"):
        return b"\x1b7" if sequence == b"\x1b[s" else b"\x1b8"
    return sequence if _UNDERSTOOD.fullmatch(sequence) else b""


def _trimmed(cells: "list[Char]") -> "list[Char]":
    while cells and cells[-1].data == " " and cells[-1].bg == "default" and not cells[-1].reverse:
        cells.pop()
    return cells


def _line(cells: "list[Char]") -> str:
    text, current = "", "\x1b[0m"
    for cell in _trimmed(cells):
        if (style := _style(cell)) != current:
            text += (current := style)
        text += cell.data
    return text if current == "\x1b[0m" else text + "\x1b[0m"


def _style(cell: "Char") -> str:
    flags = {
        "1": cell.bold,
        "3": cell.italics,
        "4": cell.underscore,
        "7": cell.reverse,
        "9": cell.strikethrough,
    }
    codes = ["0", *(code for code, on in flags.items() if on), *_colour(cell.fg, 30), *_colour(cell.bg, 40)]
    return f"\x1b[{';'.join(codes)}m"


def _colour(name: str, base: int) -> list[str]:
    if (plain := name.removeprefix("bright")) in _COLOURS:
        return [str(base + _COLOURS.index(plain) + (0 if plain == name else 60))]
    if re.fullmatch("[0-9a-f]{6}", name):
        return [str(base + 8), "2", *map(str, bytes.fromhex(name))]
    return []
