"""Turns the daemon's events into audit records and alerts."""

import asyncio
import contextlib
from typing import Any

from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.task_manager import TaskManager
from agentguard.daemon.watchers.file_changes import FileChange, FileChangeWatcher
from agentguard.errors import AgentGuardError
from agentguard.protocol import events

_WATCH_AFTER_SECONDS = 0.5  # a shorter task is not watched, and so starts faster


class AuditListener:
    """Logs approvals, and raises alerts for changed protected files and for audit records that were not copied."""

    def __init__(self, manager: TaskManager, files: FileChangeWatcher) -> None:
        self._manager, self._files = manager, files
        self._watching: dict[str, contextlib.ExitStack] = {}

    def on_event(self, event: events.DaemonEvent) -> None:
        with contextlib.suppress(AgentGuardError):  # the task has been removed
            match event:
                case events.TaskChanged():
                    self._follow(event.name, running=event.state == State.RUNNING)
                case events.TaskRemoved():
                    self._follow(event.name, running=False)
                case events.ApprovalChanged() if event.new and event.approval["expires"]:
                    self._approval("asked", event.approval)
                case events.ApprovalResolved() if event.by or event.approval["expires"]:
                    self._approval("answered", event.approval, allowed=event.allowed, scope=event.scope, by=event.by)
                case events.AuditCopyFailed() if runner := self._manager.runner(event.name):
                    detail = f"records of its audit log did not reach {event.to}"
                    runner.raise_alert("audit", event.to, detail)

    def _approval(self, event: str, approval: dict[str, Any], **more: object) -> None:
        fields = {"id": approval["id"], "kind": approval["kind"], "subject": approval["subject"]}
        if approval["kind"] == "push":
            fields["detail"] = approval["detail"]
        self._manager.auditor.write_often(self._manager.task(approval["task"]), event, **fields, **more)

    def _follow(self, name: str, *, running: bool) -> None:
        if running and name not in self._watching:
            self._watching[name] = stack = contextlib.ExitStack()
            subscription = self._files.subscribed(self._on_changes, name)
            timer = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, stack.enter_context, subscription)
            stack.callback(timer.cancel)
        elif not running and name in self._watching:
            self._watching.pop(name).close()

    def _on_changes(self, name: str, changes: list[FileChange]) -> None:
        if runner := self._manager.runner(name):
            for change in changes:
                if change.protected and change.kind != "gone":
                    detail = f"it was changed; unless git ignores it, the gate holds that: {change.protected}"
                    runner.raise_alert("protected", change.path, detail)
