"""The requests that start a task other than `run` and `resume`: a fork, and a start with no client attached."""

import os

from agentguard.daemon.app import App
from agentguard.daemon.operations import sync
from agentguard.daemon.runners.startup import Startup
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.errors import InvalidArgumentError, TaskExistsError, WrongStateError
from agentguard.protocol import control, task_requests
from agentguard.protocol.channel import Channel


class Starter:
    """Plans a task's run, and hands it to `RunOperations`."""

    def __init__(self, app: App) -> None:
        self._manager, self._runs, self._checkpoints = app.manager, app.runs, app.checkpoints

    async def fork(self, client: Channel, request: task_requests.Fork) -> object:
        startup = await self._checkpoints.fork(request.name, request.number, request.request)
        return await self._runs.start(client, startup)

    async def run_detached(self, request: task_requests.RunDetached) -> Task:
        start = request.request
        if not os.path.isdir(start.cwd):
            raise InvalidArgumentError(f"{start.cwd!r} is not a directory.", "Name one of the repository's.")
        if start.name and self._manager.database.find(start.name):
            raise TaskExistsError(f"there is a task named {start.name} already.", "Choose another name.")
        return await self._start(await self._manager.create(start), request.how)

    async def resume_detached(self, request: task_requests.ResumeDetached) -> Task:
        if (state := self._manager.task(request.name).state) in (State.STARTING, State.RUNNING):
            raise WrongStateError(f"{request.name} is {state}.", "Stop it first.")
        return await self._start(await sync.resume(self._manager, request.name, request.request), request.how)

    async def _start(self, startup: Startup, how: control.Detached) -> Task:
        await self._runs.start_detached(startup, how)
        return startup.task
