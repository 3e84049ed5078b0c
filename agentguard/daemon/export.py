"""Getting a task's work out: a pack from a sandbox, through the gate, onto the branch."""

import asyncio
import contextlib
import logging
import os

from agentguard import wire
from agentguard.backends.interface import Backend, Sandbox
from agentguard.backends.view.compose import View, compose
from agentguard.channel import ChannelClosed
from agentguard.daemon import reports
from agentguard.daemon.database import Database
from agentguard.daemon.launch import describe_workspace, sandbox_needs
from agentguard.daemon.lifecycle import Event
from agentguard.daemon.task import Frozen, Task
from agentguard.errors import Failure
from agentguard.workspace.repository import user_git
from agentguard.workspace.store import MAX_PACK_BYTES, Store

GUEST_SECONDS = 600

_log = logging.getLogger(__name__)


async def export(task: Task, database: Database, backend: Backend, live: tuple[Sandbox, View] | None) -> None:
    """Take a task that is exporting to its last state. `live` is its sandbox, if that still answers."""
    pack = os.path.join(task.directory, "export.pack")
    try:
        frozen = database.frozen(task)
        report = None
        if live:
            with contextlib.suppress(ChannelClosed, TimeoutError):
                report = await _receive(task, frozen, *live, pack)
        if report is None:
            view = await asyncio.to_thread(compose, sandbox_needs(task, frozen))
            report = await _receive(task, frozen, await backend.start(view.plan), view, pack)
        task.left = report.left
        if report.tip and report.tip != task.base:
            await asyncio.to_thread(_publish, task, frozen, pack, report.tip)
    except Exception as error:
        if not isinstance(error, Failure | ChannelClosed | OSError):
            _log.exception("the export of %s failed", task.name)
        fix = f". {error.fix}" if isinstance(error, Failure) and error.fix else ""
        task.error = (str(error).rstrip(".") or "it took too long") + fix
        database.advance(task, Event.EXPORT_FAILED)
    else:
        task.error = None
        database.advance(task, Event.EXPORTED)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(pack)


async def _receive(task: Task, frozen: Frozen, sandbox: Sandbox, view: View, pack: str) -> reports.Exported:
    """Ends the sandbox, whatever comes of it."""
    time = int((task.ended or task.created).timestamp())
    try:
        sandbox.channel.say({"op": "export", "workspace": describe_workspace(task, frozen, view), "time": time})
        with open(pack, "wb") as file:
            async with asyncio.timeout(GUEST_SECONDS):
                while True:
                    kind, payload = await sandbox.channel.receive()
                    if kind == wire.PACK:
                        if file.tell() + len(payload) > MAX_PACK_BYTES:
                            raise Failure(f"its pack is over the limit of {MAX_PACK_BYTES >> 30} GiB")
                        file.write(payload)
                    elif isinstance(report := reports.parse(payload), reports.Exported):
                        return report
                    else:
                        file.seek(0)
                        file.truncate()
    finally:
        await sandbox.destroy()


def _publish(task: Task, frozen: Frozen, pack: str, tip: str) -> None:
    from agentguard.workspace import gate  # libgit2 is slow to load, and many tasks change nothing

    user = user_git(frozen.env, task.repository, frozen.umask)
    store = Store(user, os.path.join(task.directory, "store"), task.history)
    store.receive(pack, tip)
    verdict = gate.vet(store.git, tip, task.base, frozen.upstream, frozen.protected)
    change = store.describe(verdict.tip, task.base)
    store.deliver(verdict.tip, task.branch_name, task.base)
    task.branch, task.tip = task.branch_name, verdict.tip
    task.held, task.held_reasons = list(verdict.held), verdict.held
    task.commits, task.files_changed = change.commits, change.files
    task.insertions, task.deletions = change.insertions, change.deletions
    task.left = list(dict.fromkeys([*task.left, *(f"nested repository {path}" for path in change.nested)]))
