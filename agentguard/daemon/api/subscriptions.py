"""Subscriptions: the requests by which a client follows events without polling.

| Request        | Fields            | First                                    | Then                         |
|----------------|-------------------|------------------------------------------|------------------------------|
| `watch`        |                   | `snapshot`: `tasks`, `approvals`         | All events but               |
|                |                   |                                          | `network`; `usage`           |
| `watch-task`   | `name`            | `snapshot`: `network`, `files`, `note`   | `network`; `files`           |
| `watch-screen` | `name`, `columns` | `screen`: `lines`                        | The same, when it changes    |

A client that falls behind is sent nothing until it has caught up, and then a new snapshot.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from agentguard.daemon.app import App
from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.watchers.file_changes import FileChange
from agentguard.gate.protected_paths import listed
from agentguard.protocol import frames, policy_requests, task_requests
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.events import DaemonEvent, NetworkActivity, TaskChanged, TaskRemoved
from agentguard.protocol.run_state import Activity
from agentguard.protocol.runner import WatchScreen
from agentguard.runner import output_log
from agentguard.runner.terminal_emulator import Screen, ScreenFollower, stream_screen
from agentguard.util.aio import run_until

MAX_BACKLOG = 1024 * 1024
SAMPLE_SECONDS = 1.0
_KEPT_RUNS = 50  # whose network activity outlives them
_LOG_ROWS = 500
_LOG_BYTES = 128 * 1024
_LOG_TERMINAL_COLUMNS = 300  # the log does not say how wide the terminal was

_Fields = dict[str, Any]


class Feed:
    """Sends events to one client. If its backlog grows too large, drops them and later sends a new snapshot."""

    def __init__(self, client: Channel, snapshot: Callable[[], _Fields]) -> None:
        self._client = client
        self._snapshot = snapshot
        self._limit = 0
        self._behind = asyncio.Event()
        self._behind.set()

    def send(self, event: _Fields) -> None:
        """Send an event, unless the client has fallen behind."""
        if self._client.backlog > self._limit:
            self._behind.set()
        if not self._behind.is_set():
            self._client.send_message(event)

    async def run(self) -> None:
        """Send a snapshot at the start, and again each time the client has caught up after falling behind."""
        while await self._behind.wait():
            await self._client.drain()
            self._client.send_message({"event": "snapshot", **self._snapshot()})
            self._limit = self._client.backlog + MAX_BACKLOG
            self._behind.clear()


class Subscriptions:
    """The handlers of the `watch` requests."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._manager = app.manager
        self._files = app.files
        self._live: dict[str, Runner] = {}
        self._activity: dict[str, deque[Activity]] = {}  # of each task's last run
        self._sampled: list[Feed] = []
        self._sampler: asyncio.Task[None] | None = None
        self._manager.events.listen(self._on_event)

    def _on_event(self, event: DaemonEvent) -> None:
        if isinstance(event, TaskRemoved):
            self._live.pop(event.name, None)
            self._activity.pop(event.name, None)
        elif isinstance(event, TaskChanged):
            name = event.name
            if event.state == State.RUNNING and (runner := self._manager.runner(name)):
                self._live[name] = runner
                self._activity.pop(name, None)
                self._activity[name] = runner.activity
                self._sample_if_watched()
            elif self._live.pop(name, None):
                for old in [one for one in self._activity if one not in self._live][:-_KEPT_RUNS]:
                    del self._activity[old]

    async def everything(self, client: Channel, request: task_requests.Watch) -> None:
        """Serve `watch`: stream the changes to all tasks and approvals, and resource usage."""
        manager = self._manager

        def snapshot() -> _Fields:
            return {
                "tasks": [task.public() for task in manager.tasks()],
                "approvals": [approval.public() for approval in manager.approvals.pending()],
            }

        def on_event(event: DaemonEvent) -> None:
            if not isinstance(event, NetworkActivity):
                feed.send(msgspec.to_builtins(event))

        def on_files(name: str, changes: list[FileChange]) -> None:
            if any(change.protected for change in changes):
                feed.send({"event": "usage", "tasks": {name: self._counts(name)}})

        async def serve() -> None:
            # Held files that an earlier daemon left come as events, so that the first screen does not wait.
            await asyncio.gather(feed.run(), self._app.releases.settled())

        self._sampled.append(feed := Feed(client, snapshot))
        try:
            with manager.events.listening(on_event), self._files.subscribed(on_files):
                self._sample_if_watched()
                await run_until(serve(), client.receive(), ChannelClosedError())
        finally:
            self._sampled.remove(feed)

    def _counts(self, name: str) -> _Fields:
        protected = sum(bool(change.protected) for change in self._files.changes(name))
        return {"files": self._files.count(name), "protected": protected}

    def _sample_if_watched(self) -> None:
        if self._sampled and self._live and (not self._sampler or self._sampler.done()):
            self._sampler = asyncio.create_task(self._sample())

    async def _sample(self) -> None:
        """Send usage samples to all clients, for as long as there is a client and a running task."""
        while self._sampled and self._live:
            tasks = {}
            await asyncio.gather(*(runner.sample() for runner in self._live.values()))
            for name, runner in self._live.items():
                used = runner.last_sample
                tasks[name] = {
                    "clock": time.monotonic(),
                    "cpu": used.cpu_seconds,
                    "memory": used.memory,
                    "processes": used.processes,
                    "sent": runner.task.sent + used.sent,
                    "received": runner.task.received + used.received,
                    **self._counts(name),
                }
            for feed in self._sampled:
                feed.send({"event": "usage", "tasks": tasks})
            await asyncio.sleep(SAMPLE_SECONDS)

    async def task(self, client: Channel, request: task_requests.WatchTask) -> None:
        """Serve `watch-task`: stream one task's network activity and file changes."""
        task = self._manager.task(name := request.name)

        def snapshot() -> _Fields:
            network, files = list(self._activity.get(name, ())), self._files.changes(name)
            return {**msgspec.to_builtins({"network": network, "files": files}), "note": self._files.note(task)}

        def on_event(event: DaemonEvent) -> None:
            if isinstance(event, NetworkActivity) and event.name == name:
                feed.send(msgspec.to_builtins(event))

        def on_files(_: str, changes: list[FileChange]) -> None:
            feed.send({"event": "files", "files": msgspec.to_builtins(changes), "note": self._files.note(task)})

        feed = Feed(client, snapshot)
        with self._manager.events.listening(on_event), self._files.subscribed(on_files, name):
            await run_until(feed.run(), client.receive(), ChannelClosedError())

    async def screen(self, client: Channel, request: task_requests.WatchScreen) -> None:
        """Stream a task's screen until this run ends. Without a terminal, or after it, send its output's end."""
        task, runner = self._manager.task(request.name), self._manager.runner(request.name)
        if runner and task.terminal and task.state == State.RUNNING:
            size = (request.rows, max(20, request.columns)) if request.rows else None
            return await runner.pass_client(client, WatchScreen(size=size))
        screen = Screen(_LOG_ROWS, _LOG_TERMINAL_COLUMNS if task.terminal else max(20, request.columns))
        log = output_log.OutputReader(output_log.directory_in(task.directory), task.output_start)

        def next_change() -> asyncio.Event | None:
            return runner.changed if runner and self._manager.runner(task.name) is runner else None

        sending = stream_screen(ScreenFollower(screen), client, next_change, lambda: _read_tail(log, screen))
        return await run_until(sending, client.receive(), ChannelClosedError())

    def policy(self, request: policy_requests.TaskPolicy) -> _Fields:
        """Return a task's protected paths, and its frozen policy with what approvals have added since."""
        frozen = self._manager.database.frozen(self._manager.task(request.name))
        return {"policy": frozen.policy, "protected": [*frozen.protected, *listed("protected")]}


def _read_tail(log: output_log.OutputReader, screen: Screen) -> None:
    tail = bytearray()
    for kind, payload in log.frames():
        tail += payload if kind == frames.TERMINAL else payload.replace(b"\n", b"\r\n")
        if len(tail) > 2 * _LOG_BYTES:
            del tail[:-_LOG_BYTES]
    screen.feed(bytes(tail[-_LOG_BYTES:]))
