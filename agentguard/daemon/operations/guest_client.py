"""Sends requests to a task's guest, whether the task runs or not. The caller holds the task's lock."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from agentguard.daemon.export import receive
from agentguard.daemon.planning.sandbox_request import bare_sandbox, describe_workspace, mount_request
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol.channel import ChannelClosedError, Frames

Ask = Callable[..., contextlib.AbstractAsyncContextManager[Frames]]  # takes the request's fields


@contextlib.asynccontextmanager
async def guest_of(manager: TaskManager, task: Task, frozen: TaskConfig) -> AsyncIterator[Ask]:
    """Yield a function that sends requests to the task's running guest, or else to one in a fresh sandbox.

    Its `changed=` names a host directory that the sandbox must see anew.
    """
    async with contextlib.AsyncExitStack() as stack:
        runner = manager.runner(task.name)
        if not runner or task.state != State.RUNNING or runner.ending:
            await manager.wait(task)
            runner = None
            sandbox, mounts = await stack.enter_async_context(
                bare_sandbox(manager.backend, mount_request(task, frozen))
            )
            home = mounts.home
        else:
            home = runner.home

        @contextlib.asynccontextmanager
        async def ask(*, changed: str | None = None, **fields: object) -> AsyncIterator[Frames]:
            request = {"workspace": describe_workspace(task, frozen, home), "running": bool(runner), **fields}
            async with asyncio.timeout(receive.GUEST_SECONDS):
                if changed and (containers := manager.backend.containers):
                    await containers.refresh(task.storage, changed)
                if runner:
                    async with runner.rpc(request, changed=changed) as frames:
                        yield frames
                else:
                    if changed:
                        await sandbox.refresh(changed)
                    sandbox.channel.send_message(request)
                    yield sandbox.channel

        yield ask


def failure(what: str, error: ChannelClosedError | TimeoutError, fix: str = "Try again.") -> AgentGuardError:
    """Return the error for a request that a guest has failed, or has not answered in time."""
    return AgentGuardError(f"cannot {what}: {str(error).rstrip('.') or 'it took too long'}.", fix)
