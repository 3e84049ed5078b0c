"""Implements `checkpoints`, `rewind` and `fork`. Restored content counts as the task's work, and passes the gate."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import IO, Any

import msgspec

from agentguard.daemon.export import publish_branch, receive, worker_pool
from agentguard.daemon.export.gate_rules import gate_of
from agentguard.daemon.operations import guest_client, relocation
from agentguard.daemon.operations.guest_client import Ask, guest_of
from agentguard.daemon.planning.fork_request import ForkRequest
from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.runners.startup import Startup
from agentguard.daemon.state.disk import RESERVE_BYTES
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task, now
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.gate import worker_messages as messages
from agentguard.gate.checkpoint_store import Cause, Checkpoint, CheckpointStore, tree
from agentguard.gate.quarantine import Quarantine
from agentguard.git.command import run_cancellable
from agentguard.git.mirror import link_or_copy
from agentguard.policy.values import size
from agentguard.protocol import guest_messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.control import StartRequest
from agentguard.sandbox.capabilities import CAPABILITIES

FOLDER_PREFIX = "checkpoint-"  # the start of a folder's name in a task's history
_MAX_LABEL = 200
_MAX_HELD = 100
_NEAR = 0.8

_Fields = dict[str, Any]


def checkpoint_store_of(task: Task) -> CheckpointStore:
    """Open a task's checkpoints, or raise AgentGuardError if it keeps no work."""
    if not task.keeps_work:
        fix = "Give the sandbox a repository." if task.scratch else "Use another profile."
        raise AgentGuardError(f"nothing of {task.name} is kept, so it has no checkpoints.", fix)
    return CheckpointStore(os.path.join(task.directory, "checkpoints"), task.base, task.created)


def _chosen(task: Task, timeline: CheckpointStore, number: int) -> Checkpoint:
    if found := timeline.find(number):
        return found
    why = "was dropped to make room" if 0 < number <= timeline.index.last else "does not exist"
    raise AgentGuardError(f"checkpoint {number} of {task.name} {why}.", f"See `agentguard checkpoints {task.name}`.")


def _public(timeline: CheckpointStore, checkpoint: Checkpoint) -> _Fields:
    fields: _Fields = msgspec.to_builtins(checkpoint)
    del fields["pack"]
    return fields | {"current": checkpoint.number == timeline.index.current}


@contextlib.contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (ChannelClosedError, TimeoutError) as error:
        raise guest_client.failure(what, error, fix) from None
    except AgentGuardError as failure:
        raise AgentGuardError(f"cannot {what}: {failure.message.rstrip('.')}.", failure.fix or fix) from None


class Checkpoints:
    """Lists, diffs, takes and restores the checkpoints of tasks."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._database = manager.database

    def listing(self, name: str) -> _Fields:
        timeline = checkpoint_store_of(self._manager.task(name))
        return {"checkpoints": [_public(timeline, one) for one in timeline.all], "problem": timeline.index.problem}

    async def diff(self, name: str, number: int, since: int | None, out: IO[bytes], *, stat: bool) -> _Fields:
        """Write the diff of a checkpoint against `since`, or else its parent. Return notes on it."""
        async with self._manager.exclusive(name) as task:
            timeline = checkpoint_store_of(task)
            one = _chosen(task, timeline, number)
            start = _chosen(task, timeline, one.parent if since is None else since)
            request = messages.Diff(tree(start), tree(one), list(one.held), stat)
            with worker_pool.current().worker(task, self._database.frozen(task), timeline.directory) as worker:
                await asyncio.to_thread(worker.call, request, None, out=out)
            return {"held": one.held, "flagged": {}, "left": one.left}

    async def take(self, name: str, label: str) -> _Fields:
        async with self._manager.exclusive(name) as task:
            timeline, frozen = checkpoint_store_of(task), self._database.frozen(task)
            last = timeline.index.last
            with _explained(f"take a checkpoint of {name}", "Try again."):
                async with guest_of(self._manager, task, frozen) as ask:
                    taken = await self._take(ask, task, frozen, timeline, "asked", label[:_MAX_LABEL])
            return _public(timeline, taken) | {"new": taken.number > last}

    async def take_automatically(self, runner: Runner) -> bool:
        """Take an automatic checkpoint, and return whether anything was new. A failure is noted in the index."""
        async with self._manager.exclusive(runner.task.name) as task:
            if runner.ending:
                return False
            timeline, frozen = checkpoint_store_of(task), self._database.frozen(task)
            last, problem = timeline.index.last, ""
            try:
                with _explained("take one", ""):
                    _require_room(runner)
                    async with guest_of(self._manager, task, frozen) as ask:
                        await self._take(ask, task, frozen, timeline, "auto", "")
            except AgentGuardError as failure:
                problem = f"{failure.message[:1000]} {failure.fix}".strip()
            timeline = checkpoint_store_of(task)
            if problem != timeline.index.problem and not runner.ending:
                timeline.index.problem = problem
                timeline.save()
            return timeline.index.last > last

    async def _take(
        self,
        ask: Ask,
        task: Task,
        frozen: TaskConfig,
        timeline: CheckpointStore,
        cause: Cause,
        label: str,
        spared: Collection[int] = (),
    ) -> Checkpoint:
        """Take a checkpoint and return it, or return the current one if nothing has changed since."""
        current, bounds = timeline.current, frozen.policy.checkpoints
        with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as directory:
            pack, most = os.path.join(directory, "export.pack"), size(bounds.disk)
            async with ask(op="checkpoint", time=_time(task), unless=current.tip, most=most) as frames:
                # Allow twice the limit, so that an honest guest refuses first, with an error that names the setting.
                report = await receive.receive(frames, pack, os.path.join(directory, "lfs"), 2 * most)
            if report.tip != current.tip:
                current = Checkpoint(number=0, time=now(), cause=cause, label=label, tip=report.tip, head=report.tip)
                current.left, current.unfinished, current.kept = report.left, report.unfinished, cause != "auto"
                await run_cancellable(lambda: _admit(task, frozen, timeline, current, pack, spared))
            elif cause == "auto":
                return current
            elif current.number:
                current.unfinished = report.unfinished
                current.label = label if cause == "asked" and label else current.label
                timeline.keep(current, bounds.keep)
                timeline.save()
        self._note(task, current)
        return current

    def _note(self, task: Task, current: Checkpoint) -> None:
        task.checkpoint = current.number
        self._database.save(task)

    async def rewind(self, name: str, number: int | None) -> _Fields:
        """Restore a task's worktree to a checkpoint. Without a number, undo the last rewind."""
        manager = self._manager
        async with manager.exclusive(name) as task:
            timeline, frozen = checkpoint_store_of(task), self._database.frozen(task)
            undo = number is None
            if (number := timeline.index.undo if undo else number) is None:
                raise AgentGuardError(f"{name} has not been rewound.", f"See `agentguard checkpoints {name}`.")
            target = _chosen(task, timeline, number)
            fix = f"Mend that and try again, or start a new task there: agentguard fork {name} {number}"
            try:
                with _explained(f"rewind {name}", fix):
                    async with guest_of(manager, task, frozen) as ask:
                        saved = await self._rewind(ask, task, frozen, timeline, target, undo=undo)
            finally:
                manager.export_if_needed(task)
        if task.state == State.FAILED:
            task = await manager.stop(name)  # what kept its work from coming out may be gone
        return {"to": number, "saved": saved, "task": task.public()}

    async def _rewind(
        self, ask: Ask, task: Task, frozen: TaskConfig, timeline: CheckpointStore, target: Checkpoint, *, undo: bool
    ) -> int:
        """Restore `target`, and return the number of the checkpoint for an undo, which is saved before a file
        changes.
        """
        index, label = timeline.index, f"before the rewind to {target.number}"
        spared = (target.number, *filter(None, [index.undo]))
        before = await self._take(ask, task, frozen, timeline, "rewind", label, spared)
        earlier = index.undo
        # An undo must not return to the half-restored state of an interrupted rewind.
        index.undo = saved = earlier if before.unfinished == "rewind" and earlier is not None else before.number
        timeline.save()
        task.gate_state.needs_export = task.state == State.FINISHED
        self._database.save(task)
        try:
            await self._restore(ask, task, frozen, timeline, target, before)
        except guest_messages.GuestRefusedError:
            index.undo, task.gate_state.needs_export = earlier, False
            timeline.save()
            self._database.save(task)
            raise
        index.current = target.number
        timeline.save()
        self._note(task, target)
        self._manager.auditor.write(task, "rewind", to=target.number, tip=target.tip, saved=saved, undo=undo)
        if task.state == State.FINISHED:
            await self._publish(ask, task, frozen)
        return saved

    async def _restore(
        self,
        ask: Ask,
        task: Task,
        frozen: TaskConfig,
        timeline: CheckpointStore,
        target: Checkpoint,
        before: Checkpoint,
    ) -> None:
        wanted = _wanted(target, before.tip)
        try:
            await asyncio.to_thread(timeline.copy_for_guest, target, os.path.join(task.history, wanted["folder"]))
            fields = {"restore": wanted, "time": _time(task), "umask": frozen.umask}
            async with ask(op="restore", changed=task.history, **fields) as frames:
                await guest_messages.expect(frames, guest_messages.Prepared)
        finally:
            for name in os.listdir(task.history):  # a fork's too
                if name.startswith(FOLDER_PREFIX):
                    self._manager.trash.put(os.path.join(task.history, name))

    async def _publish(self, ask: Ask, task: Task, frozen: TaskConfig) -> None:
        with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as directory:
            pack = os.path.join(directory, "export.pack")
            async with ask(op="export", time=_time(task)) as frames:
                report = await receive.receive(frames, pack, task.large_files)
            await receive.take(task, frozen, pack, report)
        self._database.save(task)

    async def fork(self, name: str, number: int | None, request: StartRequest) -> Startup:
        """Create a task from a checkpoint, or from the present state, for the caller to start."""
        manager = self._manager
        await relocation.follow(manager, name, request)
        async with manager.exclusive(name) as task:
            timeline, frozen = checkpoint_store_of(task), self._database.frozen(task)
            publish_branch.user_repo_git(task, frozen)  # raises if the repository is gone
            if number is None:
                with _explained(f"take a checkpoint of {name}", f"Name one: agentguard checkpoints {name}"):
                    async with guest_of(manager, task, frozen) as ask:
                        number = (await self._take(ask, task, frozen, timeline, "asked", "")).number
            source = _chosen(task, timeline, number)
            wanted = _wanted(source, task.base)
            startup = await manager.create(ForkRequest.of(request, task, frozen, number, wanted))

            def copy_history() -> None:
                history, ignore = startup.task.history, shutil.ignore_patterns(f"{FOLDER_PREFIX}*")
                shutil.copytree(task.history, history, ignore=ignore, copy_function=link_or_copy)
                timeline.copy_for_guest(source, os.path.join(history, wanted["folder"]))

            async with manager.starting(startup):
                await asyncio.to_thread(copy_history)
            manager.auditor.write(task, "fork", checkpoint=number, tip=source.tip, into=startup.task.name)
            return startup


def _require_room(runner: Runner) -> None:
    """Raise AgentGuardError if the disk is nearly full, or git could take the task over its memory or pids limit.

    A microVM's limits are not checked, since its figures are its VMM's.
    """
    usage, task = runner.last_sample, runner.task
    if shutil.disk_usage(task.directory).free < RESERVE_BYTES:
        raise AgentGuardError("the disk is nearly full.")
    for name, amount in {"memory": usage.memory, "pids": usage.processes}.items():
        if (
            CAPABILITIES[task.backend].measures_command
            and name in task.limits
            and amount > task.limits[name].value * _NEAR
        ):
            raise AgentGuardError(f"the task is near its limits.{name}.")


def _time(task: Task) -> int:
    """Return the date for the commit of uncommitted work. It is fixed, so that the same work has the same tip."""
    return int(task.created.timestamp())


def _wanted(checkpoint: Checkpoint, expected: str | None) -> _Fields:
    folder = FOLDER_PREFIX + os.urandom(4).hex()
    state = {"tip": checkpoint.tip, "head": checkpoint.head, "unfinished": checkpoint.unfinished}
    return {"operation": "rewind", **state, "expected": expected, "folder": folder}


def _admit(
    task: Task, frozen: TaskConfig, timeline: CheckpointStore, new: Checkpoint, pack: str, spared: Collection[int]
) -> None:
    """Check a checkpoint's pack and store it. It is checked apart from the others, so that it needs none of them."""
    checked, bounds = Quarantine(os.path.dirname(pack)), frozen.policy.checkpoints
    with worker_pool.current().worker(task, frozen) as worker:
        if new.tip:
            checked.receive(worker, pack, new.tip)
            worker.show(task.quarantine, task.vetted_store)
            verdict = gate_of(task, frozen, publish_branch.user_repo_git(task, frozen), worker).check(new.tip)
            new.held = dict(list(verdict.held.items())[:_MAX_HELD])
            commit = worker.call(messages.Summarize(new.tip), messages.CommitSummary)
            if commit.is_leftover and commit.time == str(_time(task)) and new.tip != task.base:
                new.head = next(iter(commit.parents), None)
        timeline.add(new, checked, worker, bounds.keep, size(bounds.disk), spared)
