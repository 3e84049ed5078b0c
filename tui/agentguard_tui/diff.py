"""Parses a patch, and draws it with line numbers and syntax colours. Long lines wrap, so none hides its end."""

import codecs
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, overload

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_for_filename
from pygments.util import ClassNotFound
from rich.cells import chop_cells
from rich.syntax import ANSI_DARK, ANSISyntaxTheme
from rich.text import Text

from agentguard.terminal.ansi import visible
from agentguard_tui import formatting
from agentguard_tui.formatting import plain

_HUNK = re.compile(r"@@ -([0-9]+)\S* \+([0-9]+)")
_SAYS_NOTHING = ("index ", "--- ", "+++ ", "similarity index", "rename to", "new file mode 100644")
_MAX_LEXED = 200  # characters: a lexer's patterns can be slow on a line that was made to be
_SYNTAX = ANSISyntaxTheme(ANSI_DARK)  # by the names of colours, which the theme fills in
_TINTS = {True: {"+": "on #12301d", "-": "on #3d181c"}, False: {"+": "on #dafbe1", "-": "on #ffebe9"}}
_SIGNS = {"+": "green", "-": "red"}


class Row(NamedTuple):
    """One line of a file's diff."""

    sign: str  # +, - or a space; @ for a line of git's own
    number: int | None
    text: str


@dataclass
class FileDiff:
    """One file's part of a patch."""

    path: str
    kind: str = "changed"
    rows: list[Row] = field(default_factory=list)

    @functools.cached_property
    def tally(self) -> Text:
        added, removed = (sum(row.sign == sign for row in self.rows) for sign in "+-")
        return Text.assemble((f" +{added}" * bool(added), "green"), (f" -{removed}" * bool(removed), "red"))


def _unquoted(name: str) -> str:
    if not name.startswith('"'):
        return name
    return os.fsdecode(codecs.escape_decode(name[1:-1].encode())[0])


def parse(patch: str) -> list[FileDiff]:
    files: list[FileDiff] = []
    old = new = 0
    in_hunk = False
    for line in patch.removesuffix("\n").split("\n") if patch else ():
        if line.startswith("diff --git ") or not files:
            # Both names are the same, except in a rename, which names the new one again.
            names, in_hunk = line.removeprefix("diff --git "), False
            half = names[len(names) // 2 + 1 :]
            same = names[: len(names) // 2].replace("a/", "b/", 1) == half
            files.append(FileDiff(_unquoted(half).removeprefix("b/") if same else names))
            continue
        file = files[-1]
        if hunk := _HUNK.match(line):
            old, new, in_hunk = int(hunk[1]), int(hunk[2]), True
        elif in_hunk and line[:1] in ("+", "-", " "):
            file.rows.append(Row(line[0], old if line[0] == "-" else new, line[1:]))
            old, new = old + (line[0] != "+"), new + (line[0] != "-")
            continue
        elif line.startswith("rename to "):
            file.path, file.kind = _unquoted(line.removeprefix("rename to ")), "renamed"
        elif line.startswith(("new file", "deleted file")):
            file.kind = "created" if line.startswith("new") else "deleted"
        if not line.startswith(_SAYS_NOTHING):
            file.rows.append(Row("@", None, line))
    return files


@functools.lru_cache(256)
def _lexer(name: str) -> Lexer | None:
    try:
        return get_lexer_for_filename(name, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


def _coloured(code: str, path: str) -> Text:
    text = Text(code)
    if len(code) <= _MAX_LEXED and (lexer := _lexer(os.path.basename(path)[-_MAX_LEXED:])):
        # Only styles are taken from the lexer, which could leave text out.
        for start, kind, value in lexer.get_tokens_unprocessed(code + "\n"):
            if "Error" not in kind:
                text.stylize(_SYNTAX.get_style_for_token(kind), start, start + len(value))
    return text


class RenderedDiff(Sequence[Text]):
    """The rendered lines of a diff. Each is highlighted only when it is first read."""

    def __init__(
        self, files: list[FileDiff], marks: Mapping[str, Text], width: int, *, dark: bool, top: Sequence[Text] = ()
    ) -> None:
        self.starts: list[int] = []  # the line at which each file begins
        self._width, self._tints = width, _TINTS[dark]
        self._lines: list[Text | tuple[str, Row]] = [*top]
        self._digits = len(str(max((row.number or 0 for file in files for row in file.rows), default=0)))
        room = max(10, width - self._digits - 3)
        for file in files:
            self._lines += [Text()] * bool(self._lines)
            self.starts.append(len(self._lines))
            title = Text.assemble(plain(file.path, "bold"), (f"  {file.kind}", "dim"), file.tally)
            self._lines += formatting.wrapped(title, width, Text("▌ ", "blue"))
            if file.path in marks:
                self._lines += formatting.wrapped(marks[file.path], width, Text("▌ ", "blue"))
            for sign, number, raw in file.rows:
                text = visible(raw.expandtabs(4))
                first, *more = [text] if text.isascii() and len(text) <= room else chop_cells(text, room)
                self._lines.append((file.path, Row(sign, number, first)))
                self._lines += [(file.path, Row(sign, None, piece)) for piece in more]

    def __len__(self) -> int:
        return len(self._lines)

    @overload
    def __getitem__(self, index: int) -> Text: ...
    @overload
    def __getitem__(self, index: slice) -> list[Text]: ...
    def __getitem__(self, index: int | slice) -> Text | list[Text]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        if isinstance(found := self._lines[index], Text):
            return found
        path, (sign, number, code) = found
        if sign == "@":
            line = Text.assemble(" " * (self._digits + 3), (code, "cyan"))
        else:
            gutter = (f"{number or '':>{self._digits}} ", "dim"), (f"{sign if number else '↪'} ", _SIGNS.get(sign, ""))
            line = formatting.fitted(Text.assemble(*gutter, _coloured(code, path)), self._width)
            line.stylize_before(self._tints.get(sign, ""))
        self._lines[index] = line
        return line


def marks_of(notes: formatting.Record) -> dict[str, Text]:
    """Return the label of each path that the gate has held or flagged."""
    flagged = {path: plain(f"flagged: {why}", "magenta") for path, why in notes.get("flagged", {}).items()}
    return flagged | {path: plain(f"HELD: {why}", "bold yellow") for path, why in notes["held"].items()}
