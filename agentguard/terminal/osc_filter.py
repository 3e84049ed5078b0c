"""Filters out the escape sequences that could make a terminal use the clipboard, a file or a program.

Terminals forgive much, such as leading zeros and control characters in the midst of a sequence, and tmux and screen
pass wrapped sequences on. So the command strings that are known to be harmless pass, and no other.
"""

import re

_IMAGE_ARGUMENT = (
    rb"(?: name | size | width | height | preserveAspectRatio | type | doNotMoveCursor ) = [\w+/=%.-]{0,500}"
)
_HARMLESS = re.compile(
    rb"""\x1b(?: \] (?: [012478] | 1[0-9] | 22 | 66 | 99 | 10[45] | 11[0-9] | 133 | 633 ) [;\x07\x1b]
               | \] 9; (?: [^0-9\x00-\x1f\x7f] | [0-9]{1,16} [ -/:<-~\x07] | [49]; )  # not ConEmu's 9;7, which runs
               | \] 777; (?: notify | precmd | preexec )                       # not urxvt's other extensions
               | \] 1337; File= %(inline)s :                                   # images; without inline=1, downloads
               | \] 1337; MultipartFile= %(inline)s (?: \x07 | \x1b\\ )
               | \] 1337; (?: FilePart= | FileEnd )
               | _G (?: (?: t=d | [a-su-zA-Z]=-?\w{1,10} ) (?: , | (?=[;\x1b]) ) ){0,40}  # any other t= names a file
                    (?: ; | \x1b\\ )
               | P [0-9;]{0,16} q                                              # sixel images
               | P [+$] q )                                                    # questions about the terminal
    """
    % {b"inline": rb"(?: %(other)s ; ){0,8} inline=1 (?: ; %(other)s ){0,8} ;?" % {b"other": _IMAGE_ARGUMENT}},
    re.VERBOSE,
)
# The start of an operating system command, a device control string or an application program command, also in its
# 8-bit form; or an escape that waits for its next character, which a terminal may find after many ignored ones.
_SUSPECT = re.compile(rb"\x1b(?:[\]P_]|(?![ -~]))|\xc2(?:[\x90\x9d\x9f]|\Z)")
_UNFINISHED = re.compile(
    rb"\xc2|\x1b(?:[\]P_][ -~]{0,21}|(?:\]1337;(?:Multipart)?File=[ -9;-~]{0,8192}|_G[ -:<-~]{0,600})\x1b?)?"
)
_END = re.compile(rb"\x07|(?=[\x1b\n])")  # without its start the rest is only text, so a stray one hides little
_IN_ITS_PLACE = b"\x1b\\"  # ends whatever was begun, so that the two sides cannot join into a sequence


class OscFilter:
    """A streaming filter that drops all OSC, DCS and APC strings but the known harmless ones."""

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
                self._dropping = found[0] in (b"\x1b]", b"\x1bP", b"\x1b_")
            at = found.end()
        return b"".join(kept)
