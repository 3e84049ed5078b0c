"""Taking out of a program's output all that could make a terminal read or set the clipboard.

Terminals forgive much, such as leading zeros and control characters in the midst of a sequence, and tmux and
screen pass wrapped sequences on. So the command strings that are known to be harmless pass, and no other.
"""

import re

_HARMLESS = re.compile(
    rb"""\x1b(?: \] (?: [0124789] | 1[0-9] | 22 | 66 | 99 | 10[45] | 11[0-9] | 133 | 633 | 777 ) [;\x07\x1b]
               | \] 1337; (?: File= | MultipartFile= | FilePart= | FileEnd )   # images
               | P [0-9;]{0,16} q                                              # sixel images
               | P [+$] q )                                                    # questions about the terminal
    """,
    re.VERBOSE,
)
# The start of an operating system command or a device control string, also in its 8-bit form; or an escape
# that waits for its next character, which a terminal may find after any number of ignored ones.
_SUSPECT = re.compile(rb"\x1b(?:[\]P]|(?![ -~]))|\xc2(?:[\x90\x9d]|\Z)")
_UNFINISHED = re.compile(rb"\xc2|\x1b(?:[\]P][ -~]{0,21})?")
_END = re.compile(rb"\x07|(?=[\x1b\n])")  # without its start the rest is only text, so a stray one hides little
_IN_ITS_PLACE = b"\x1b\\"  # ends whatever was begun, so that the two sides cannot join into a sequence


class Filter:
    def __init__(self) -> None:
        self._held = b""
        self._dropping = False

    def feed(self, data: bytes) -> bytes:
        data, self._held = self._held + data, b""
        kept, at = [], 0
        while at < len(data):
            if self._dropping:
                if not (end := _END.search(data, at)):
                    break
                self._dropping, at = False, end.end()
            if not (found := _SUSPECT.search(data, at)):
                kept.append(data[at:])
                break
            start = found.start()
            if _HARMLESS.match(data, start):
                kept.append(data[at : found.end()])
            elif _UNFINISHED.fullmatch(data, start):
                self._held = data[start:]
                kept.append(data[at:start])
                break
            else:
                kept += data[at:start], _IN_ITS_PLACE
                self._dropping = found[0] in (b"\x1b]", b"\x1bP")
            at = found.end()
        return b"".join(kept)
