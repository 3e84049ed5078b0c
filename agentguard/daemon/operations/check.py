"""Implements `check`: runs a command on the result of a merge, as a task of its own that keeps nothing."""

import asyncio
import dataclasses
import os
import shlex
import shutil
import tempfile
from typing import IO, Any

from agentguard.agents import launchers
from agentguard.daemon.export import merging
from agentguard.daemon.operations import fix_prompts, live_branch
from agentguard.daemon.operations.checkpoints import FOLDER_PREFIX
from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.operations.temporary_task import TemporaryTask
from agentguard.daemon.runners.startup import Startup
from agentguard.daemon.state.task import CheckResult, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.gate.branch import short_name
from agentguard.git import lfs
from agentguard.policy import repo_trust
from agentguard.policy.load import load
from agentguard.protocol import control, review_requests
from agentguard.protocol.channel import Channel

_TAIL_BYTES = 6000

_Fields = dict[str, Any]


async def preview(manager: TaskManager, request: review_requests.PreviewMerge) -> _Fields:
    """Return the paths in which a merge would conflict, with a prompt that has the agent resolve them."""
    async with live_branch.whole_work(manager, request.name, request.caller) as (task, frozen, _):
        return _outcome(task, await asyncio.to_thread(merging.preview, task, frozen, request.caller, request.onto))


def _outcome(task: Task, merge: merging.Preview) -> _Fields:
    into = short_name(merge.target.base_ref)
    fields: _Fields = {
        "name": task.name,
        "commit": merge.tip,
        "into": into,
        "head": merge.head,
        "conflicts": merge.conflicts,
    }
    fields |= {"tree": merge.work and merge.work.tree}
    if merge.work:
        return fields | {"summary": f"{task.name} merges cleanly into {into}.", "prompt": None}
    return fields | fix_prompts.for_conflict(task.name, into, merge.conflicts)


async def check(
    manager: TaskManager, cleanup: Cleanup, client: Channel | None, request: review_requests.Check
) -> _Fields:
    """Check a task, record the result in it, and return the outcome. A client gets the output as it comes."""
    with tempfile.TemporaryFile(dir=manager.data_dir, buffering=0) as pack:
        async with live_branch.whole_work(manager, request.name, request.caller) as (task, frozen, notices):
            merge = await asyncio.to_thread(merging.preview, task, frozen, request.caller, request.onto, pack)
        start = _start_request(task, frozen, request, merge)
        command = shlex.join(request.argv) or await asyncio.to_thread(_configured, start, manager.database.trusted())
        start.argv = request.argv or ["/bin/sh", "-c", command]
        run = TemporaryTask(
            "the check", start, lambda startup: _supply_merge(startup, merge, pack), _TAIL_BYTES, client
        )
        status, output = await run.run(manager, cleanup) if merge.work else (None, "")
    outcome = _outcome(task, merge) | {"passed": status == 0, "command": command, "status": status, "output": output}
    into = short_name(merge.target.base_ref)
    if merge.work and status == 0:
        outcome["summary"] = f"{task.name} passes `{command}` when merged into {into}."
    elif merge.work:
        outcome |= fix_prompts.for_failure(task.name, into, command, status, output)
    async with manager.exclusive(task.name) as current:
        if current.directory == task.directory:
            current.check = CheckResult(status == 0, merge.tip, command)
            current.gate_state.checked = merge.work if status == 0 else None
            manager.database.save(current)
            manager.auditor.write(current, "check", command=command, tip=merge.tip, head=merge.head, status=status)
    return outcome | {"notices": notices}


def _start_request(
    task: Task, frozen: TaskConfig, request: review_requests.Check, merge: merging.Preview
) -> control.StartRequest:
    """Build the request for a check's sandbox, with the task's threat level and flags, but no published port."""
    return control.StartRequest(
        cwd=merge.target.root,
        env=request.caller.env,
        umask=request.caller.umask,
        argv=[],
        name=f"check-{os.urandom(3).hex()}",
        profile=None if task.profile == launchers.find(frozen.command).name else task.profile,
        title=f"Check of {task.name}",
        start=merge.head,
        policy=frozen.inherited_flags(),
    )


def _configured(start: control.StartRequest, trusted: set[tuple[str, str]]) -> str:
    """Return the `check` of the user's present policy. No file of the task's has a say in it."""
    loaded = load(start.env, start.cwd, "sh", start.profile, {}, trusted)
    if loaded.untrusted and "check" in loaded.untrusted.values:
        raise AgentGuardError(f"the check in {repo_trust.FILE} is not trusted yet.", "To review it: agentguard trust")
    if not (loaded.policy.check or "").strip():
        raise AgentGuardError(
            "there is no check to run.",
            f'Put check = "pytest -q" in {repo_trust.FILE} or your config, or: agentguard check TASK -- COMMAND',
        )
    return str(loaded.policy.check)


def _supply_merge(startup: Startup, merge: merging.Preview, pack: IO[bytes]) -> None:
    """Have the guest move its new worktree from HEAD to the merge's result, as it would to a checkpoint."""
    history, first, folder = startup.task.history, startup.launch.first, f"{FOLDER_PREFIX}merge"
    assert first is not None and merge.work is not None
    os.makedirs(os.path.join(history, folder))
    with open(os.path.join(history, folder, "pack"), "wb") as file:
        pack.seek(0)
        shutil.copyfileobj(pack, file)
    # The history is still empty, so the pointers are looked up in the user's repository.
    reader = dataclasses.replace(merge.target.git.own(merge.target.common_dir), directory=history)
    lfs.link_large_files(merge.target, reader, merge.tip)
    restore = {"operation": "sync", "tip": merge.commit, "head": merge.commit, "folder": folder}
    first.prepare.update(restore=restore, time=0)
