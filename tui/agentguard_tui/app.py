"""The Textual application: it follows the daemon's events, and redraws the visible screen after a change."""

import asyncio
import contextlib
import functools
import time
import traceback
from collections.abc import Iterable
from typing import Any, ClassVar

from rich.text import Text
from textual import on
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from agentguard.client import connection, daemon_control
from agentguard.errors import AgentGuardError
from agentguard_tui import client, formatting, help_screen, pane_render, themes
from agentguard_tui.actions import ACTIONS
from agentguard_tui.approval_prompt import Prompt
from agentguard_tui.details import PANES
from agentguard_tui.dialogs import Dialog, explained, show_toast
from agentguard_tui.formatting import Record
from agentguard_tui.inbox import Inbox
from agentguard_tui.main_screen import MainScreen
from agentguard_tui.state import TaskStates
from agentguard_tui.toasts import Toast

_FRAME_SECONDS = 0.03
_RETRY_SECONDS = 0.5
_RECONNECT_TRIES = 4
_MAX_TOASTS = 3  # of those that a task can cause, in so many seconds:
_TOAST_SECONDS = 10
_RECONNECTING = "The daemon has ended. Waiting for the next…"
_DOWN = "The daemon is not running. ctrl+r starts it; no work is lost."


def _is_check(task: Record) -> bool:
    """Tell whether a task is another's check, whose result is reported for that one."""
    return bool(task["name"].startswith("check-") and not task.get("keeps_work", True))


class AgentGuard(App[None]):
    """The TUI's application."""

    TITLE = "agentguard"
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (90, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (32, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "quit", show=False),
        Binding("ctrl+t", "toggle_theme", show=False),
        Binding("ctrl+r", "restart", show=False),
        Binding("ctrl+z", "suspend_process", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.states = TaskStates()
        self.main_screen = MainScreen(self.states)
        self.ansi_theme_dark, self.ansi_theme_light = themes.DARK_NAMES, themes.LIGHT_NAMES
        self.animation_level = "none"
        for theme in (themes.DARK, themes.LIGHT):
            self.register_theme(theme)
        self.theme = name if (name := themes.preferred()) in self.available_themes else themes.DARK.name
        self._first_theme: str | None = self.theme
        self._stale = asyncio.Event()
        self._start_daemon = asyncio.Event()
        self._last_bell = float("-inf")
        self._toasts: dict[bool, list[float]] = {False: [], True: []}  # good news must not crowd out the bad

    async def on_mount(self) -> None:
        await self.push_screen(self.main_screen)
        self.theme_changed_signal.subscribe(self, lambda theme: self._remember(theme.name))
        self.app_resume_signal.subscribe(self, lambda _: self.on_app_focus(), immediate=True)
        self._start_daemon.set()
        self.run_worker(self._follow())
        self.run_worker(self._draw())

    def _remember(self, theme: str) -> None:
        if theme != self._first_theme:
            self._first_theme = None
            themes.remember(theme)

    async def _follow(self) -> None:
        """Apply the daemon's events to the state. If it ends, go on with the next; poll only while there is none."""
        tries = 0  # left, of reaching the next daemon: an early one may still meet the one that is ending
        while True:
            begin: client.Begin = daemon_control.begin_again if tries else daemon_control.begin_if_running
            begin = connection.begin if self._start_daemon.is_set() else begin
            self._start_daemon.clear()
            tries, connected = max(0, tries - 1), False
            try:
                async with client.request("watch", begin) as asked:
                    async for event in asked.events():
                        tries, connected = _RECONNECT_TRIES, True
                        self._notify_changed(event)
                        self.states.apply(event)
                        self._stale.set()
            except client.NoDaemonError:
                tries = 0
                if begin is not daemon_control.begin_if_running:
                    self._disconnect(_DOWN)
            except AgentGuardError as failure:
                if tries:
                    self._disconnect(_RECONNECTING)
                elif begin is not daemon_control.begin_if_running:
                    self._disconnect(explained(failure))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._start_daemon.wait(), _FRAME_SECONDS if connected else _RETRY_SECONDS)

    def _disconnect(self, why: str) -> None:
        self.states.disconnect(why)
        self._stale.set()

    async def _draw(self) -> None:
        """Redraw after events, and each second to update ages and the time left."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._stale.wait()
            self._stale.clear()
            began = time.monotonic()
            # On the screen's own queue, which ends before its widgets do.
            screen = self.screen if isinstance(self.screen, Inbox) else self.main_screen
            screen.call_later(screen.redraw)
            await asyncio.sleep(_FRAME_SECONDS)
            await asyncio.sleep(2 * (time.monotonic() - began - _FRAME_SECONDS))

    def _notify_changed(self, event: Record) -> None:
        if event["event"] == "approval" and event["new"] and event["approval"]["waiting"] and not self.states.waiting():
            self.bell()
        elif event["event"] == "alert":
            known = self.states.tasks.get(event["name"], {}).get("alerts", ())
            if event["alert"]["count"] == 1 or all(one["id"] != event["alert"]["id"] for one in known):
                self._toast(f"▲ {event['name']}", pane_render.alert(event["alert"]), bad=True)
        elif event["event"] == "task" and (before := self.states.tasks.get(event["task"]["name"])):
            task = event["task"]
            has_ended = before["state"] in formatting.LIVE and task["state"] not in formatting.LIVE
            if task.get("activity") == "asking" != before.get("activity"):
                self._ring()
            elif has_ended and not _is_check(task):
                body = task["error"] or (f"{formatting.changes(task)}." if task["branch"] else "Nothing changed.")
                held = f" {task.get('held_count') or len(task['held'])} held." if task["held"] else ""
                is_bad = bool(task["error"] or (task["exit_code"] and task["ended_by"] != "stop"))
                self._toast(f"{task['name']}: {formatting.state(task).plain}", body + held, bad=is_bad)

    def _ring(self) -> None:
        """Ring the bell for an agent's question, at a limited rate, since a task can forge those."""
        if time.monotonic() > self._last_bell + _TOAST_SECONDS:
            self._last_bell = time.monotonic()
            self.bell()

    @on(Toast)
    def _add_toast(self, toast: Toast) -> None:
        self.states.toasts.add(toast)
        self._stale.set()

    def _toast(self, title: str, body: str, *, bad: bool) -> None:
        """Show a toast, at a limited rate and only on the main screen.

        Tasks must not flood the screen, or move a change that is being reviewed. The table shows the rest.
        """
        recent = self._toasts[bad] = [when for when in self._toasts[bad] if when > time.monotonic() - _TOAST_SECONDS]
        if len(recent) < _MAX_TOASTS and self.screen is self.main_screen:
            recent.append(time.monotonic())
            show_toast(self, title, body, "error" if bad else "information")

    def _fatal_error(self) -> None:
        """Print a plain traceback. Textual's own shows local variables, and a request holds the user's environment."""
        lines = "".join(traceback.format_exception(self._exception)).splitlines() if self._exception else []
        lines.append("agentguard: the TUI has failed. Tasks go on. Please report this.")
        self.panic(Text("\n").join(map(formatting.plain, lines)))

    def on_app_focus(self) -> None:
        """Disarm the prompts, so that the click or key that focused the window answers nothing."""
        for prompt in self.screen.query(Prompt):
            prompt.disarm()

    def action_inbox(self) -> None:
        if self.screen is self.main_screen:
            self.states.toasts.clear()
            shown = self.main_screen.prompt.approval
            self.push_screen(Inbox(self.states, shown["id"] if shown else None))

    async def action_quit(self) -> None:
        """Quit. If comments or a prompt have not been sent, ask first, unless that is being asked."""
        reviews = {name: self.states.review(task) for name, task in self.states.tasks.items()}
        unsent = [name for name, review in reviews.items() if review.comments or review.draft]
        if not unsent or self.screen.has_class("quitting"):
            self.exit()
            return
        body = f"What you have written for {', '.join(unsent)} has not been sent, and is not kept."
        dialog = Dialog("Quit?", body, ("D", "Discard it, and quit", "no"), classes="quitting")
        self.push_screen(dialog, lambda key: self.exit() if key else None)

    def action_help(self) -> None:
        self.push_screen(Dialog("Keys", help_screen.help_lines, cancel_label="Close", classes="large help"))

    def action_toggle_theme(self) -> None:
        self.theme = (themes.LIGHT if self.current_theme.dark else themes.DARK).name

    def action_restart(self) -> None:
        if self.states.daemon_problem:
            self._start_daemon.set()
        else:
            self.main_screen.details.reload()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        main, bind = self.main_screen, functools.partial
        if screen is main:
            yield SystemCommand("Start a task", "Run an agent in a sandbox", main.action_start)
            for name, action in ACTIONS.items():
                if (task := main.chosen) and action.possible(self.states, task):
                    yield SystemCommand(f"{action.label}: {task['name']}", action.help, bind(main.action_do, name))
            yield SystemCommand("Next", "Go to the next task that needs you", main.action_next)
            yield SystemCommand("Inbox", "Questions and held files", self.action_inbox)
            yield SystemCommand("Filter", "List only some tasks", main.action_filter)
            for pane in PANES if main.chosen else ():
                yield SystemCommand(f"Show {pane}", "Of the chosen task", bind(main.action_open, pane), False)
            for name, task in self.states.tasks.items():
                yield SystemCommand(f"Go to {name}", self.states.status(task), bind(main.choose, name), False)
        yield SystemCommand("Help", "All keys", self.action_help)
        yield SystemCommand("Theme", "Choose the colours", self.action_change_theme)
        yield SystemCommand("Quit", "Tasks go on", self.action_quit)
