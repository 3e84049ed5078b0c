"""Where the proxy meets the gate: what a task pushes is judged as its export is."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING

from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import terms_of
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import Frozen
from agentguard.errors import Failure
from agentguard.gate.quarantine import Store
from agentguard.git.command import leashed
from agentguard.policy.pushes import Update
from agentguard.proxy.git_push import Findings, Remote
from agentguard.proxy.pktline import ZERO, Command

if TYPE_CHECKING:
    from agentguard.gate.push_check import Pushed

_MAX_BRANCHES = 2000


async def inspect(
    task: Task, frozen: Frozen, body: IO[bytes], start: int, commands: Sequence[Command], remote: Remote
) -> Findings:
    directory = tempfile.mkdtemp(prefix="scratch.", dir=task.directory)
    try:
        pushed = await leashed(lambda: _bench(task, frozen, directory))
        alone = None
        with contextlib.suppress(Failure):
            if not (alone := await leashed(lambda: _judge(pushed, body, start, commands, {}))).held:
                return alone
        # It may build on commits that the task has fetched, which only the remote can vouch for.
        try:
            tips = await _catch_up(pushed, remote, directory)
        except OSError:
            if alone:
                return alone
            raise Failure("it needs objects that the remote repository does not give") from None
        return await leashed(lambda: _judge(pushed, body, start, commands, tips))
    finally:
        await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)


def _bench(task: Task, frozen: Frozen, directory: str) -> "Pushed":
    from agentguard.gate.push_check import Pushed

    user = publish_branch.user_of(task, frozen)
    return Pushed(Store(user, directory, task.history), terms_of(task, frozen, user))


async def _catch_up(pushed: "Pushed", remote: Remote, directory: str) -> dict[str, str]:
    tips = await remote.tips()
    if wants := await leashed(lambda: pushed.lacks(list(tips.values())[:_MAX_BRANCHES])):
        with tempfile.TemporaryFile(dir=directory) as answer:
            start = await remote.download(wants, await leashed(pushed.haves), answer)
            await leashed(lambda: pushed.learn(answer, start))
    return tips


def _judge(
    pushed: "Pushed", body: IO[bytes], start: int, commands: Sequence[Command], tips: dict[str, str]
) -> Findings:
    """Of the remote's `tips`, only its default branch and the very ref that is pushed to count as accepted."""
    pushed.take(body, start)
    found = Findings([], {})
    for ref, old, new in commands:
        change = pushed.change(None if old == ZERO else old, None if new == ZERO else new)
        if change == "update" and ref.startswith("refs/tags/"):
            change = "overwrite"
        found.updates.append(Update(ref, old, new, change))
        if new != ZERO:
            found.held.update(pushed.held(new, [tips[name] for name in ("HEAD", ref) if name in tips]))
    return found
