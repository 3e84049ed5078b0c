"""Exports a task's work from a sandbox: its own if that still answers, else a fresh one."""

import asyncio
import contextlib
import hashlib
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from agentguard.daemon.export import held_memory, publish_branch
from agentguard.daemon.planning.sandbox_request import bare_sandbox, describe_workspace, mount_request
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.lifecycle import Event
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.gate.quarantine import MAX_EXPORT_BYTES
from agentguard.protocol import frames, guest_messages
from agentguard.protocol.channel import Channel, ChannelClosedError, Frames
from agentguard.sandbox.base import Backend
from agentguard.util import timeouts

GUEST_SECONDS = timeouts.scaled(600)
MAX_LARGE_FILES = 100_000

_log = logging.getLogger(__name__)
_branch_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


def branch_lock(task: Task) -> asyncio.Lock:
    """Return the lock that keeps a task's last export from moving its branch under a request that began as it ran."""
    return _branch_locks.setdefault(task.directory, asyncio.Lock())


class Exporter(Protocol):
    """A sandbox whose guest is idle."""

    channel: Channel

    async def destroy(self) -> None: ...


def request(task: Task, frozen: TaskConfig, home: str, *, running: bool) -> dict[str, Any]:
    """Build the guest's `export` request."""
    time = int((task.ended or task.created).timestamp())
    return {"op": "export", "workspace": describe_workspace(task, frozen, home), "time": time, "running": running}


async def export(task: Task, database: Database, backend: Backend, live: tuple[Exporter, str] | None) -> None:
    """Export a task's work, and move it to FINISHED or FAILED. `live` is its sandbox, which is destroyed, and HOME."""
    pack = os.path.join(task.directory, "export.pack")
    early: publish_branch.GateSetup | None = None

    def set_up_gate() -> None:
        nonlocal early
        early = early or publish_branch.GateSetup(task, frozen)

    async def ask(sandbox: Exporter, home: str) -> guest_messages.Exported:
        sandbox.channel.send_message(request(task, frozen, home, running=False))
        report = await receive(sandbox.channel, pack, task.large_files, on_changed=set_up_gate)
        if frozen.policy.agent.memory:
            report.left += await held_memory.receive(sandbox.channel, task, frozen, home)
        return report

    try:
        frozen, task.gate_state.received = database.frozen(task), None
        if not task.keeps_work:
            if live:
                await live[0].destroy()
            database.advance(task, Event.EXPORTED)
            return
        report = None
        async with contextlib.AsyncExitStack() as stack:
            if live:
                try:
                    with contextlib.suppress(ChannelClosedError, TimeoutError):
                        report = await ask(*live)
                finally:  # the gate need not wait for the kernel to tear the sandbox down
                    stack.push_async_callback(asyncio.wait_for, asyncio.create_task(live[0].destroy()), None)
            if report is None:
                await stack.aclose()
                async with bare_sandbox(backend, mount_request(task, frozen)) as (fresh, mounts):
                    report = await ask(fresh, mounts.home)
            await take(task, frozen, pack, report, early)
    except Exception as error:
        if not isinstance(error, AgentGuardError | ChannelClosedError | OSError):
            _log.exception("the export of %s failed", task.name)
        fix = f" {error.fix.rstrip('.')}." if isinstance(error, AgentGuardError) and error.fix else ""
        task.error = (" ".join(str(error).split()).rstrip(".") or "it took too long") + "." + fix
        database.advance(task, Event.EXPORT_FAILED)
    else:
        task.error = None
        database.advance(task, Event.EXPORTED)
    finally:
        if early:
            early.worker.end("its job is over")
        with contextlib.suppress(OSError):
            os.unlink(pack)


async def take(
    task: Task,
    frozen: TaskConfig,
    pack: str,
    report: guest_messages.Exported,
    early: publish_branch.GateSetup | None = None,
) -> None:
    """Apply an export's report to the task, and publish its pack if there is any work."""
    task.left, task.unfinished = left_by(report), report.unfinished
    async with branch_lock(task):
        if report.tip and (report.tip != task.base or task.tip or task.gate_state.delivering):
            await asyncio.to_thread(publish_branch.receive, task, frozen, pack, report.tip, early)
    task.gate_state.needs_export = False


def left_by(report: guest_messages.Exported) -> list[str]:
    """List the work that an export could not carry, starting with any unfinished git operation."""
    if report.unfinished == "conflict":
        return ["an unresolved conflict", *report.left]
    return [f"an unfinished {report.unfinished}", *report.left] if report.unfinished else report.left


class _Incoming:
    """The file that an export's bytes are going to: first the pack, then each large file."""

    def __init__(self, pack: str, large_files: str, most: int) -> None:
        self._most = min(most, MAX_EXPORT_BYTES)
        self._pack = pack
        self._large_files = large_files
        self._fd: int | None = None
        self._hash: hashlib._Hash | None = None
        self._files = 0
        self._bytes = 0

    def begin(self, *, large: bool) -> None:
        self.finish()
        self._files += 1
        if self._files > MAX_LARGE_FILES:
            raise AgentGuardError(f"it has more than {MAX_LARGE_FILES} large files")
        if large:
            os.makedirs(self._large_files, exist_ok=True)
            self._hash = hashlib.sha256()
        path = os.path.join(self._large_files, "incoming") if large else self._pack
        self._fd = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o644)

    def write(self, data: bytes) -> None:
        self._bytes += len(data)
        if self._bytes > self._most:
            raise AgentGuardError(f"it is over the limit of {self._most >> 20} MiB")
        if self._fd is None:
            raise ChannelClosedError("the guest sent data out of turn")
        frames.write_all(self._fd, data)
        if self._hash:
            self._hash.update(data)

    def finish(self) -> None:
        """Close the current file.

        A large file is named by the hash of its content, never by what the guest calls it.
        """
        self.close()
        if digest := self._hash and self._hash.hexdigest():
            os.replace(os.path.join(self._large_files, "incoming"), os.path.join(self._large_files, digest))
        self._hash = None

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None


async def receive(
    guest: Frames,
    pack: str,
    large_files: str,
    most: int = MAX_EXPORT_BYTES,
    on_changed: Callable[[], None] = lambda: None,
) -> guest_messages.Exported:
    """Write a guest's export to `pack` and `large_files`, up to `most` bytes, and return its report."""
    with contextlib.closing(_Incoming(pack, large_files, most)) as incoming:
        incoming.begin(large=False)
        async with asyncio.timeout(GUEST_SECONDS):
            while True:
                kind, payload = await guest.receive()
                if kind == frames.PACK:
                    incoming.write(payload)
                elif isinstance(report := guest_messages.parse(payload), guest_messages.Exported):
                    incoming.finish()
                    return report
                elif isinstance(report, guest_messages.Changed):
                    on_changed()
                else:
                    incoming.begin(large=isinstance(report, guest_messages.LargeFile))
