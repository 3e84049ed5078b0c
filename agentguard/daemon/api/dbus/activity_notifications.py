"""Shows a desktop notification when an agent asks a question or finishes its turn."""

import asyncio
import contextlib
import html
import time
from typing import Any

from dbus_fast import DBusError, Message, Variant

from agentguard.daemon.api.dbus.connection import BusConnection
from agentguard.daemon.api.dbus.notification_text import MAX_SHOWN_CHARACTERS
from agentguard.daemon.api.dbus.notifications import SERVER
from agentguard.daemon.task_manager import TaskManager
from agentguard.protocol.events import DaemonEvent, TaskChanged
from agentguard.terminal.ansi import visible

PAUSE_SECONDS = 10  # between two notifications of one task, which can forge its activity
_DEFAULT_TIMEOUT = -1


def text_of(task: dict[str, Any], *, markup: bool) -> tuple[str, str]:
    """Return a notification's summary and body. What the agent said stands behind a bar, on one line."""
    asks, name = task["activity"] == "asking", task["name"]
    said = visible(((task["question"] if asks else task["last_message"]) or "").partition("\n")[0])
    lines = [task["title"], said and f"| {said[:MAX_SHOWN_CHARACTERS]}", f"agentguard attach {name}"]
    body = "\n".join(filter(None, lines))
    return f"{name} is {task['activity']}", html.escape(body, quote=False) if markup else body


class ActivityNotifier:
    """Keeps at most one notification for each task. It has no buttons, so it can grant nothing."""

    def __init__(self, link: BusConnection, manager: TaskManager) -> None:
        self._link, self._manager = link, manager
        self._activity: dict[str, str | None] = {}
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._last_shown: dict[str, float] = {}

    def on_event(self, event: DaemonEvent) -> None:
        if not isinstance(event, TaskChanged):
            return
        name, task = event.name, event.task
        before, self._activity[name] = self._activity.get(name), task["activity"]
        if before != task["activity"] and (job := self._jobs.pop(name, None)):
            job.cancel()
        if not (runner := self._manager.runner(name)) or task["state"] != "running":
            del self._activity[name]
            self._last_shown.pop(name, None)
        elif before != task["activity"] and not runner.agent.attached:
            has_answered = task["activity"] == "idle" and runner.agent.has_had_prompt and not task["queued"]
            if (task["activity"] == "asking" or has_answered) and runner.frozen.policy.approvals.notify_activity:
                self._jobs[name] = asyncio.create_task(self._show_until_cancelled(task))

    async def _show_until_cancelled(self, task: dict[str, Any]) -> None:
        if last := self._last_shown.get(task["name"]):
            await asyncio.sleep(last + PAUSE_SECONDS - time.monotonic())
        self._last_shown[task["name"]] = time.monotonic()
        with contextlib.suppress(DBusError, OSError):  # there is no notification server
            can = await self._link.call(SERVER, "GetCapabilities")
            summary, body = text_of(task, markup=can.signature != "as" or "body-markup" in can.body[0])
            hints = {"urgency": Variant("y", 1)}
            words: tuple[object, ...] = (
                "agentguard",
                0,
                "dialog-information",
                summary,
                body,
                [],
                hints,
                _DEFAULT_TIMEOUT,
            )
            reply = await self._link.call(SERVER, "Notify", "susssasa{sv}i", *words)
            try:
                await asyncio.Event().wait()
            finally:
                if reply.signature == "u":
                    path = "/" + SERVER.replace(".", "/")
                    self._link.send(
                        Message(reply.sender, path, SERVER, "CloseNotification", signature="u", body=reply.body)
                    )

    async def finish(self) -> None:
        """Close all notifications."""
        for job in self._jobs.values():
            job.cancel()
        await asyncio.gather(*self._jobs.values(), return_exceptions=True)
