"""The main screen: the tasks, the chosen one's panes, and the question that something waits on."""

from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.screen import Screen
from textual.widgets import Input, Label, Static

from agentguard.errors import AgentGuardError
from agentguard_tui import help_screen, prompt_actions, start_actions
from agentguard_tui.actions import ACTIONS, TIMELINE_ACTIONS
from agentguard_tui.approval_prompt import Prompt
from agentguard_tui.context import ActionContext
from agentguard_tui.details import PANES, Details
from agentguard_tui.dialogs import show_failure, show_toast
from agentguard_tui.formatting import Record
from agentguard_tui.key_bar import Hint, KeyBar
from agentguard_tui.state import TaskStates
from agentguard_tui.status import StatusBar
from agentguard_tui.table import TaskTable
from agentguard_tui.timeline import KEYS
from agentguard_tui.toasts import ToastBar

_PROMPT_LINES = 6
_BAR_ROWS = 2  # the status bar and the key bar
_FRAME_ROWS = 3  # a border, and the table's header or the tabs
_LEAST_PANE_ROWS = 8
_LEAST_TERMINAL = 40, 24  # with less, an agent cuts its dialogs off
_TALL = 32
_ALWAYS = [Hint("s", "Start", "start"), Hint("?", "Help", "app.help"), Hint("q", "Quit", "app.quit")]


class MainScreen(Screen[None]):
    """The main screen, with its key bindings."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "start"),
        *(Binding(action.key, f"do('{name}')") for name, action in ACTIONS.items()),
        Binding("space", "next"),
        Binding("i", "app.inbox"),
        Binding("question_mark", "app.help"),
        Binding("slash", "filter", priority=True),
        Binding("q", "app.quit"),
        Binding("colon", "app.command_palette"),
        Binding("z", "zoom"),
        Binding("escape", "back"),
        Binding("left_square_bracket", "jump(-1)"),
        Binding("right_square_bracket", "jump(1)"),
        Binding("comma", "step(1)"),
        Binding("full_stop", "step(-1)"),
        Binding("c", "comment"),
        *(Binding(KEYS[name], f"use_checkpoint('{name}')") for name in TIMELINE_ACTIONS),
        *(Binding(str(number), f"open('{pane}')") for number, pane in enumerate(PANES, 1)),
    ]

    def __init__(self, states: TaskStates) -> None:
        super().__init__()
        self._states = states
        self.table, self.details, self.prompt = TaskTable(), Details(states), Prompt(_PROMPT_LINES)
        self._filter = Input(placeholder="name, title, repository, agent, state, held", id="filter", compact=True)
        self._wanted: str | None = None  # a task to choose as soon as it is listed

    def compose(self) -> ComposeResult:
        yield StatusBar()
        yield Container(Static(help_screen.WELCOME), id="welcome")
        yield Horizontal(Label("Filter:"), self._filter, Label("enter keeps it, esc clears it"), id="filtering")
        yield self.table
        yield self.details
        yield ToastBar()
        yield self.prompt
        yield KeyBar()

    @property
    def chosen(self) -> Record | None:
        return self._states.tasks.get(self.table.chosen or "")

    def choose(self, name: str) -> None:
        self._wanted = name
        if name not in self.table.names:
            self._close_filter(keep=False)
        self.redraw()

    def redraw(self) -> None:
        states, table = self._states, self.table
        self.query_one(StatusBar).show(states)
        self.set_class(bool(states.tasks), "has-tasks")
        self.set_class(bool(states.snapshots and not states.tasks), "first")
        tasks = states.listed(self._filter.value)
        table.show(states, tasks, self.size.width - 3)
        title = f"Tasks · {len(tasks)}" + f" of {len(states.tasks)}" * bool(self._filter.value)
        if (title := title + " · as last seen" * bool(states.daemon_problem)) != table.border_title:
            table.border_title = title
        if table.choose(self._wanted):
            self._wanted = None
        if states.tasks and not self.focused:
            (self.details.view if self.has_class("zoomed") else table).focus()
        # The visible question keeps its place until it is answered.
        waiting, shown = states.waiting(), self.prompt.approval
        first = next((one for one in waiting if shown and one["id"] == shown["id"]), waiting[0] if waiting else None)
        self.set_class(bool(first), "asking")
        self.prompt.show(first, "Waiting for you" + (f" · and {len(waiting) - 1} more" if len(waiting) > 1 else ""))
        self._share_rows(len(tasks))
        self.on_data_table_row_highlighted()

    def _share_rows(self, tasks: int) -> None:
        """Divide the window's height. In a short one, the table gives way to a question, toasts and a pane in use."""
        width, height = self.size
        lines = 4 if height >= _TALL else 1 if self.prompt.approval else 2
        toasts = self.query_one(ToastBar).show(self._states.toasts, lines)
        usual = 0 if self.has_class("zoomed") else min(tasks + _FRAME_ROWS, height * 2 // 5)
        both = height - _BAR_ROWS - _FRAME_ROWS - self.has_class("filtering")
        rows = min(usual, max(_FRAME_ROWS + 1, both - self.prompt.rows - toasts - _LEAST_PANE_ROWS))
        if height < _TALL and self.details.view.has_focus:
            rows = min(rows, _FRAME_ROWS + 1)
        self.table.styles.height = rows
        self.table.show_header = rows == usual or rows > _FRAME_ROWS + 2
        self.details.summary_lines = lines
        # What comes and goes is left out, or each toast would have the agent draw its screen again.
        self.details.terminal_size = max(_LEAST_TERMINAL[0], width - 4), max(_LEAST_TERMINAL[1], both - usual)

    def on_data_table_row_highlighted(self) -> None:
        self.details.show(self.chosen)
        self.query_one(KeyBar).show(self._hints(), _ALWAYS)

    on_details_opened = on_data_table_row_highlighted

    def on_descendant_focus(self) -> None:
        self.redraw()

    def _hints(self) -> list[Hint]:
        """List the keys that apply now, the most useful first."""
        states, task = self._states, self.chosen
        if not task:
            return [Hint("i", "Inbox", "app.inbox")]
        hints = []
        if self.details.view.has_focus:
            hints.append(Hint("esc", "Back", "back"))
        elif any(one is not task for one in states.needing_user()):
            hints.append(Hint("space", "Next", "next"))
        if self.check_action("comment", ()):
            hints.append(Hint("c", "Comment", "comment"))
            hints += [Hint("v", "Select", "select")] if self.details.diff.has_focus else []
        possible = {name: action for name, action in ACTIONS.items() if action.possible(states, task)}
        hints += [Hint(action.key, action.label, f"do('{name}')") for name, action in possible.items()]
        return [*hints, Hint("i", "Inbox", "app.inbox"), Hint("/", "Filter", "filter")]

    def on_resize(self) -> None:
        self.redraw()

    def on_screen_resume(self) -> None:
        self.prompt.disarm()
        self.redraw()

    def on_key(self, event: events.Key) -> None:
        self.prompt.answer_by_key(event)

    def on_prompt_overflowed(self) -> None:
        self.call_later(self.app.run_action, "inbox")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("step", "use_checkpoint"):
            return self.details.pane == "timeline"
        if action == "comment":
            return self.details.pane == "diff" and bool(self.chosen and self.chosen.get("agent_mode"))
        if action == "filter":
            return self.has_class("has-tasks") and not self._filter.has_focus
        return True

    def action_start(self) -> None:
        self._run_action(start_actions.start, self.chosen)

    def action_do(self, name: str) -> None:
        if (task := self.chosen) and ACTIONS[name].possible(self._states, task):
            self._run_action(ACTIONS[name].run, task)

    def action_comment(self) -> None:
        self._run_action(prompt_actions.comment, self.chosen)

    def action_select(self) -> None:
        self.details.diff.action_select()

    def action_next(self) -> None:
        """Choose the next task that needs the user, or the first again."""
        names = [task["name"] for task in self._states.needing_user()]
        if not names:
            show_toast(self.app, "Nobody needs you", "no task is waiting, asking or idle.")
            return
        self.choose(names[(names.index(self.table.chosen) + 1) % len(names) if self.table.chosen in names else 0])

    def action_step(self, older: int) -> None:
        self.details.timeline.step(older)

    def action_use_checkpoint(self, name: str) -> None:
        if (task := self.chosen) and (checkpoint := self.details.timeline.chosen):
            self._run_action(TIMELINE_ACTIONS[name], task, checkpoint)

    def _run_action(self, action: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        async def do() -> None:
            try:
                await action(ActionContext(self.app, self._states, self.details, self.choose), *arguments)
            except AgentGuardError as failure:
                show_failure(self.app, failure)
            self.prompt.disarm()
            self.call_later(self.redraw)

        self._states.toasts.clear_failure()
        self.run_worker(do())

    def action_open(self, pane: str) -> None:
        self.details.open(pane)

    def action_switch_pane(self, step: int) -> None:
        self.details.open(PANES[(PANES.index(self.details.pane) + step) % len(PANES)])

    def action_jump(self, step: int) -> None:
        self.details.jump(step)

    def action_zoom(self) -> None:
        self.set_class(zoomed := bool(self.chosen) and not self.has_class("zoomed"), "zoomed")
        (self.details.view if zoomed else self.table).focus()
        self.redraw()

    def action_back(self) -> None:
        """Clear the toasts, and leave the innermost of a selection, the zoom, the pane and the filter."""
        self._states.toasts.clear()
        if self.details.diff.has_focus and self.details.diff.mark is not None:
            self.action_select()
        elif self.has_class("zoomed"):
            self.action_zoom()
        elif self.details.view.has_focus:
            self.table.focus()
        else:
            self._close_filter(keep=False)
        self.redraw()

    def action_filter(self) -> None:
        if self._states.tasks:
            self.prompt.disarm()
            self.remove_class("zoomed")
            self.add_class("filtering")
            self.set_focus(self._filter)

    def on_input_changed(self) -> None:
        self.redraw()

    def on_input_submitted(self) -> None:
        self._close_filter(keep=True)

    def on_input_blurred(self) -> None:
        self.prompt.disarm()

    def _close_filter(self, *, keep: bool) -> None:
        if self._filter.has_focus:
            self.prompt.disarm()
        self._filter.value = self._filter.value if keep else ""
        self.set_class(bool(self._filter.value), "filtering")
        self.set_focus(self.table if self.table.display else None)
