"""The tabbed panes of the chosen task. Only the visible one makes requests of the daemon."""

import functools

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.widgets import ContentSwitcher, Tab, Tabs

from agentguard_tui import diff, formatting, pane_render, panes, summary
from agentguard_tui.diff_view import DiffView, FileList
from agentguard_tui.formatting import Record, plain
from agentguard_tui.line_view import Lines, note
from agentguard_tui.state import TaskStates
from agentguard_tui.timeline import Timeline

PANES = ("screen", "network", "files", "diff", "policy", "info", "timeline", "check")


def _tab_label(pane: str) -> str:
    return f"[$text-primary]{PANES.index(pane) + 1}[/] {pane.title()}"


class _Tabs(Tabs, can_focus=False):
    pass


class Details(Vertical):
    """The tab bar and the panes below the table of tasks."""

    class Opened(Message):
        """Posted when a pane is chosen."""

    def __init__(self, states: TaskStates) -> None:
        super().__init__()
        self.pane = PANES[0]
        self.timeline = Timeline()
        self.diff = DiffView()
        self.terminal_size = 80, 24  # the columns and rows for a task's terminal while nobody is attached
        self.summary_lines = 2
        self._files, self._summary = FileList(self.diff), summary.TaskSummary()
        self._states = states
        self._task_record: Record | None = None
        self._subject: object = None
        self._version: object = None
        self._labelled: object = None

    def compose(self) -> ComposeResult:
        yield _Tabs(*(Tab(_tab_label(name), id=f"tab-{name}") for name in PANES))
        yield self.timeline
        with Horizontal():
            yield self._files
            with ContentSwitcher(initial=self.pane):
                for name in PANES:
                    yield self.diff if name == "diff" else Lines(id=name, tail=name in ("screen", "network", "check"))
        yield self._summary

    @property
    def view(self) -> Lines:
        return self.query_one(f"#{self.pane}", Lines)

    def open(self, pane: str) -> None:
        had_focus, self.pane = self.view.has_focus, pane
        self.query_one(Tabs).active = f"tab-{pane}"
        self.query_one(ContentSwitcher).current = pane
        self.set_classes(f"showing-{pane}")
        if had_focus:
            self.view.focus()
        self.show(self._task_record)
        self.post_message(self.Opened())

    def shows(self, task: Record) -> bool:
        return bool(self._task_record and self._task_record["directory"] == task["directory"])

    def on_diff_view_moved(self) -> None:
        self._files.follow()

    def on_tabs_tab_activated(self) -> None:
        if (pane := self.query_one(Tabs).active.removeprefix("tab-")) != self.pane:
            self.open(pane)

    def on_timeline_moved(self) -> None:
        self.view.scroll_home(animate=False)
        self.reload()

    def jump(self, step: int) -> None:
        """Scroll to the next or the previous file of the diff."""
        if self.pane == "diff":
            self.diff.jump(step)
        elif isinstance(lines := self.view.lines, diff.RenderedDiff):
            beyond = [start for start in lines.starts[::step] if (start - self.view.scroll_y) * step > 0]
            if beyond:
                self.view.scroll_to(y=beyond[0], animate=False)

    def reload(self) -> None:
        self._version = None
        self.show(self._task_record)

    def show(self, task: Record | None) -> None:
        self._task_record = task
        self._label(task)
        width = self.app.size.width - 4
        self._summary.show(summary.lines(self._states, task, self.pane, width, self.summary_lines) if task else [])
        # A new run's screen starts empty.
        subject = self.pane, task and task["directory"], self.pane == "screen" and task and task["state"] == "starting"
        if fresh := subject != self._subject:
            self._subject = subject
            self.view.show(note(), fresh=True)
            self.timeline.follow()
            self.timeline.show([])
        version: list[object] = [subject, self._states.snapshots, self._states.daemon_problem]
        if task:
            version += [task["state"], task["ended"], task["tip"], task["held"]]
            # An answer may have added to the policy.
            version += [[*self._states.approvals]] if self.pane == "policy" else []
            version += [task.get("checkpoint")] if self.pane == "timeline" else []
            version += [self.terminal_size] if self.pane == "screen" else []
            version += [task.get("check"), self._states.is_checking(task)] if self.pane == "check" else []
        if task and self.pane == "info":
            self.view.show(functools.partial(pane_render.info, self._states, task), fresh=fresh)
        if version != self._version:
            self._version = version
            self.workers.cancel_group(self, "pane")
            if task and self.pane != "info" and not self._states.daemon_problem:
                parts = self.view, self.timeline, self._states.review(task), self.terminal_size
                self.run_worker(functools.partial(panes.follow, task, *parts), group="pane")  # type: ignore[arg-type]

    def _label(self, task: Record | None) -> None:
        title, subtitle = Text(), Text()
        if task:
            title = plain(task["name"], "bold") + plain(f" · {task['title']}" if task.get("title") else "")
            where = f" · {formatting.agent(task)[:20]} · {task['backend']} · {formatting.short(task['repository'])}"
            subtitle = self._states.status_text(task) + plain(where)
        last = self._states.sample(task) if task else {}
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
            self.query_one(f"#tab-{pane}", Tab).label = _tab_label(pane) + mark
