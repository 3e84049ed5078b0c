"""A task's terminal screen, drawn again for someone who attaches.

Only the recent output is kept, and it is interpreted only on demand: a task that nobody attaches to
costs no emulation. It is never replayed as it came, or the terminal would answer its old queries.
"""

import contextlib
import re
import time
from typing import TYPE_CHECKING

from agentguard import escapes

if TYPE_CHECKING:
    from pyte.screens import Char

_KEPT_BYTES = 192 * 1024
_DRAW_SECONDS = 3
_MAX_SIZE = 1000

# What the emulator understands. It would misread the rest, and print parts of it.
_UNDERSTOOD = re.compile(rb"\x1b(?:\[[0-9;]*[@-HJ-MPXa-hlmr`]|\[\?[67][hl]|[78cDEM])")
_SWITCH = re.compile(rb"\x1b\[\?(?:47|1047|1049)([hl])")
_SCROLL = re.compile(rb"\x1b\[([0-9]{0,3})([ST])")
_COLOURS = ("black", "red", "green", "brown", "blue", "magenta", "cyan", "white")


class Screen:
    def __init__(self, rows: int, columns: int) -> None:
        self.size = rows, columns
        self._modes = escapes.Modes()
        self._recent = bytearray()

    def feed(self, data: bytes) -> None:
        self._modes.feed(data)
        self._recent += data
        if len(self._recent) > 2 * _KEPT_BYTES:
            del self._recent[:-_KEPT_BYTES]

    def redraw(self, rows: int, columns: int) -> bytes:
        """Output that shows the screen on a terminal of this size. Slow: call it in a thread."""
        import pyte

        height, width = (min(length, _MAX_SIZE) for length in self.size)
        screen = pyte.Screen(width, height)
        stream = pyte.ByteStream(screen)
        data = escapes.SEQUENCE.sub(lambda found: _translated(found[0], height), self._on_this_screen())
        deadline = time.monotonic() + _DRAW_SECONDS
        for start in range(0, len(data), 256):
            # pyte raises on a sequence with too many parameters, and then starts afresh.
            with contextlib.suppress(TypeError, ValueError, IndexError, UnboundLocalError):
                stream.feed(data[start : start + 256])
            if time.monotonic() > deadline:
                break

        lines = [_line([screen.buffer[y][x] for x in range(min(width, columns))]) for y in range(height)]
        used = max([screen.cursor.y, *(y for y, line in enumerate(lines) if line)]) + 1
        top = max(0, used - rows)
        drawn = "".join(f"\x1b[{y - top + 1};1H{lines[y]}" for y in range(top, used))
        cursor = f"\x1b[{max(screen.cursor.y - top, 0) + 1};{screen.cursor.x + 1}H{_style(screen.cursor.attrs)}"
        # The user's own screen scrolls away, rather than being wiped.
        room = b"" if self._modes.alternate_screen else b"\n" * rows
        return room + self._modes.redo() + f"\x1b[H\x1b[J{drawn}{cursor}".encode()

    def _on_this_screen(self) -> bytes:
        first, *rest = _SWITCH.split(bytes(self._recent[-_KEPT_BYTES:]))
        if self._modes.alternate_screen:
            return rest[-1] if rest else first
        before = b"" if rest[:1] == [b"l"] else first
        return before + b"".join(text for switch, text in zip(rest[::2], rest[1::2], strict=True) if switch == b"l")


def _translated(sequence: bytes, height: int) -> bytes:
    if scroll := _SCROLL.fullmatch(sequence):
        # Scrolling is a line feed at the bottom of the region, or a reverse one at its top.
        move, step = (b"B", b"\x1bD") if scroll[2] == b"S" else (b"A", b"\x1bM")
        return b"\x1b7\x1b[%d%s%s\x1b8" % (height, move, step * min(int(scroll[1] or 1), height))
    if sequence in (b"\x1b[s", b"\x1b[u"):
        return b"\x1b7" if sequence == b"\x1b[s" else b"\x1b8"
    return sequence if _UNDERSTOOD.fullmatch(sequence) else b""


def _line(cells: "list[Char]") -> str:
    while cells and cells[-1].data == " " and cells[-1].bg == "default" and not cells[-1].reverse:
        cells.pop()
    text, current = "", "\x1b[0m"
    for cell in cells:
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
