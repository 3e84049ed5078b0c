"""Terminal escape sequences: finding them, making them harmless, and undoing the modes they set."""

import re

# One whole sequence: CSI, a string (OSC, DCS, APC, PM, SOS) or a plain escape.
SEQUENCE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|(?![\[\]PX^_])[ -/]*[0-~])")
COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
ALTERNATE_SCREEN = frozenset({47, 1047, 1049})

_UNFINISHED = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)\Z")
_LONGEST_SEQUENCE = 4096
_MODE_CHANGE = re.compile(
    rb"""\x1b(?: \[\? ([0-9;]{1,64}) ([hl])    # private modes
               | \[ ([<>]) ([0-9]{0,4}) u       # kitty's keyboard protocol
               | \[>4;? ([0-9]?) m              # xterm's modifyOtherKeys
               | ([=>])                         # the keypad
               | \[ ([0-9;]{0,9}) r             # the scroll region
               | \[ ([0-9]) [ ]q )              # the cursor's shape
    """,
    re.VERBOSE,
)
# The private modes that outlive a program, each with the value that a shell expects.
_PRIVATE_MODES = {
    **dict.fromkeys((1, 5, 6, 9, 66, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1016), False),
    **dict.fromkeys((2004, 2026, 2031, 2048, *ALTERNATE_SCREEN), False),
    7: True,
    25: True,
}


def visible(text: str, keep: str = "") -> str:
    """Spell out every character that a terminal would act on or hide, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


class Joiner:
    """Holds back a sequence that a read has cut in two, until its end arrives."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data, self._held = self._held + data, b""
        if cut := _UNFINISHED.search(data, max(0, len(data) - _LONGEST_SEQUENCE)):
            data, self._held = data[: cut.start()], data[cut.start() :]
        return data


class Modes:
    """Tracks the terminal modes that a program's output has switched on."""

    def __init__(self) -> None:
        self._joiner = Joiner()
        self._private: set[int] = set()  # those that differ from what a shell expects
        self._keyboard: list[bytes] = []  # the kitty keyboard protocol's stack
        self._other: dict[bytes, bytes] = {}  # how to undo it -> how it was done
        self._coloured = False

    @property
    def alternate_screen(self) -> bool:
        return bool(self._private & ALTERNATE_SCREEN)

    @property
    def bracketed_paste(self) -> bool:
        return 2004 in self._private

    def feed(self, data: bytes) -> None:
        data = self._joiner.feed(data)
        if b"\x1b" not in data:
            return
        self._coloured = True
        for match in _MODE_CHANGE.finditer(data):
            numbers, switch, push, flags, other_keys, keypad, region, shape = match.groups()
            if switch:
                self._set_private(numbers, on=switch == b"h")
            elif push == b">":
                self._keyboard = [*self._keyboard[-15:], match[0]]
            elif push:
                del self._keyboard[-(int(flags or 1) or 1) :]
            elif other_keys is not None:
                self._set(b"\x1b[>4m", match[0], on=other_keys not in (b"", b"0"))
            elif keypad:
                self._set(b"\x1b>", match[0], on=keypad == b"=")
            elif region is not None:
                # Setting the scroll region moves the cursor, hence the save and restore.
                self._set(b"\x1b7\x1b[r\x1b8", b"\x1b7" + match[0] + b"\x1b8", on=bool(region.strip(b";")))
            else:
                self._set(b"\x1b[0 q", match[0], on=shape != b"0")

    def _set_private(self, numbers: bytes, *, on: bool) -> None:
        for number in (int(digits) for digits in numbers.split(b";") if digits):
            if _PRIVATE_MODES.get(number, on) == on:
                self._private -= ALTERNATE_SCREEN if number in ALTERNATE_SCREEN else {number}
            else:
                self._private.add(number)

    def _set(self, undo: bytes, done: bytes, *, on: bool) -> None:
        if on:
            self._other[undo] = done
        else:
            self._other.pop(undo, None)

    def _switches(self, *, undo: bool) -> bytes:
        return b"".join(
            b"\x1b[?%d%s" % (number, b"h" if _PRIVATE_MODES[number] == undo else b"l")
            for number in sorted(self._private)
        )

    def undo(self) -> bytes:
        """Return the escape sequences that restore the modes that a shell expects."""
        # The keyboard stack belongs to the screen that it was pushed on, so it is popped first.
        keyboard = b"\x1b[<%du" % len(self._keyboard) if self._keyboard else b""
        colours = b"\x1b[0m" if self._coloured else b""
        return keyboard + b"".join(self._other) + self._switches(undo=True) + colours

    def redo(self) -> bytes:
        """Return the escape sequences that put a fresh terminal into these modes."""
        return self._switches(undo=False) + b"".join(self._other.values()) + b"".join(self._keyboard)
