"""The real TUI in this process, against a user's real daemon, driven by keys."""

import asyncio
import contextlib
import functools
import os
import time
from unittest import mock

from agentguard_tui.app import AgentGuard
from agentguard_tui.approval_prompt import Prompt
from textual.widgets import TextArea


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


class Viewer:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot
        self.press, self.click = pilot.press, pilot.click

    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    def row(self, name):
        """A task's cells by their columns' labels."""
        table = self.app.main_screen.table
        labels = [column.label.plain.strip() for column in table.ordered_columns]
        cells = table.get_row_at(table.names.index(name))
        return {label: cell.plain.strip() for label, cell in zip(labels, cells, strict=True)}

    def pane(self):
        return "\n".join(line.plain for line in self.app.main_screen.details.view.lines)

    def toasts(self):
        return "\n".join(f"{one.title}: {one.message}" for one in self.app.states.toasts.current())

    async def until(self, condition, seconds=60):
        deadline, pause = time.monotonic() + seconds, 0.03
        while not (result := condition()):
            assert not self.app.return_code, "the TUI has failed"
            assert time.monotonic() < deadline, f"timed out, with:\n{self.text()}"
            await asyncio.sleep(pause := min(0.2, pause * 1.3))  # a condition may draw the whole screen
        return result

    async def see(self, *texts):
        await self.until(lambda: (shown := self.text()) and all(text in shown for text in texts))

    async def told(self, text):
        await self.until(lambda: text in self.toasts())

    async def armed(self):
        await self.until(lambda: self.app.screen.query_one(Prompt).armed)

    async def fill(self, **values):
        await self.until(lambda: self.app.screen.query("Input, TextArea") and self.app.screen.is_modal)
        for key, value in values.items():
            field = self.app.screen.query_one(f"#{key}")
            setattr(field, "text" if isinstance(field, TextArea) else "value", value)


@contextlib.asynccontextmanager
async def opened(user, size=(100, 30)):
    with mock.patch.dict(os.environ, user.env, clear=True), contextlib.chdir(user.repo):
        app = AgentGuard()
        async with app.run_test(size=size) as pilot:
            viewer = Viewer(app, pilot)
            await viewer.until(lambda: app.states.snapshots)
            yield viewer
