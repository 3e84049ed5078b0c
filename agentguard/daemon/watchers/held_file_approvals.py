"""Offers held files as approvals. Each shows its whole change, and approving it releases just that."""

import asyncio
import contextlib
import functools
import hashlib
import io

from agentguard.daemon.export import held_memory
from agentguard.daemon.export.gate_rules import worker_for
from agentguard.daemon.operations.release import Release, token
from agentguard.daemon.state.approvals import MAX_OPEN
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import HELD_MEMORY, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.gate import path_lists
from agentguard.gate import worker_messages as messages
from agentguard.policy.verdicts import Question
from agentguard.protocol.events import DaemonEvent, TaskChanged, TaskRemoved

# A longer change is for `agentguard release`, which has a pager.
MAX_SHOWN_BYTES = 32 * 1024
_MAX_TRIED = 4 * MAX_OPEN


def _digest(question: Question) -> str:
    return hashlib.sha256(question.detail.encode()).hexdigest()


def _questions(task: Task, frozen: TaskConfig) -> list[Question]:
    gate_state, found = task.gate_state, []
    assert gate_state.vetted and gate_state.exported
    with worker_for(task, frozen) as worker:
        for path in [one for one in task.held if not path_lists.is_directory(one)][:_MAX_TRIED]:
            out, most, held = io.BytesIO(), MAX_SHOWN_BYTES + 1, messages.Held({path: ""}, None)
            request = messages.HeldDiff(gate_state.vetted, gate_state.exported, held, [path], most)
            worker.call(request, object, out=out, most=most)
            change, why = out.getvalue(), f"It is held because {task.held_reasons[path]}."
            question = Question("release", path, change.decode(errors="backslashreplace"), why)
            if 0 < len(change) <= MAX_SHOWN_BYTES and _digest(question) not in gate_state.declined:
                found.append(question)
            if len(found) == MAX_OPEN:
                break
    return found


def _offers(task: Task, frozen: TaskConfig) -> dict[Question, str]:
    """Return the questions about a task's held files, each with the token of its release."""
    offers = dict.fromkeys(_questions(task, frozen) if task.held else (), token(task, []))
    for name in task.gate_state.memory[: MAX_OPEN - len(offers)]:
        with contextlib.suppress(AgentGuardError):
            for change in held_memory.changes(task, frozen, [name]):
                text = held_memory.diff(change).decode(errors="backslashreplace")
                question = Question("release", name, text, f"It is held because {HELD_MEMORY}.")
                is_fit = len(text) <= MAX_SHOWN_BYTES and not change.has_secret
                if is_fit and _digest(question) not in task.gate_state.declined:
                    offers[question] = token(task, [change])
    return offers


class HeldFileApprovals:
    """Keeps the approval queue in step with the held files of finished tasks."""

    def __init__(self, manager: TaskManager, release: Release) -> None:
        self._manager = manager
        self._release = release
        self._jobs: set[asyncio.Task[None]] = set()
        self._has_seen_all = False

    def on_event(self, event: DaemonEvent) -> None:
        if isinstance(event, TaskChanged) and event.task["held"] and event.state == State.FINISHED:
            self._look_at(event.name, notify=True)
        elif isinstance(event, TaskChanged | TaskRemoved):
            self._manager.approvals.offer(event.name, {}, notify=False)

    async def settled(self) -> None:
        """Wait until every task's held files are queued. Those from an earlier daemon are queued on the first call."""
        if not self._has_seen_all:
            self._has_seen_all = True
            for task in self._manager.tasks():
                if task.held or task.gate_state.memory:
                    self._look_at(task.name, notify=False)
        while self._jobs:
            await asyncio.wait(self._jobs)

    def _look_at(self, name: str, *, notify: bool) -> None:
        self._jobs.add(job := asyncio.create_task(self._offer(name, notify=notify)))
        job.add_done_callback(self._jobs.discard)

    async def _offer(self, name: str, *, notify: bool) -> None:
        manager = self._manager
        with contextlib.suppress(AgentGuardError, OSError):  # it has been removed, or its quarantine is damaged
            async with manager.exclusive(name) as task:
                if task.state == State.FINISHED and (task.held or task.gate_state.memory):
                    frozen = manager.database.frozen(task)
                    offers = await asyncio.to_thread(_offers, task, frozen)
                    effects = {one: functools.partial(self._answer, name, one, offers[one]) for one in offers}
                    manager.approvals.offer(name, dict(effects), notify=notify and frozen.policy.approvals.notify)

    async def _answer(self, name: str, question: Question, exported: str, allow: bool, scope: str) -> None:
        if allow:
            await self._release.release(name, [question.subject], exported)
            return
        async with self._manager.exclusive(name) as task:
            task.gate_state.declined.append(_digest(question))
            self._manager.database.save(task)
