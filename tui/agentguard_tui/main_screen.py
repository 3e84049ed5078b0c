"""The main screen: the tasks, the chosen one's panes, and the question that something waits on."""

from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.screen import Screen
from textual.widgets import Footer, Input, Label, Static

from agentguard.errors import AgentGuardError
from agentguard_tui import help_screen
from agentguard_tui.actions import ACTIONS, TaskActions
from agentguard_tui.approval_prompt import Prompt
from agentguard_tui.details import PANES, Details
from agentguard_tui.dialogs import show_failure
from agentguard_tui.formatting import Record
from agentguard_tui.state import TaskStates
from agentguard_tui.status import StatusBar
from agentguard_tui.table import TaskTable
from agentguard_tui.timeline import KEYS

_PROMPT_LINES = 6


class MainScreen(Screen[None]):
    """The main screen, with its key bindings."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "do('start')", "Start"),
        *(Binding(action.key, f"do('{name}')", name.title()) for name, action in ACTIONS.items()),
        Binding("i", "app.inbox", "Inbox"),
        Binding("question_mark", "app.help", "Help"),
        Binding("slash", "filter", "Filter", priority=True),
        Binding("q", "app.quit", "Quit"),
        Binding("colon", "app.command_palette", show=False),
        Binding("z", "zoom", show=False),
        Binding("escape", "back", show=False),
        Binding("left_square_bracket", "jump(-1)", show=False),
        Binding("right_square_bracket", "jump(1)", show=False),
        Binding("comma", "step(1)", show=False),
        Binding("full_stop", "step(-1)", show=False),
        *(Binding(KEYS[name], f"travel('{name}')", show=False) for name in ("checkpoint", "rewind", "undo", "fork")),
        *(Binding(str(number), f"open('{pane}')", show=False) for number, pane in enumerate(PANES, 1)),
    ]

    def __init__(self, board: TaskStates) -> None:
        super().__init__()
        self._board = board
        self.table, self.details, self.prompt = TaskTable(), Details(board), Prompt(_PROMPT_LINES)
        self._filter = Input(placeholder="name, repository, agent, state, held, alerts", id="filter", compact=True)
        self._wanted: str | None = None  # a task to choose as soon as it is listed
        self._possible: list[str] = []

    def compose(self) -> ComposeResult:
        yield StatusBar()
        yield Container(Static(help_screen.WELCOME), id="welcome")
        yield Horizontal(Label("Filter:"), self._filter, Label("enter keeps it, esc clears it"), id="filtering")
        yield self.table
        yield self.details
        yield self.prompt
        yield Footer(compact=True, show_command_palette=False)

    @property
    def chosen(self) -> Record | None:
        return self._board.tasks.get(self.table.chosen or "")

    def choose(self, name: str) -> None:
        self._wanted = name
        if name not in self.table.names:
            self._close_filter(keep=False)
        self.redraw()

    def redraw(self) -> None:
        board, table = self._board, self.table
        self.query_one(StatusBar).show(board)
        if bool(board.tasks) != self.has_class("has-tasks"):
            self.toggle_class("has-tasks")
            self.refresh_bindings()
        self.set_class(bool(board.snapshots and not board.tasks), "first")
        tasks = board.listed(self._filter.value)
        table.show(board, tasks, self.size.width - 3)
        title = f"Tasks · {len(tasks)}" + f" of {len(board.tasks)}" * bool(self._filter.value)
        if (title := title + " · as last seen" * bool(board.trouble)) != table.border_title:
            table.border_title = title
        if table.choose(self._wanted):
            self._wanted = None
        if board.tasks and not self.focused:
            (self.details.view if self.has_class("zoomed") else table).focus()
        self.on_data_table_row_highlighted()
        # The visible question keeps its place until it is answered.
        waiting, shown = board.waiting(), self.prompt.approval
        first = next((one for one in waiting if shown and one["id"] == shown["id"]), waiting[0] if waiting else None)
        self.set_class(bool(first), "asking")
        self.prompt.show(first, "Waiting for you" + (f" · and {len(waiting) - 1} more" if len(waiting) > 1 else ""))

    def on_data_table_row_highlighted(self) -> None:
        self.details.show(task := self.chosen)
        if (possible := [name for name, action in ACTIONS.items() if task and action.possible(task)]) != self._possible:
            self._possible = possible
            self.refresh_bindings()

    def on_resize(self) -> None:
        self.redraw()

    def on_screen_resume(self) -> None:
        self.prompt.disarm()
        self.redraw()

    def on_key(self, event: events.Key) -> None:
        self.prompt.take(event)

    def on_prompt_overflowed(self) -> None:
        self.call_later(self.app.run_action, "inbox")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("step", "travel"):
            return self.details.pane == "timeline"
        if action == "filter":
            return self.has_class("has-tasks") and not self._filter.has_focus
        return action != "do" or parameters[0] in ("start", *self._possible)

    def action_do(self, name: str) -> None:
        # The cursor may have moved, or an event have changed the task, since the footer was drawn.
        task = self.chosen
        if name != "start" and not (task and ACTIONS[name].possible(task)):
            return
        self._start_task_action(name, task)

    def action_step(self, older: int) -> None:
        self.details.timeline.step(older)

    def action_travel(self, name: str) -> None:
        if (task := self.chosen) and (checkpoint := self.details.timeline.chosen):
            self._start_task_action(name, task, checkpoint)

    def _start_task_action(self, name: str, task: Record | None, *checkpoint: Record) -> None:
        async def do() -> None:
            try:
                if await getattr(TaskActions(self.app, self._board, self.choose), name)(task, *checkpoint):
                    self.details.timeline.follow()
                    self.details.reload()
            except AgentGuardError as failure:
                show_failure(self.app, failure)
            self.prompt.disarm()

        self.run_worker(do())

    def action_open(self, pane: str) -> None:
        self.details.open(pane)

    def action_turn(self, step: int) -> None:
        self.details.open(PANES[(PANES.index(self.details.pane) + step) % len(PANES)])

    def action_jump(self, step: int) -> None:
        self.details.jump(step)

    def action_zoom(self) -> None:
        self.set_class(zoomed := bool(self.chosen) and not self.has_class("zoomed"), "zoomed")
        (self.details.view if zoomed else self.table).focus()

    def action_back(self) -> None:
        if self.has_class("zoomed"):
            self.action_zoom()
        else:
            self._close_filter(keep=False)

    def action_filter(self) -> None:
        if self._board.tasks:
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
