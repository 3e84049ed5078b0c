"""Parses a patch, and draws it with line numbers and syntax colours. Long lines wrap, so none hides its end."""

import codecs
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_for_filename
from pygments.util import ClassNotFound
from rich.cells import chop_cells
from rich.syntax import ANSI_DARK, ANSISyntaxTheme
from rich.text import Text

from agentguard.terminal.ansi import visible
from agentguard_tui import formatting
from agentguard_tui.formatting import plain
from agentguard_tui.lazy_lines import LazyLines

_HUNK = re.compile(r"@@ -([0-9]+)\S* \+([0-9]+)")
_QUOTED = re.compile(r'"(?:[^"\\]|\\[^x]|\\x[0-9a-f]{2})*"')
_SAYS_NOTHING = ("index ", "--- ", "+++ ", "similarity index", "rename to", "new file mode 100644")
_MAX_LEXED = 200  # characters: a lexer's patterns can be slow on a line that was made to be
_SYNTAX = ANSISyntaxTheme(ANSI_DARK)  # by the names of colours, which the theme fills in
_TINTS = {True: {"+": "on #12301d", "-": "on #3d181c"}, False: {"+": "on #dafbe1", "-": "on #ffebe9"}}
SIGN_STYLES = {"+": "green", "-": "red"}
KIND_STYLES = {"created": "green", "changed": "blue", "deleted": "red", "renamed": "cyan"}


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


class Comment(NamedTuple):
    """The user's comment on some rows of a file's diff, or with none on the whole file."""

    path: str
    rows: tuple[Row, ...]
    text: str = ""

    @property
    def where(self) -> str:
        """Return the path and the line numbers, which are the new ones unless every line is a removed one."""
        kept = [row.number for row in self.rows if row.sign != "-"]
        if not (numbers := kept or [row.number for row in self.rows]):
            return self.path
        span = f"{numbers[0]}-{numbers[-1]}" if numbers[1:] else f"{numbers[0]}"
        return f"{self.path}:{span}" + " (removed)" * (not kept)


class _Place(NamedTuple):
    """What a rendered line belongs to: a file, maybe the row of it with this index, and maybe a comment."""

    file: FileDiff | None
    row: int | None = None
    comment: Comment | None = None


def _index_like(file: FileDiff, wanted: Row) -> int | None:
    """Return the index of the nearest row with the same sign and text, since a live diff's lines move."""
    same = (index for index, row in enumerate(file.rows) if (row.sign, row.text) == (wanted.sign, wanted.text))
    return min(same, key=lambda index: abs((file.rows[index].number or 0) - (wanted.number or 0)), default=None)


def _unquoted(name: str) -> str:
    """Undo git's quoting of a name. One that a limit on the patch's size has cut short stays as it is."""
    if not _QUOTED.fullmatch(name):
        return name
    return os.fsdecode(codecs.escape_decode(name[1:-1].encode(errors="backslashreplace"))[0])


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


class RenderedDiff(LazyLines):
    """The rendered lines of a diff. Each is highlighted only when it is first read."""

    def __init__(
        self,
        files: list[FileDiff],
        marks: Mapping[str, Text],
        width: int,
        *,
        dark: bool,
        top: Sequence[Text] = (),
        comments: Sequence[Comment] = (),
    ) -> None:
        self.files, self.marks, self.comments = files, marks, comments
        self.starts: list[int] = []  # the line at which each file begins
        self._width, self._tints = width, _TINTS[dark]
        self._lines: list[Text | tuple[str, Row]] = []
        self._places: list[_Place] = []
        self._digits = len(str(max((row.number or 0 for file in files for row in file.rows), default=0)))
        self._add(top, _Place(None))
        paths = {file.path for file in files}
        self._add_comments([comment for comment in comments if comment.path not in paths], _Place(None))
        for file in files:
            self._add([Text()] * bool(self._lines), _Place(None))
            self._add_file(file)

    def _add(self, lines: Sequence[Text | tuple[str, Row]], place: _Place) -> None:
        self._lines += lines
        self._places += [place] * len(lines)

    def _add_file(self, file: FileDiff) -> None:
        self.starts.append(len(self._lines))
        comments: dict[int | None, list[Comment]] = {}
        for comment in (comment for comment in self.comments if comment.path == file.path):
            comments.setdefault(_index_like(file, comment.rows[-1]) if comment.rows else None, []).append(comment)
        title = Text.assemble(plain(file.path, "bold"), (f"  {file.kind}", "dim"), file.tally)
        for heading in filter(None, (title, self.marks.get(file.path))):
            self._add(formatting.wrapped(heading, self._width, Text("▌ ", "blue")), _Place(file))
        self._add_comments(comments.get(None, []), _Place(file))
        room = max(10, self._width - self._digits - 3)
        for index, (sign, number, raw) in enumerate(file.rows):
            text, place = visible(raw.expandtabs(4)), _Place(file, index)
            first, *more = [text] if text.isascii() and len(text) <= room else chop_cells(text, room)
            self._add(
                [(file.path, Row(sign, number, first)), *((file.path, Row(sign, None, one)) for one in more)], place
            )
            self._add_comments(comments.get(index, []), place)

    def _add_comments(self, comments: list[Comment], place: _Place) -> None:
        bar = Text.assemble(" " * (self._digits + 1), ("┃ ", "magenta"))
        for comment in comments:
            is_apart = not place.file or (comment.rows and place.row is None)
            said = f"On {comment.where}, which has changed since: " * bool(is_apart) + comment.text
            parts = (formatting.wrapped(plain(line, "magenta"), self._width - len(bar)) for line in said.split("\n"))
            self._add([Text.assemble(bar, line) for part in parts for line in part], place._replace(comment=comment))

    def comment_on(self, lines: range) -> Comment | None:
        """Return the comment that is at these lines, or else an empty one on them, if they are of one file."""
        places = self._places[lines.start : lines.stop]
        if len(places) == 1:
            here = (one for one in self._places[lines.start :] if one.file is places[0].file)
            same = itertools.takewhile(lambda one: one.row == places[0].row, here)
            if found := places[0].comment or (
                places[0].file and next((one.comment for one in same if one.comment), None)
            ):
                return found
        if len(files := {id(one.file): one.file for one in places if one.file}) != 1:
            return None
        (file,) = files.values()
        rows = (file.rows[index] for index in dict.fromkeys(one.row for one in places) if index is not None)
        return Comment(file.path, tuple(row for row in rows if row.sign != "@"))

    def line_like(self, other: "RenderedDiff", line: int) -> int | None:
        """Return the line that shows here what `line` shows in another rendering, if one does."""
        if line >= len(other) or not (old := other._places[line]).file:
            return None
        if not (file := next((one for one in self.files if one.path == old.file.path), None)):
            return None
        row = None if old.row is None else _index_like(file, old.file.rows[old.row])
        if row is None and old.row is not None:
            return None
        return next(index for index, one in enumerate(self._places) if one.file is file and one.row == row)

    def __len__(self) -> int:
        return len(self._lines)

    def _line(self, index: int) -> Text:
        if isinstance(found := self._lines[index], Text):
            return found
        path, (sign, number, code) = found
        if sign == "@":
            line = Text.assemble(" " * (self._digits + 3), (code, "cyan"))
        else:
            gutter = (
                (f"{number or '':>{self._digits}} ", "dim"),
                (f"{sign if number else '↪'} ", SIGN_STYLES.get(sign, "")),
            )
            line = formatting.fitted(Text.assemble(*gutter, _coloured(code, path)), self._width)
            line.stylize_before(self._tints.get(sign, ""))
        self._lines[index] = line
        return line


def marks_of(notes: formatting.Record) -> dict[str, Text]:
    """Return the label of each path that the gate has held or flagged."""
    flagged = {path: plain(f"flagged: {why}", "magenta") for path, why in notes.get("flagged", {}).items()}
    return flagged | {path: plain(f"HELD: {why}", "bold yellow") for path, why in notes["held"].items()}
