"""The diff pane: a diff with a cursor, and beside it the lists of its files and commits."""

import bisect
import functools
import os
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.strip import Strip

from agentguard_tui import formatting
from agentguard_tui.diff import KIND_STYLES, Comment, FileDiff, RenderedDiff
from agentguard_tui.formatting import Record, plain
from agentguard_tui.line_view import Lines, Renderer, note

_CURSOR = {True: Style(bgcolor="#27456e"), False: Style(bgcolor="#c4ddfb")}
_LETTERS = {"created": "A", "changed": "M", "deleted": "D", "renamed": "R"}
_MAX_FILES = 500


class DiffView(Lines):
    """A diff with a cursor, which is always in sight, and is drawn while the view has the focus."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j,down", "move(1)", show=False),
        Binding("k,up", "move(-1)", show=False),
        Binding("g,home", "move(-1000000000)", show=False),
        Binding("G,end", "move(1000000000)", show=False),
        Binding("v", "select", show=False),
    ]

    class Moved(Message):
        """Posted when the cursor has moved, or the diff has changed."""

    def __init__(self) -> None:
        super().__init__(id="diff")
        self.commits: list[Record] = []
        self.cursor = 0
        self.mark: int | None = None  # the other end of the selection

    @property
    def diff(self) -> RenderedDiff | None:
        return self.lines if isinstance(self.lines, RenderedDiff) else None

    @property
    def file(self) -> FileDiff | None:
        """Return the file that the cursor is in."""
        if not (diff := self.diff) or not diff.files:
            return None
        return diff.files[max(0, bisect.bisect_right(diff.starts, self.cursor) - 1)]

    @property
    def _selected(self) -> range:
        first, last = sorted((self.cursor, self.cursor if self.mark is None else self.mark))
        return range(first, last + 1)

    def comment(self) -> Comment | None:
        """Return the comment at the cursor, or an empty one on the selected lines."""
        return self.diff.comment_on(self._selected) if self.diff else None

    def show(self, renderer: Renderer, *, fresh: bool = False) -> None:
        """Show new lines. The cursor and the selection stay on their lines of code, if those are still there."""
        old, cursor = self.diff, self.cursor
        super().show(renderer, fresh=fresh)
        if not fresh and old and (new := self.diff):
            self.mark = None if self.mark is None else new.line_like(old, self.mark)
            self._place(cursor if (found := new.line_like(old, cursor)) is None else found)
        else:
            self.mark = None
            self._place(0)

    def redraw(self) -> None:
        self.show(self._renderer)

    def _place(self, line: int, *, on_top: bool = False) -> None:
        line, top = max(0, min(line, len(self.lines) - 1)), int(self.scroll_y)
        height = max(1, self.scrollable_content_region.height)
        if (wanted := line if on_top else max(min(top, line), line - height + 1)) != top:
            self.scroll_to(y=wanted, animate=False, immediate=True)
        self.cursor = line
        self.refresh()
        self.post_message(self.Moved())

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        top = round(new_value)
        self.cursor = max(top, min(self.cursor, top + self.scrollable_content_region.height - 1))
        self.post_message(self.Moved())

    def go_to_file(self, index: int) -> None:
        if (diff := self.diff) and 0 <= index < len(diff.starts):
            self.mark = None
            self._place(diff.starts[index], on_top=True)

    def jump(self, step: int) -> None:
        """Move to the start of the next or the previous file."""
        if diff := self.diff:
            after, before = bisect.bisect_right(diff.starts, self.cursor), bisect.bisect_left(diff.starts, self.cursor)
            self.go_to_file(after if step > 0 else before - 1)

    def action_move(self, step: int) -> None:
        self._place(self.cursor + step)

    def action_select(self) -> None:
        self.mark = self.cursor if self.mark is None else None
        self.refresh()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._place(int(self.scroll_y) + event.y)

    def render_line(self, y: int) -> Strip:
        strip = super().render_line(y)
        if not (self.has_focus and self.diff and self.scroll_offset.y + y in self._selected):
            return strip
        cursor = _CURSOR[self.app.current_theme.dark]
        return Strip([one._replace(style=(one.style or Style()) + cursor) for one in strip], strip.cell_length)


class FileList(Lines, can_focus=False):
    """Lists the files of a diff, and the commits of its branch. A click on a file goes there."""

    def __init__(self, view: DiffView) -> None:
        super().__init__()
        self._view = view
        self._listed: tuple[RenderedDiff | None, FileDiff | None] = None, None

    @property
    def room(self) -> int:
        return max(10, self.scrollable_content_region.width)

    def follow(self) -> None:
        """List what the view shows now, with the cursor's file in sight."""
        diff, file = self._view.diff, self._view.file
        if diff is self._listed[0] and file is self._listed[1]:
            return
        self._listed = diff, file
        self.show(functools.partial(self._rows, diff, file) if diff else note())
        line = next((index for index, one in enumerate(diff.files if diff else (), 1) if one is file), 0)
        if not self.scroll_y < line < self.scroll_y + self.size.height:
            self.scroll_to(y=line - self.size.height // 2, animate=False)

    def _rows(self, diff: RenderedDiff, current: FileDiff | None, width: int) -> list[Text]:
        lines = [plain(formatting.count(len(diff.files), "file"), "bold")]
        for file in diff.files[:_MAX_FILES]:
            comments = sum(comment.path == file.path for comment in diff.comments)
            marks = plain(f" ●{comments}" * bool(comments), "magenta")
            if len(f"M {os.path.basename(file.path)}{marks}{file.tally}") <= width:
                marks += file.tally
            name = plain(_shortened(file.path, width - 2 - marks.cell_len), "yellow" if file.path in diff.marks else "")
            letter = _LETTERS[file.kind], KIND_STYLES[file.kind]
            lines.append(Text.assemble(letter, " ", formatting.fitted(name, width - 2 - len(marks)), marks))
            if file is current:
                lines[-1].stylize_before(_CURSOR[self.app.current_theme.dark])
        lines += [plain(f"and {len(diff.files) - _MAX_FILES} more", "dim")] if diff.files[_MAX_FILES:] else []
        commits = self._view.commits
        lines += [Text(), plain(formatting.count(len(commits), "commit") if commits else "No commit yet", "bold")]
        for commit in commits:
            lead = plain(f"{commit['commit'][:7]} " if width >= 30 else "· ", "dim")
            first, *more = formatting.clipped(plain(commit["subject"]), width - len(lead), 2)
            lines += [Text.assemble(lead, first), *(Text.assemble(" " * len(lead), line) for line in more)]
        return [formatting.fitted(line, width) for line in lines]

    def on_click(self, event: events.Click) -> None:
        if (index := int(self.scroll_y) + event.y - 1) < _MAX_FILES:
            self._view.go_to_file(index)


def _shortened(path: str, width: int) -> str:
    """Leave out a path's directories from the left, until it fits."""
    name = os.path.basename(path)
    if len(path) <= width:
        return path
    return name if len(name) + 2 > width else "…" + path[path.index("/", len(path) - width + 1) :]
