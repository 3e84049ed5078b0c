"""`send`: keeps each task's queue of prompts, and gives them to its agent one at a time.

The queue is in the task's record, so it outlasts the daemon, and nothing that a task does can add to it.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

import msgspec

from agentguard.agents import prompts
from agentguard.daemon.operations import sync
from agentguard.daemon.operations.run import RunOperations
from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.printed_notices import PrintedNotices
from agentguard.daemon.state.task import QueuedPrompt, Task
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, WrongStateError
from agentguard.protocol import control, task_requests
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.events import DaemonEvent, TaskChanged

MAX_QUEUED = 16
_RETRY_SECONDS = 1  # while the agent is idle and its runner declines, as when the user is typing

_log = logging.getLogger(__name__)


class Prompts:
    """Queues prompts, types them for a running agent, and resumes an ended one with them."""

    def __init__(self, manager: TaskManager, runs: RunOperations) -> None:
        self._manager, self._runs, self._database = manager, runs, manager.database
        self._typing: dict[str, asyncio.Task[None]] = {}
        self._continuing: dict[str, asyncio.Task[None]] = {}
        manager.events.listen(self._on_event)

    def will_continue(self, name: str) -> bool:
        """Tell whether a task whose run is over is about to be resumed with its queued prompts."""
        return name in self._continuing

    async def send(self, request: task_requests.Send) -> dict[str, Any]:
        """Give an agent a prompt. Return the task's record, in which `delivery` is sent, queued or resumed."""
        name, text = request.name, prompts.as_typed(request.text)
        while True:
            await self._continued(name)
            async with self._manager.exclusive(name) as task:
                if name in self._continuing:
                    continue
                runner, prompt = self._manager.runner(name), QueuedPrompt(time.time_ns() // 1000, text)
                self._check(task, running=runner is not None)
                if runner:
                    task.prompts.append(prompt)
                    self._database.save(task)
                else:
                    job = asyncio.create_task(self._resume(name, request.caller, request.how, [prompt]))
                    self._track(name, job)
                break
        if not runner:
            await asyncio.shield(job)
        elif typing := self._typing.get(name):
            await asyncio.wait([typing], timeout=_RETRY_SECONDS)
        delivery = "resumed" if not runner else "queued" if prompt in task.prompts else "sent"
        outcome = {**self._manager.task(name).public(), "delivery": delivery}
        return outcome if runner else {**outcome, "new_notices": self._new_notices(name)}

    def _new_notices(self, name: str) -> list[str]:
        """Return the notices of a resumed task that no earlier run has printed."""
        printed = PrintedNotices(self._manager.data_dir, self._manager.task(name))
        new: list[str] = printed.new()["notices"]
        return new

    async def clear(self, name: str) -> Task:
        """Drop the prompts that a task's agent has not been given yet."""
        async with self._manager.exclusive(name) as task:
            task.prompts.clear()
            self._database.save(task)
            return task

    async def set_title(self, name: str, text: str) -> None:
        async with self._manager.exclusive(name) as task:
            task.title = prompts.title_of(text)
            self._database.save(task)

    async def _continued(self, name: str) -> None:
        if job := self._continuing.get(name):
            await asyncio.wait([job])

    def _track(self, name: str, job: "asyncio.Task[None]") -> None:
        def done(_: object) -> None:
            del self._continuing[name]
            if not job.cancelled() and job.exception() and (task := self._database.find(name)):
                self._manager.events.emit(TaskChanged(task.public()))  # for those who wait for its end

        self._continuing[name] = job
        job.add_done_callback(done)

    def _check(self, task: Task, *, running: bool) -> None:
        frozen = self._database.frozen(task)
        agent, name = frozen.policy.agent, task.name
        mode = task.agent_mode if running else prompts.mode(agent, frozen.command)
        if not mode:
            other = f"exec {name}" if running else f"resume {name}"
            raise WrongStateError(f"{name} runs no agent.", f"To run a command in it: agentguard {other} -- COMMAND")
        if mode == "acp":
            raise WrongStateError(f"{name} takes its prompts from an editor.", "Type it in the editor's agent panel.")
        if mode == "interactive" and not agent.activity.idle:
            raise WrongStateError(
                f"the profile of {name} had no agent.activity.idle, which tells when to type.",
                f"Type it yourself: agentguard {'attach' if running else 'resume'} {name}",
            )
        if mode == "unattended" and not (agent.resume and agent.resume_unattended):
            raise WrongStateError(f"the profile of {name} had no agent.resume_unattended.", "Start a new task.")
        if len(task.prompts) >= MAX_QUEUED:
            raise WrongStateError(
                f"{name} has {MAX_QUEUED} prompts queued already.",
                f"Wait for it, or drop them: agentguard send --clear {name}",
            )

    async def _resume(self, name: str, caller: control.Caller, how: control.Detached, new: list[QueuedPrompt]) -> None:
        """Run an ended agent again. An unattended one gets all its prompts as one argument, as far as they fit."""
        task = self._manager.task(name)
        frozen = self._database.frozen(task)
        queue, argv = [*task.prompts, *new], []
        if prompts.mode(frozen.policy.agent, frozen.command) == "unattended":
            text = queue.pop(0).text
            while queue and len(longer := f"{text}\n\n{queue[0].text}".encode()) <= prompts.MAX_PROMPT_BYTES:
                text, queue = longer.decode(), queue[1:]
            argv = prompts.unattended_continuation(frozen.policy.agent, frozen.command, text)
        env = {"TERM": "xterm-256color", **caller.env}
        request = control.StartRequest(cwd=caller.cwd, env=env, umask=caller.umask, argv=argv)
        startup = await sync.resume(self._manager, name, request)
        startup.task.prompts = queue  # it is stored only if the command starts
        await self._runs.start_detached(startup, msgspec.structs.replace(how, rm=False))

    def _on_event(self, event: DaemonEvent) -> None:
        if not isinstance(event, TaskChanged) or not event.task["queued"]:
            return
        if not (runner := self._manager.runner(name := event.name)):
            return
        task = runner.task
        if task.activity == "idle" and name not in self._typing:
            self._typing[name] = asyncio.create_task(self._type(runner))
        elif task.state == State.EXPORTING and name not in self._continuing:
            has_answered = (task.agent_mode, task.ended_by, task.exit_code) == ("unattended", "exit", 0)
            if has_answered and not runner.stopped_for:
                self._track(name, asyncio.create_task(self._continue(runner)))

    async def _type(self, runner: Runner) -> None:
        task = runner.task
        try:
            with contextlib.suppress(ChannelClosedError, AgentGuardError):
                while task.prompts and task.activity == "idle":
                    prompt = task.prompts[0]
                    if not await runner.link.call(messages.TypePrompt(prompt.number, prompt.text), bool):
                        await asyncio.sleep(_RETRY_SECONDS)
                    elif prompt in task.prompts:
                        task.prompts.remove(prompt)
                        task.title = task.title or prompts.title_of(prompt.text)
                        self._database.save(task)
        finally:
            del self._typing[task.name]

    async def _continue(self, runner: Runner) -> None:
        """Resume an unattended agent that has answered, in the environment that started it."""
        task, frozen = runner.task, runner.frozen
        await self._manager.wait(task)
        try:
            caller = control.Caller(cwd=task.repository, env=runner.caller().env, umask=frozen.umask)
            if self._manager.task(task.name).prompts:
                return await self._resume(task.name, caller, control.Detached(), [])
            raise AgentGuardError("they were dropped.")
        except AgentGuardError as failure:
            _log.warning("%s was not resumed with its queued prompts: %s", task.name, failure.message)
            raise
