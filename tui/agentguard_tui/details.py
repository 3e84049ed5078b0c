"""The tabbed panes of the chosen task. Only the visible one makes requests of the daemon."""

import functools

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import ContentSwitcher, Tab, Tabs

from agentguard_tui import diff, formatting, pane_render, panes
from agentguard_tui.formatting import Record, plain
from agentguard_tui.lines import Lines, note
from agentguard_tui.state import TaskStates
from agentguard_tui.timeline import Timeline

PANES = ("screen", "network", "files", "diff", "policy", "info", "timeline")


class _Tabs(Tabs, can_focus=False):
    pass


class Details(Vertical):
    """The tab bar and the panes below the table of tasks."""

    def __init__(self, board: TaskStates) -> None:
        super().__init__()
        self.pane = PANES[0]
        self.timeline = Timeline()
        self._board = board
        self._task_record: Record | None = None
        self._subject: object = None
        self._version: object = None
        self._labelled: object = None

    def compose(self) -> ComposeResult:
        yield _Tabs(*(Tab(f"{number} {name.title()}", id=f"tab-{name}") for number, name in enumerate(PANES, 1)))
        yield self.timeline
        with ContentSwitcher(initial=self.pane):
            for name in PANES:
                yield Lines(id=name, tail=name in ("screen", "network"))

    @property
    def view(self) -> Lines:
        return self.query_one(f"#{self.pane}", Lines)

    def open(self, pane: str) -> None:
        had_focus, self.pane = self.view.has_focus, pane
        self.query_one(Tabs).active = f"tab-{pane}"
        self.query_one(ContentSwitcher).current = pane
        self.set_class(pane == "timeline", "timeline")
        if had_focus:
            self.view.focus()
        self.show(self._task_record)

    def on_tabs_tab_activated(self) -> None:
        if (pane := self.query_one(Tabs).active.removeprefix("tab-")) != self.pane:
            self.open(pane)

    def on_timeline_moved(self) -> None:
        self.view.scroll_home(animate=False)
        self.reload()

    def jump(self, step: int) -> None:
        """Scroll to the next or the previous file of the diff."""
        if isinstance(lines := self.view.lines, diff.RenderedDiff):
            beyond = [start for start in lines.starts[::step] if (start - self.view.scroll_y) * step > 0]
            if beyond:
                self.view.scroll_to(y=beyond[0], animate=False)

    def reload(self) -> None:
        self._version = None
        self.show(self._task_record)

    def show(self, task: Record | None) -> None:
        self._task_record = task
        self._label(task)
        subject = self.pane, task and task["directory"]
        if fresh := subject != self._subject:
            self._subject = subject
            self.view.show(note(), fresh=True)
            self.timeline.follow()
            self.timeline.show([])
        version: list[object] = [subject, self._board.snapshots, self._board.trouble]
        if task:
            version += [task["state"], task["ended"], task["tip"], task["held"]]
            # An answer may have added to the policy.
            version += [[*self._board.approvals]] if self.pane == "policy" else []
            version += [task.get("checkpoint")] if self.pane == "timeline" else []
        if task and self.pane == "info":
            self.view.show(functools.partial(pane_render.info, self._board, task), fresh=fresh)
        if version != self._version:
            self._version = version
            self.workers.cancel_group(self, "pane")
            if task and self.pane != "info" and not self._board.trouble:
                self.run_worker(functools.partial(panes.follow, task, self.view, self.timeline), group="pane")  # type: ignore[arg-type]

    def _label(self, task: Record | None) -> None:
        title, subtitle = Text(), Text()
        if task:
            where = f" · {formatting.agent(task)[:20]} · {task['backend']} · {formatting.short(task['repository'])}"
            title = plain(task["name"], "bold") + plain(where)
            sent, received = self._board.traffic(task)
            traffic = f" · ↑{formatting.size(sent)} ↓{formatting.size(received)}" if sent or received else ""
            subtitle = Text.assemble(formatting.state(task), traffic)
        last = self._board.sample(task) if task else {}
        marks = {
            "files": (last.get("protected") or len(task["held"] if task else ()), "$warning"),
            "info": (len(task.get("alerts", ()) if task else ()), "$error"),
        }
        if (label := (title, subtitle, marks)) == self._labelled:
            return
        self._labelled = label
        self.border_title, self.border_subtitle = title, subtitle
        for pane, (number, colour) in marks.items():
            mark = f" [b {colour}]▲{number}[/]" if number else ""
            self.query_one(f"#tab-{pane}", Tab).label = f"{PANES.index(pane) + 1} {pane.title()}{mark}"
