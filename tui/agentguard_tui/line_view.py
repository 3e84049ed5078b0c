"""A scrolling view of lines, which draws only the visible ones."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from agentguard_tui import formatting

# Makes the lines for a width.
Renderer = Callable[[int], Sequence[Text]]


def note(*sentences: str) -> Renderer:
    """Return a renderer of these sentences, dimmed and wrapped."""
    return lambda width: [line for one in sentences for line in formatting.wrapped(formatting.plain(one, "dim"), width)]


class Lines(ScrollView, can_focus=True):
    """A scrolling view of lines, which are made again when the width or the theme changes."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
        Binding("space", "page_down", show=False),
    ]

    def __init__(self, *, id: str | None = None, tail: bool = False) -> None:
        """Make an empty view. With `tail` it stays at the end as lines come, unless the user has scrolled away."""
        super().__init__(id=id)
        self.lines: Sequence[Text] = []
        self._renderer: Renderer = note()
        self._tail = tail
        self._at_end = tail

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.show(self._renderer))

    def on_resize(self) -> None:
        self.show(self._renderer)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._at_end = self._tail and new_value >= self.max_scroll_y

    @property
    def room(self) -> int:
        return max(20, self.scrollable_content_region.width or self.app.size.width - 4)

    def show(self, renderer: Renderer, *, fresh: bool = False) -> None:
        """Show a renderer's lines. `fresh` marks a new subject, and scrolls to its start, or with `tail` to its end."""
        at_end = self._tail and (fresh or self._at_end)
        self._renderer, self.lines = renderer, renderer(self.room)
        widest = max((line.cell_len for line in self.lines), default=0) if isinstance(self.lines, list) else 0
        self.virtual_size = Size(widest, len(self.lines))
        if at_end:
            self.scroll_end(animate=False, x_axis=False)
        elif fresh:
            self.scroll_home(animate=False, immediate=True)
        self._at_end = at_end
        self.refresh()

    def render_line(self, y: int) -> Strip:
        (left, top), style = self.scroll_offset, self.rich_style
        if top + y >= len(self.lines):
            return Strip.blank(self.size.width, style)
        segments = Text.assemble(self.lines[top + y]).render(self.app.console)
        return Strip(segments).apply_style(style).crop_extend(left, left + self.size.width, style)
