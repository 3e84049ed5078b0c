"""Implements `rebase`. git does it in the task's sandbox, and the result passes the gate as any work does."""

import asyncio
from typing import Any

from agentguard.daemon.export import publish_branch
from agentguard.daemon.operations import fix_prompts, guest_client, live_branch, sync
from agentguard.daemon.operations.guest_client import guest_of
from agentguard.daemon.operations.preconditions import require_exported, require_finished_operation
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, WrongStateError
from agentguard.gate.branch import short_name
from agentguard.git.mirror import history_refs
from agentguard.protocol import guest_messages, review_requests
from agentguard.protocol.channel import ChannelClosedError


async def rebase(manager: TaskManager, request: review_requests.Rebase) -> dict[str, Any]:
    """Rebase a task onto the present tip of the branch that it began on, and return the outcome."""
    await sync.sync(manager, name := request.name, request.caller)
    async with manager.exclusive(name) as task:
        frozen = manager.database.frozen(task)
        onto, target = await asyncio.to_thread(_onto, task, frozen), short_name(frozen.base_ref)
        if task.activity == "working":
            raise WrongStateError(f"the agent of {name} is working on its files.", f"agentguard wait {name}")
        if task.state != State.RUNNING:
            require_exported(task)
            require_finished_operation(task)
        task.gate_state.needs_export = task.state == State.FINISHED
        manager.database.save(task)
        beneath = [oid for oid in (task.base, *task.gate_state.trusted) if oid]
        try:
            async with (
                guest_of(manager, task, frozen) as ask,
                ask(op="rebase", onto=onto, beneath=beneath, umask=frozen.umask) as frames,
            ):
                conflicts = (await guest_messages.expect(frames, guest_messages.Rebased)).conflicts
        except (ChannelClosedError, TimeoutError) as error:
            raise guest_client.failure(f"rebase {name}", error, "Have the agent do it.") from None
        finally:
            task.gate_state.needs_export = task.state == State.FINISHED
            manager.export_if_needed(task)
        if task.state == State.EXPORTING:
            await manager.wait(task)
        await live_branch.update(manager, task, frozen)
        require_exported(task)
        outcome = {"name": name, "rebased": not conflicts, "onto": target, "conflicts": conflicts, "prompt": None}
        said = (
            fix_prompts.for_conflict(name, target, conflicts) if conflicts else {"summary": f"{name} is on {target}."}
        )
        return {**outcome, **said, "task": task.public()}


def _onto(task: Task, frozen: TaskConfig) -> str:
    """Return the tip of the branch that the task began on, as `sync` has just brought it."""
    if not task.keeps_work:
        raise AgentGuardError(f"nothing of {task.name} is kept, so it cannot be rebased.", "Use another profile.")
    if task.from_edits:
        raise AgentGuardError(
            f"{task.name} builds on uncommitted changes of yours, which a rebase would drop.",
            f"Take its work as it is: agentguard apply {task.name}",
        )
    ref = frozen.base_ref
    if not ref or not publish_branch.user_repo_git(task, frozen).commit(ref) or ref not in history_refs(task.history):
        began = f"{short_name(ref)}, which is gone" if ref else "no branch"
        raise AgentGuardError(f"{task.name} began on {began}.", "Tell its agent what to rebase onto.")
    return history_refs(task.history)[ref]
