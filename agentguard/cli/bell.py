"""The bell and the window's title, which say that a question waits. They go between the task's own output."""

import re

# Text and whole sequences, as far as they go. Where terminals differ, a sequence counts as the longer.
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
    def __init__(self) -> None:
        self._open = b""  # stands for the sequence that the output is in the middle of
        self._last = b""
        self._title: bytes | None = None  # while something waits
        self._ring = False
        self._showing = False
        self._overwritten = False

    def feed(self, data: bytes) -> None:
        self._last = (self._last + data[-3:])[-3:]
        data = self._open + data
        if b"\x1b" not in data:
            return
        self._overwritten = self._overwritten or (self._showing and bool(_SETS_TITLE.search(data)))
        whole = _WHOLE.match(data)
        rest = data[whole.end() if whole else 0 :]
        # Only its start says how it ends, and whether it stops at an ESC that is not yet paired.
        escapes = len(rest) - len(rest.rstrip(b"\x1b"))
        self._open = rest if len(rest) <= 4 else rest[:4].replace(b"\x1b", b" ").replace(b" ", b"\x1b", 1)
        self._open += b"\x1b" * (len(rest) > 4 and escapes % 2)

    def set(self, task: str | None, *, ring: bool) -> None:
        """`task` is the name of the task while it waits. It is the user's word, and no sandbox's."""
        self._title = f"agentguard: {task} waits. See: agentguard approvals".encode() if task else None
        self._ring = bool(task) and (self._ring or ring)

    def due(self) -> bytes:
        """What to write now. In the middle of a sequence or a character that is nothing, and it stays due."""
        if not (self._title or self._showing) or self._open or _HALF_CHARACTER.search(self._last):
            return b""
        if not self._title:
            return self.off()
        title = b"\x1b]2;%s\x07" % self._title if self._overwritten or not self._showing else b""
        due = _SAVE_TITLE * (not self._showing) + title + _BELL * self._ring
        self._showing, self._overwritten, self._ring = True, False, False
        return due

    def off(self) -> bytes:
        """What gives the title back."""
        showing, self._showing = self._showing, False
        return _RESTORE_TITLE * showing
