"""Implements `diff`, `merge`, `apply` and `open`."""

import asyncio
import contextlib
import os
import tempfile
from typing import IO, Any

from agentguard.daemon.export import held_memory, merging, publish_branch, receive, unsaved_work
from agentguard.daemon.export.gate_rules import gate_of, worker_for
from agentguard.daemon.operations import guest_client, live_branch
from agentguard.daemon.operations.preconditions import require_exported
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.gate import branch, recheck
from agentguard.gate import worker_messages as messages
from agentguard.gate.quarantine import Quarantine
from agentguard.gate.ref_queries import Refs
from agentguard.git.command import Git
from agentguard.protocol import review_requests
from agentguard.protocol.channel import ChannelClosedError

_MAX_COMMITS = 100
_MAX_SUBJECT = 200

_Notes = dict[str, Any]


class Review:
    """Shows a task's work, and brings it into the user's checkout."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._database = manager.database

    async def diff(self, name: str, out: IO[bytes], *, stat: bool, context: int = 3) -> _Notes:
        """Write the diff of all that the task has changed, held paths too. Return its held, flagged and left lists."""
        async with self._manager.exclusive(name) as task:
            frozen = self._database.frozen(task)
            if (runner := self._manager.runner(name)) and task.state == State.RUNNING:
                with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as directory:
                    pack = os.path.join(directory, "export.pack")
                    try:
                        async with runner.rpc(receive.request(task, frozen, runner.home, running=True)) as frames:
                            report = await receive.receive(frames, pack, os.path.join(directory, "lfs"))
                        notes = await asyncio.to_thread(
                            _diff_of_tip, task, frozen, report.tip, pack, out, stat, context
                        )
                        return {**notes, "left": receive.left_by(report)}
                    except (ChannelClosedError, TimeoutError) as error:
                        if task.state == State.RUNNING and not runner.ending:
                            raise guest_client.failure(f"look into {name}", error) from None
                await self._manager.wait(task)
            if task.state == State.FAILED and (received := task.gate_state.received):
                notes = await asyncio.to_thread(_diff_of_tip, task, frozen, received, None, out, stat, context)
                return {**notes, "left": [f"this work, since {task.error}", *task.left]}
            require_exported(task)
            if exported := task.gate_state.exported:
                request = messages.Diff(task.gate_state.start, exported, [*task.held, *task.flagged], stat, context)
                with worker_for(task, frozen) as worker:
                    await asyncio.to_thread(worker.call, request, None, out=out)
            await asyncio.to_thread(held_memory.show, task, frozen, out, stat=stat)
            return {"held": task.public()["held_reasons"], "flagged": task.flagged, "left": task.left}

    async def diff_with_commits(self, name: str, out: IO[bytes], *, stat: bool, context: int) -> _Notes:
        """Do as `diff`, and add the commits on the task's branch to the notes."""
        notes, task = await self.diff(name, out, stat=stat, context=context), self._manager.task(name)
        return {**notes, "commits": await asyncio.to_thread(_commits, task, self._database.frozen(task))}

    async def merge(self, request: review_requests.Merge) -> _Notes:
        """Bring a task's branch into the user's checkout."""
        async with live_branch.whole_work(self._manager, request.name, request.caller) as (task, frozen, notices):
            outcome = await asyncio.to_thread(merging.merge, task, frozen, request)
            user = publish_branch.user_repo_git(task, frozen)
            if await asyncio.to_thread(unsaved_work.merged_tip, task, Refs(user)):
                task.merged, task.conflicts = task.is_all_on_branch, {}
            self._manager.record_merge(task, outcome)
            public = {key: outcome[key] for key in ("how", "checkout", "into", "head", "files")}
            return {**public, "notices": [*outcome["notices"], *notices], "task": task.public()}

    async def update_branch(self, name: str) -> _Notes:
        """Put a running task's commits on its branch. Return its record, and whether it has work besides."""
        async with self._manager.exclusive(name) as task:
            report = await live_branch.update(self._manager, task, self._database.frozen(task))
            return {**task.public(), "uncommitted": bool(report.left) if report else None}

    async def open(self, name: str) -> str:
        """Check the task's branch out in a worktree for the user, and return its path."""
        async with self._manager.exclusive(name) as task:
            user = publish_branch.user_repo_git(task, frozen := self._database.frozen(task))
            # The user's edits in that worktree may be what keeps the branch from moving.
            with contextlib.suppress(*[AgentGuardError] if os.path.isdir(task.opened) else []):
                await live_branch.update(self._manager, task, frozen)
            async with receive.branch_lock(task):
                await asyncio.to_thread(publish_branch.branch_tip, task, user)
                if await asyncio.to_thread(_hold_what_is_newly_protected, task, frozen, user):
                    self._database.save(task)
                return await asyncio.to_thread(branch.open_worktree, user, task.branch_name, task.opened)


def _commits(task: Task, frozen: TaskConfig) -> list[dict[str, str]]:
    """List the task's own commits that have passed the gate, the newest first. There are none without a repository."""
    if not task.tip:
        return []
    try:
        user = publish_branch.user_repo_git(task, frozen)
    except AgentGuardError:
        return []
    form = ("--no-show-signature", "--ignore-missing", f"-n{_MAX_COMMITS}", f"--format=%H %<({_MAX_SUBJECT},trunc)%s")
    beneath = [f"^{oid}" for oid in (task.base, *task.gate_state.trusted) if oid]
    listed = user.attempt("log", *form, "--stdin", stdin="\n".join([task.tip, *beneath, ""]).encode()).stdout
    rows = (line.decode(errors="replace").partition(" ") for line in listed.split(b"\n") if line)
    return [{"commit": commit, "subject": subject.strip()} for commit, _, subject in rows]


def _hold_what_is_newly_protected(task: Task, frozen: TaskConfig, user: Git) -> bool:
    """Pass the work through the gate again if the user's set-up now leads into it, since a checkout runs filters."""
    gate_state = task.gate_state
    assert gate_state.exported and gate_state.vetted
    with worker_for(task, frozen) as worker:
        gate = gate_of(task, frozen, user, worker)
        if held := gate.call(messages.WouldHold(gate_state.vetted, gate.rules), messages.Reasons):
            publish_branch.publish_through(gate, task, gate_state.exported)
        else:
            store = publish_branch.vetted_store_of(task, user, worker)
            recheck.check_tip(store.git, gate_state.vetted, gate.rules, worker.raise_if_ended)
    return bool(held)


def _diff_of_tip(
    task: Task, frozen: TaskConfig, tip: str | None, pack: str | None, out: IO[bytes], stat: bool, context: int
) -> _Notes:
    """Write the diff of work that is not on the branch. It is in `pack`, or else in the quarantine."""
    if not tip:
        return {"held": {}, "flagged": {}}
    with worker_for(task, frozen) as worker:
        if pack:
            Quarantine(os.path.dirname(pack)).receive(worker, pack, tip)
        verdict = gate_of(task, frozen, publish_branch.user_repo_git(task, frozen), worker).check(tip)
        worker.call(messages.Diff(verdict.start, tip, [*verdict.held, *verdict.flagged], stat, context), None, out=out)
    return {"held": verdict.held, "flagged": verdict.flagged}
