"""Takes a running task's commits through the gate to its branch."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from typing import NamedTuple

from agentguard.daemon.export import publish_branch, receive
from agentguard.daemon.export.gate_rules import gate_of, worker_for
from agentguard.daemon.operations import guest_client, relocation
from agentguard.daemon.operations.preconditions import require_at_rest, require_finished_operation
from agentguard.daemon.planning.sandbox_request import describe_workspace
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, WrongStateError
from agentguard.gate import worker_messages as messages
from agentguard.gate.quarantine import MAX_EXPORT_BYTES, Quarantine
from agentguard.gate.worker_client import Worker
from agentguard.protocol import guest_messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.control import Caller
from agentguard.util import timeouts

MAX_PACKS = 1000
_GUEST_SECONDS = timeouts.scaled(120)  # other requests wait meanwhile


class WholeWork(NamedTuple):
    """A locked task whose branch can be merged."""

    task: Task
    frozen: TaskConfig
    notices: list[str]


@contextlib.asynccontextmanager
async def whole_work(manager: TaskManager, name: str, caller: Caller) -> AsyncIterator[WholeWork]:
    """Lock a task, bring its branch up to date and keep it still. Raise AgentGuardError if its work is not whole."""
    await relocation.follow(manager, name, caller)
    async with manager.exclusive(name) as task:
        frozen = manager.database.frozen(task)
        report = await update(manager, task, frozen)
        async with receive.branch_lock(task):
            if not report:
                require_at_rest(task)
                require_finished_operation(task)
            elif report.unfinished:
                raise WrongStateError(
                    f"{name} is in the middle of a {report.unfinished}, so its work is not whole.", "Wait for it."
                )
            await manager.recover_merge(task, roll_back=True)
            notice = f"{name} is running, and what it has not committed in this run is left out."
            yield WholeWork(task, frozen, [notice] if report and report.left else [])


async def update(manager: TaskManager, task: Task, frozen: TaskConfig) -> guest_messages.Exported | None:
    """Put a running task's commits on its branch, and return its guest's report. The caller holds the task's lock.

    Return None if its branch does not follow it, or if it has ended; its export is then over.
    """
    runner = manager.runner(task.name)
    if not (runner and task.state == State.RUNNING and task.keeps_work and frozen.policy.filesystem.live_branch):
        return None
    request = {
        "op": "export-commits",
        "workspace": describe_workspace(task, frozen, runner.home),
        "have": task.gate_state.exported,
    }
    with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as directory:
        pack, room = os.path.join(directory, "export.pack"), await asyncio.to_thread(_room, task)
        try:
            async with asyncio.timeout(_GUEST_SECONDS), runner.rpc(request) as frames:
                report = await receive.receive(frames, pack, task.large_files, room)
        except (ChannelClosedError, TimeoutError) as error:
            if task.state == State.RUNNING and not runner.ending:
                raise guest_client.failure(f"read the commits of {task.name}", error) from None
        else:
            async with receive.branch_lock(task):
                if task.state == State.RUNNING and not runner.ending:
                    await _publish(manager, task, frozen, pack, report)
                    return report
    await manager.wait(task)
    return None


def _room(task: Task) -> int:
    """Return how many more bytes a running task may export. All its exports together have the limit of one."""
    folders = filter(os.path.isdir, (Quarantine(task.quarantine).packs, task.large_files))
    files = [entry for folder in folders for entry in os.scandir(folder)]
    room = MAX_EXPORT_BYTES - sum(entry.stat().st_size for entry in files)
    if room <= 0 or sum(entry.name.endswith(".pack") for entry in files) >= MAX_PACKS:
        raise AgentGuardError(
            f"{task.name} has exported so much that its branch no longer follows it.", f"agentguard stop {task.name}"
        )
    return room


async def _publish(
    manager: TaskManager, task: Task, frozen: TaskConfig, pack: str, report: guest_messages.Exported
) -> None:
    gate_state, tip = task.gate_state, report.tip
    if not tip or (tip == (gate_state.exported or task.base) and not gate_state.delivering):
        return
    with worker_for(task, frozen) as worker:
        if await asyncio.to_thread(_would_lose_leftovers, worker, gate_state.exported, report):
            return
        await asyncio.to_thread(Quarantine(task.quarantine).receive, worker, pack, tip)
        gate = await asyncio.to_thread(gate_of, task, frozen, publish_branch.user_repo_git(task, frozen), worker)
        if gate_state.delivering not in (None, tip):
            with contextlib.suppress(AgentGuardError):
                await asyncio.to_thread(publish_branch.publish_through, gate, task, str(gate_state.delivering))
        gate_state.delivering = tip
        manager.database.save(task)
        await asyncio.to_thread(publish_branch.publish_through, gate, task, tip)
    manager.database.save(task)


def _would_lose_leftovers(worker: Worker, exported: str | None, report: guest_messages.Exported) -> bool:
    """Tell whether the branch ends in what an earlier run left uncommitted, and the task still has such changes."""
    if not (exported and report.left):
        return False
    commit: messages.CommitSummary = worker.call(messages.Summarize(exported), messages.CommitSummary)
    return commit.is_leftover
