"""Follows the tasks of one race or plan: tells the user of their questions, and stops them all at the budget."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from typing import Unpack

from agentguard.errors import AgentGuardError
from agentguard.sdk.tasks.client import TaskClient
from agentguard.sdk.tasks.operations import Command, StartOptions
from agentguard.sdk.tasks.results import DaemonLostError, TaskError, TaskEvent, TaskInfo
from agentguard.util.wording import ENDINGS

Note = Callable[[str], None]  # prints a line for the user

_AGENTS = ("claude", "codex", "gemini", "opencode", "copilot", "aider")


def default_agent() -> str:
    """Return the first of the known agents that is installed."""
    if found := next((name for name in _AGENTS if shutil.which(name, path=os.environ.get("PATH"))), None):
        return found
    raise AgentGuardError(f"none of {', '.join(_AGENTS)} is on PATH.", "Install one, or name yours with --agent.")


def ending(task: TaskInfo) -> str:
    """Say how a task's run has ended, to follow its name."""
    if task.state == "failed":
        return f"could not be exported: {(task.error or '').rstrip('.')}"
    return ENDINGS.get(task.ended_by or "") or (f"exited with {task.exit_code}" if task.exit_code else "finished")


def _is_budget_refusal(group: str | None, subject: str) -> bool:
    return subject.startswith(f"budget: the group {group} has spent")


def was_refused_by_budget(task: TaskInfo) -> bool:
    """Tell whether the group's budget has refused a request of the task's last run."""
    return any(
        one["kind"] == "limit" and _is_budget_refusal(task.group, one["subject"]) for one in task.record["alerts"]
    )


class Group:
    """Starts the tasks of a group, and follows them in a thread that ends with the program."""

    def __init__(self, client: TaskClient, name: str, note: Note) -> None:
        self.client, self.name, self.note = client, name, note
        self.is_over_budget = False
        self._members: dict[str, TaskInfo] = {}
        self._checks: set[str] = set()
        self._told: set[str] = set()

    def start(self, command: Command, **options: Unpack[StartOptions]) -> TaskInfo:
        """Start a task in the group, and print those of its notices that are new."""
        options["group"] = self.name
        task = self.client.start(command, **options)
        for notice in task.notices:
            self._tell_once(notice)
        return task

    def find(self, name: str) -> TaskInfo | None:
        """Wait for the end of the group's task of this name, and return it. Return None if there is none."""
        try:
            if self.client.wait(name, timeout=0)[0].group != self.name:
                raise AgentGuardError(f"the task {name} is not of {self.name}.", f"Remove it: agentguard rm {name}")
            [task] = self.client.wait(name, end=True)
        except TaskError as failure:
            if isinstance(failure, DaemonLostError) or name in self.client.names():
                raise
            return None
        return task if name in self.client.names() else None  # a start that its client left is undone

    def follow(self) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        with contextlib.suppress(TaskError):  # those who wait for the tasks meet it too
            for event in self.client.events():
                self._on_event(event)

    def _on_event(self, event: TaskEvent) -> None:
        if task := event.task:
            if task.group == self.name:
                self._members[task.name] = task
            elif (task.title or "").removeprefix("Check of ") in self._members:
                self._checks.add(task.name)
        elif event.name not in self._members and event.name not in self._checks:
            return
        elif event.kind == "approval" and (one := event.approval) and one["waiting"]:
            self._tell_once(
                f"{event.name} waits for you: {one['subject']}. To allow it: agentguard approve {one['id']}"
            )
        elif event.alert and event.alert["kind"] == "limit" and _is_budget_refusal(self.name, event.alert["subject"]):
            self.stop_at_budget()

    def stop_at_budget(self) -> None:
        """Stop every running task of the group. Their work is exported."""
        self.is_over_budget = True
        self._tell_once(f"{self.name} has spent its budget, so its tasks are stopped.")
        for task in self.client.tasks(group=self.name):
            if task.state == "running" and task.name != self.name:  # a plan's result uses no model
                with contextlib.suppress(TaskError):
                    self.client.stop(task.name)

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.note(text)
