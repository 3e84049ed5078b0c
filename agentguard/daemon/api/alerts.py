"""The requests that read tasks' alerts."""

import asyncio
import json
from typing import Any

import msgspec

from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.events import AlertRaised, DaemonEvent
from agentguard.util.aio import run_until

_MAX_BACKLOG = 1024 * 1024

_Fields = dict[str, Any]


def listed(manager: TaskManager, name: str | None) -> list[_Fields]:
    """Return the alerts of one task or of all, oldest first."""
    tasks = [manager.task(name)] if name else manager.tasks()
    found = [{"task": task.name, **msgspec.to_builtins(alert)} for task in tasks for alert in task.alerts]
    return sorted(found, key=lambda alert: alert["time"])


async def follow(manager: TaskManager, client: Channel, name: str | None) -> None:
    """Send past and new alerts as JSON, one a frame, until the client leaves or falls behind."""
    behind = asyncio.Event()

    def send(alert: _Fields) -> None:
        if client.backlog > _MAX_BACKLOG:
            behind.set()
        else:
            client.send(frames.STDOUT, json.dumps(alert).encode())

    def on_event(event: DaemonEvent) -> None:
        if isinstance(event, AlertRaised) and name in (None, event.name):
            send({"task": event.name, **event.alert})

    for alert in listed(manager, name):
        send(alert)
    with manager.events.listening(on_event):
        await run_until(behind.wait(), client.receive(), ChannelClosedError())
    raise AgentGuardError(
        "the alerts were not read as fast as they came.", "`agentguard audit show TASK` has them all."
    )
