"""Rings the terminal's bell and sets the window title while an approval is pending."""

import re

# Matches text and complete escape sequences. Where terminals differ on a sequence's end, the later one counts.
_WHOLE = re.compile(
    rb"""(?: [^\x1b]+
           | \x1b \[ [^@-~\x1b]* (?: [@-~] | (?=\x1b) )                  # CSI
           | \x1b \] [^\x07\x1b]* (?: \x07 | \x1b\\ | (?=\x1b[^\\]) )    # OSC
           | \x1b [PX^_k] [^\x1b]* (?: \x1b[^\\] [^\x1b]* )* \x1b\\      # other strings; tmux's doubles each ESC
           | \x1b (?![\[\]PX^_k]) [^0-~\x1b]* (?: [0-~] | (?=\x1b) )
         )*""",
    re.VERBOSE,
)
_HALF_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_SETS_TITLE = re.compile(rb"\x1b\][02];")

_BELL = b"\x07"
_SAVE_TITLE = b"\x1b[22;2t"
# A terminal that cannot save titles is left with an empty one.
_RESTORE_TITLE = b"\x1b]2;\x07\x1b[23;2t"


class Bell:
    """Tracks the task's output, so that the bell and title never land inside an escape sequence or a character."""

    def __init__(self) -> None:
        self._open = b""  # a short form of the escape sequence that the output is in the middle of
        self._last = b""
        self._title: bytes | None = None  # set while an approval is pending
        self._ring = False
        self._showing = False
        self._overwritten = False

    def feed(self, data: bytes) -> None:
        """Track output that has been written to the terminal."""
        self._last = (self._last + data[-3:])[-3:]
        data = self._open + data
        if b"\x1b" not in data:
            return
        self._overwritten = self._overwritten or (self._showing and bool(_SETS_TITLE.search(data)))
        whole = _WHOLE.match(data)
        rest = data[whole.end() if whole else 0 :]
        # Keep only what decides how the sequence ends: its start, and a trailing ESC that is not yet paired.
        escapes = len(rest) - len(rest.rstrip(b"\x1b"))
        self._open = rest if len(rest) <= 4 else rest[:4].replace(b"\x1b", b" ").replace(b" ", b"\x1b", 1)
        self._open += b"\x1b" * (len(rest) > 4 and escapes % 2)

    def set(self, task: str | None, *, ring: bool) -> None:
        """Set the name of the task that waits, or None. The name comes from the user, never from a sandbox."""
        self._title = f"agentguard: {task} waits. See: agentguard approvals".encode() if task else None
        self._ring = bool(task) and (self._ring or ring)

    def due(self) -> bytes:
        """Return the bytes to write now.

        In the middle of a sequence or a character, return none and keep them pending.
        """
        if not (self._title or self._showing) or self._open or _HALF_CHARACTER.search(self._last):
            return b""
        if not self._title:
            return self.off()
        title = b"\x1b]2;%s\x07" % self._title if self._overwritten or not self._showing else b""
        due = _SAVE_TITLE * (not self._showing) + title + _BELL * self._ring
        self._showing, self._overwritten, self._ring = True, False, False
        return due

    def off(self) -> bytes:
        """Return the bytes that restore the window title, if it was changed."""
        showing, self._showing = self._showing, False
        return _RESTORE_TITLE * showing
