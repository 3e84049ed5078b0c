"""Checks a task's pushes with the gate, by the same rules as its export."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import gate_rules_of
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.gate.quarantine import Quarantine
from agentguard.git.command import run_cancellable
from agentguard.policy.pushes import Update
from agentguard.proxy.git_push import PushFindings, Remote
from agentguard.proxy.pktline import ZERO, RefCommand

if TYPE_CHECKING:
    from agentguard.gate.push_check import PushCheck

_MAX_BRANCHES = 2000


async def inspect(
    task: Task, frozen: TaskConfig, body: IO[bytes], start: int, commands: Sequence[RefCommand], remote: Remote
) -> PushFindings:
    """Return a push's ref updates and held paths. Its pack starts at the offset `start` of `body`."""
    directory = tempfile.mkdtemp(prefix="scratch.", dir=task.directory)
    try:
        pushed = await run_cancellable(lambda: _scratch(task, frozen, directory))
        alone = None
        with contextlib.suppress(AgentGuardError):
            if not (alone := await run_cancellable(lambda: _judge(pushed, body, start, commands, {}))).held:
                return alone
        # It may build on commits that the task has fetched, which only the remote can vouch for.
        try:
            tips = await _catch_up(pushed, remote, directory)
        except OSError:
            if alone:
                return alone
            raise AgentGuardError("it needs objects that the remote repository does not give") from None
        return await run_cancellable(lambda: _judge(pushed, body, start, commands, tips))
    finally:
        await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)


def _scratch(task: Task, frozen: TaskConfig, directory: str) -> "PushCheck":
    from agentguard.gate.push_check import PushCheck

    user = publish_branch.user_repo_git(task, frozen)
    return PushCheck(Quarantine(user, directory, task.history), gate_rules_of(task, frozen, user))


async def _catch_up(pushed: "PushCheck", remote: Remote, directory: str) -> dict[str, str]:
    """Fetch the remote's tips that are missing here, and return all its tips by ref."""
    tips = await remote.tips()
    if wants := await run_cancellable(lambda: pushed.lacks(list(tips.values())[:_MAX_BRANCHES])):
        with tempfile.TemporaryFile(dir=directory) as answer:
            start = await remote.download(wants, await run_cancellable(pushed.haves), answer)
            await run_cancellable(lambda: pushed.learn(answer, start))
    return tips


def _judge(
    pushed: "PushCheck", body: IO[bytes], start: int, commands: Sequence[RefCommand], tips: dict[str, str]
) -> PushFindings:
    """Check each ref update. Of the remote's `tips`, only the default branch and the ref pushed to are trusted."""
    pushed.take(body, start)
    found = PushFindings([], {})
    for ref, old, new in commands:
        change = pushed.change(None if old == ZERO else old, None if new == ZERO else new)
        if change == "update" and ref.startswith("refs/tags/"):
            change = "overwrite"
        found.updates.append(Update(ref, old, new, change))
        if new != ZERO:
            found.held.update(pushed.held(new, [tips[name] for name in ("HEAD", ref) if name in tips]))
    return found
