"""Implements `diff`, `merge`, `apply` and `open`."""

import asyncio
import os
import tempfile
from typing import IO, Any

from agentguard.daemon.export import merging, publish_branch, receive
from agentguard.daemon.export.gate_rules import gate_rules_of
from agentguard.daemon.operations import relocation
from agentguard.daemon.operations.preconditions import require_at_rest, require_exported, require_finished_operation
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.gate import branch
from agentguard.gate.quarantine import Quarantine
from agentguard.git.command import Git
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.control import Caller

_Notes = dict[str, Any]


class Review:
    """Shows a task's work, and brings it into the user's checkout."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._database = manager.database

    async def diff(self, name: str, out: IO[bytes], *, stat: bool) -> _Notes:
        """Write the diff of all that the task has changed, held paths too. Return its held, flagged and left lists."""
        async with self._manager.exclusive(name) as task:
            frozen = self._database.frozen(task)
            if (runner := self._manager.runner(name)) and task.state == State.RUNNING:
                with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as directory:
                    pack = os.path.join(directory, "export.pack")
                    try:
                        async with runner.rpc(receive.request(task, frozen, runner.view, running=True)) as frames:
                            report = await receive.receive(frames, pack, os.path.join(directory, "lfs"))
                        notes = await asyncio.to_thread(_diff_of_pack, task, frozen, pack, report.tip, out, stat)
                        return {**notes, "left": receive.left_by(report)}
                    except (ChannelClosedError, TimeoutError) as error:
                        if task.state == State.RUNNING and not runner.ending:
                            raise AgentGuardError(f"cannot look into {name}: {error}.", "Try again.") from None
                await self._manager.wait(task)
            quarantine = publish_branch.quarantine_of(task, frozen)
            if task.state == State.FAILED and (received := task.gate_state.received):
                notes = await asyncio.to_thread(_diff_of_tip, task, frozen, quarantine, received, out, stat)
                return {**notes, "left": [f"this work, since {task.error}", *task.left]}
            require_exported(task)
            if exported := task.gate_state.exported:
                first = [*task.held, *task.flagged]
                await asyncio.to_thread(
                    quarantine.write_diff, task.gate_state.start, exported, out, first=first, stat=stat
                )
            return {"held": task.held_reasons, "flagged": task.flagged, "left": task.left}

    async def merge(self, name: str, caller: Caller, how: str) -> _Notes:
        """Bring a finished task's work into the user's checkout. `how` is merge, squash or apply."""
        await relocation.follow(self._manager, name, caller)
        async with self._manager.exclusive(name) as task:
            require_at_rest(task)
            require_finished_operation(task)
            await self._manager.recover_merge(task, roll_back=True)
            outcome = await asyncio.to_thread(merging.merge, task, self._database.frozen(task), caller, how)
            self._manager.record_merge(task, outcome)
            public = {key: outcome[key] for key in ("how", "checkout", "into", "head", "files")}
            return {**public, "notices": list(outcome["notices"]), "task": task.public()}

    async def open(self, name: str) -> str:
        """Check the task's branch out in a worktree for the user, and return its path."""
        async with self._manager.exclusive(name) as task:
            user = publish_branch.user_repo_git(task, frozen := self._database.frozen(task))
            await asyncio.to_thread(publish_branch.branch_tip, task, user)
            if await asyncio.to_thread(_hold_what_is_newly_protected, task, frozen, user):
                self._database.save(task)
            return await asyncio.to_thread(branch.open_worktree, user, task.branch_name, task.opened)


def _hold_what_is_newly_protected(task: Task, frozen: TaskConfig, user: Git) -> bool:
    """Pass the work through the gate again if the user's set-up now leads into it, since a checkout runs filters."""
    from agentguard.gate import check

    quarantine, gate_state = publish_branch.quarantine_of(task, frozen), task.gate_state
    assert gate_state.exported and gate_state.vetted
    if held := check.would_hold(quarantine.git, gate_state.vetted, gate_rules_of(task, frozen, user)):
        publish_branch.publish(task, frozen, quarantine, gate_state.exported)
    return bool(held)


def _diff_of_pack(task: Task, frozen: TaskConfig, pack: str, tip: str | None, out: IO[bytes], stat: bool) -> _Notes:
    if not tip:
        return {"held": {}, "flagged": {}}
    quarantine = publish_branch.quarantine_of(task, frozen, os.path.dirname(pack))
    quarantine.receive(pack, tip)
    return _diff_of_tip(task, frozen, quarantine, tip, out, stat)


def _diff_of_tip(
    task: Task, frozen: TaskConfig, quarantine: Quarantine, tip: str, out: IO[bytes], stat: bool
) -> _Notes:
    from agentguard.gate import check

    verdict = check.check_commits(
        quarantine.git, tip, gate_rules_of(task, frozen, publish_branch.user_repo_git(task, frozen))
    )
    quarantine.write_diff(verdict.start, tip, out, first=[*verdict.held, *verdict.flagged], stat=stat)
    return {"held": verdict.held, "flagged": verdict.flagged}
