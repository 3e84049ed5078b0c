"""Runs one command of the daemon's own choosing as a task that has no credentials, keeps nothing and is removed."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable

import msgspec

from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.runners.startup import StartOptions, Startup
from agentguard.daemon.state.task import Task
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol import control
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner.output_log import OutputReader, directory_in
from agentguard.util.aio import run_until

_WITHOUT_INPUT = ("/bin/sh", "-c", 'exec "$@" </dev/null', "agentguard")


@dataclasses.dataclass(frozen=True)
class TemporaryTask:
    """How to run it. `prepare` may block, and comes before its sandbox is made. A `client` gets the output."""

    purpose: str  # as in "the check"
    start: control.StartRequest
    prepare: Callable[[Startup], None]
    tail_bytes: int
    client: Channel | None = None

    async def run(self, manager: TaskManager, cleanup: Cleanup) -> tuple[int | None, str]:
        """Return its status, or None if a limit has ended it, and the end of its output."""

        async def options() -> StartOptions:
            return StartOptions(joined=True, remove=True)

        startup = await manager.create(self.start)
        task = startup.task
        async with manager.starting(startup):
            task.keeps_work = False
            await asyncio.to_thread(self.prepare, startup)
            _withhold_credentials(startup)
        await manager.start(startup, None, options)
        # The stored registration still has a later daemon remove it. This one must read its output first.
        startup.runner.registration.remove = False
        try:
            left = self.client.receive() if self.client else asyncio.Event().wait()
            tail = await run_until(self._relay(manager, task), left, ChannelClosedError())
        finally:
            if not startup.runner.is_left:
                with contextlib.suppress(AgentGuardError):
                    await cleanup.remove(task.name, force=True)
        if startup.runner.is_left or task.ended_by in ("stop", "crash"):
            raise AgentGuardError(f"{self.purpose} was cut short, and so says nothing.", "Run it again.")
        return task.exit_code if task.ended_by == "exit" else None, tail.decode(errors="replace")

    async def _relay(self, manager: TaskManager, task: Task) -> bytes:
        reader, tail = OutputReader(directory_in(task.directory)), b""
        while True:
            changed = runner.changed if (runner := manager.runner(task.name)) else None
            for kind, payload in reader.frames():
                tail = (tail + payload)[-self.tail_bytes :]
                if self.client:
                    self.client.send(kind, payload)
                    await self.client.drain()
            if not changed:
                return tail
            await changed.wait()


def _withhold_credentials(startup: Startup) -> None:
    """Give the runner none of the policy's secrets, and no SSH remote.

    The plan has had the secrets, to keep their values and files out.
    """
    launch = startup.launch
    frozen = msgspec.structs.replace(launch.frozen, ssh_remotes=[], ssh_pushes=False)
    startup.runner.services.database.refreeze(startup.task, frozen)
    env = {name: value for name, value in launch.run["env"].items() if name not in launch.proxy.secrets}
    run = launch.run | {"env": env, "argv": [*_WITHOUT_INPUT, *launch.run["argv"]]}
    startup.launch = dataclasses.replace(launch, frozen=frozen, run=run, proxy=launch.proxy._replace(secrets={}))
