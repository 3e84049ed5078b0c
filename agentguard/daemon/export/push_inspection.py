"""Checks a task's pushes with the gate, by the same rules as its export."""

import contextlib
import tempfile
from collections.abc import Sequence
from typing import IO

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import gate_of, worker_for
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.gate import worker_messages as messages
from agentguard.gate.session import Gate
from agentguard.gate.worker_client import Worker
from agentguard.git.command import run_cancellable
from agentguard.git.mirror import history_refs
from agentguard.policy.pushes import MAX_SUBJECTS, Change, Update
from agentguard.proxy.git_push import PushFindings, Remote
from agentguard.proxy.pktline import ZERO, RefCommand
from agentguard.terminal.ansi import visible

_MAX_BRANCHES = 2000
_MAX_HAVES = 256
_MAX_HELD = 1000
_MAX_SUBJECTS_IN_ALL = 200


async def inspect(
    task: Task, frozen: TaskConfig, body: IO[bytes], start: int, commands: Sequence[RefCommand], remote: Remote
) -> PushFindings:
    """Return a push's ref updates and held paths. Its pack starts at the offset `start` of `body`."""
    with worker_for(task, frozen) as worker:
        gate = await run_cancellable(lambda: gate_of(task, frozen, publish_branch.user_repo_git(task, frozen), worker))
        alone = None
        with contextlib.suppress(AgentGuardError):
            if not (alone := await run_cancellable(lambda: _judge(gate, task, body, start, commands, {}))).held:
                return alone
        worker.raise_if_ended()
        # It may build on commits that the task has fetched, which only the remote can vouch for.
        try:
            tips = await _catch_up(task, worker, remote)
        except OSError:
            if alone:
                return alone
            raise AgentGuardError("it needs objects that the remote repository does not give") from None
        return await run_cancellable(lambda: _judge(gate, task, body, start, commands, tips))


async def _catch_up(task: Task, worker: Worker, remote: Remote) -> dict[str, str]:
    """Fetch the remote's tips that the worker lacks, and return all its tips by ref."""
    tips = await remote.tips()
    asked = list(tips.values())[:_MAX_BRANCHES]
    if wants := set(asked) & await run_cancellable(lambda: worker.call(messages.Missing(asked), set[messages.Oid])):
        with tempfile.TemporaryFile(dir=task.directory) as answer:
            start = await remote.download(wants, _haves(task), answer)
            try:
                # There is no strict check: old history often fails it, and none of this is passed on.
                await run_cancellable(lambda: worker.index_copy(answer, start, strict=False))
            except AgentGuardError:
                worker.raise_if_ended()
                raise AgentGuardError("what the remote repository has cannot be read") from None
    return tips


def _haves(task: Task) -> list[str]:
    """List the commits to send as `have` lines in a fetch, those of remote-tracking refs first."""
    refs = history_refs(task.history)
    remote_first = sorted(refs, key=lambda ref: not ref.startswith("refs/remotes/"))
    return list(dict.fromkeys(refs[ref] for ref in remote_first))[:_MAX_HAVES]


def _judge(
    gate: Gate, task: Task, body: IO[bytes], start: int, commands: Sequence[RefCommand], tips: dict[str, str]
) -> PushFindings:
    """Check each ref update. Of the remote's `tips`, only the default branch and the ref pushed to are trusted."""
    gate.worker.index_copy(body, start, strict=True)
    found = PushFindings([], {})
    published = [oid for ref, oid in history_refs(task.history).items() if ref.startswith("refs/remotes/")][:_MAX_HAVES]
    for ref, old, new in commands:
        accepted = [tips[name] for name in ("HEAD", ref) if name in tips]
        request = messages.CheckPush(None if old == ZERO else old, None if new == ZERO else new, accepted, gate.rules)
        change, held = gate.call(request, tuple[Change, messages.Reasons])
        if not request.old or not request.new:
            change = "create" if request.new else "delete"
        elif change != "update" or ref.startswith("refs/tags/"):
            change = "overwrite"
        subjects = []
        if request.new and sum(len(one.subjects) for one in found.updates) <= _MAX_SUBJECTS_IN_ALL:
            listing = messages.ListSubjects(new, [old, *accepted, *published], MAX_SUBJECTS + 1)
            subjects = gate.worker.call(listing, list[messages.Text])[: listing.most]
        found.updates.append(Update(ref, old, new, change, tuple(map(visible, subjects))))
        if len(found.held) < _MAX_HELD:
            found.held.update(held)
    return found
