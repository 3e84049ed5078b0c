"""`wait`: returns when tasks need their user, or have ended."""

import asyncio
import contextlib
from typing import Any

from agentguard.daemon.operations.prompts import Prompts
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import NoSuchTaskError
from agentguard.protocol import events, task_requests
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.util.aio import run_until

_RELEVANT = events.TaskChanged | events.TaskRemoved | events.ApprovalChanged | events.ApprovalResolved
_RECHECK_SECONDS = 1  # a resume that fails before its command starts sends no event


class Waiter:
    """Serves `wait`."""

    def __init__(self, manager: TaskManager, prompts: Prompts) -> None:
        self._manager, self._prompts = manager, prompts

    async def wait(self, client: Channel | None, request: task_requests.Wait) -> dict[str, Any]:
        """Return `timed_out`, and `tasks`: the records, each with the `reason` why it is not waited for, or null."""
        waiting = self._wait(request)
        return await (run_until(waiting, client.receive(), ChannelClosedError()) if client else waiting)

    async def _wait(self, request: task_requests.Wait) -> dict[str, Any]:
        records = {name: self._manager.task(name).public() for name in request.names}
        changed, enough = asyncio.Event(), any if request.any else all

        def on_event(event: events.DaemonEvent) -> None:
            if isinstance(event, events.TaskChanged) and event.name in records:
                records[event.name] = event.task
            if isinstance(event, _RELEVANT):
                changed.set()

        def reasons() -> dict[str, str | None]:
            return {name: self._reason(name, only_end=request.end) for name in records}

        with self._manager.events.listening(on_event), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.timeout):
                while not enough(reasons().values()):
                    changed.clear()
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), _RECHECK_SECONDS)
        found = reasons()
        tasks = [{**records[name], "reason": reason} for name, reason in found.items()]
        return {"timed_out": not enough(found.values()), "tasks": tasks}

    def _reason(self, name: str, *, only_end: bool) -> str | None:
        try:
            task = self._manager.task(name)
        except NoSuchTaskError:
            return "ended"
        if task.state in (State.FINISHED, State.FAILED):
            return None if self._manager.runner(name) or self._prompts.will_continue(name) else "ended"
        if only_end:
            return None
        if any(one.task == name and one.waiting for one in self._manager.approvals.pending()):
            return "approval"
        return task.activity if task.activity == "asking" or (task.activity == "idle" and not task.prompts) else None
