"""When a running task gets a checkpoint. Watched files say when its changes have settled; failing that, it
gets one now and then while it uses the processor. An idle task's sandbox is never disturbed."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from typing import Any

from agentguard.daemon.checkpoints import Checkpoints
from agentguard.daemon.files import Files
from agentguard.daemon.lifecycle import State
from agentguard.daemon.service import Service
from agentguard.daemon.session import Session
from agentguard.errors import Failure

_FIRST_SECONDS = 0.5  # a shorter task pays nothing
_QUIET_SECONDS = 1.5
_LONGEST_SECONDS = 30  # of changes that never settle
_TICK_SECONDS, _SLOWEST_SECONDS = 5, 60
_BUSY_SECONDS = 0.02  # of the processor in one tick: more than an idle gVisor or microVM takes
_REST = 10  # times as long as the last one took
_PATIENCE_SECONDS = 120  # other requests wait meanwhile
_NEAR = 0.8

_log = logging.getLogger(__name__)


class Settling:
    def __init__(self, service: Service, files: Files, checkpoints: Checkpoints) -> None:
        self._service, self._files, self._checkpoints = service, files, checkpoints
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._listening = contextlib.ExitStack()  # for as long as the daemon lives
        self._listening.enter_context(service.events.listening(self._on_event))

    def _on_event(self, event: dict[str, Any]) -> None:
        if event["event"] not in ("task", "removed"):
            return
        name = event.get("name") or event["task"]["name"]
        if event["event"] == "removed" or event["task"]["state"] != State.RUNNING:
            if job := self._jobs.pop(name, None):
                job.cancel()
        elif name not in self._jobs and (session := self._service.session(name)):
            self._jobs[name] = asyncio.create_task(self._follow(session))

    async def _follow(self, session: Session) -> None:
        if not (session.task.keeps_work and session.launch.frozen.policy.checkpoints.auto):
            return
        await asyncio.sleep(_FIRST_SECONDS)
        name, stirred = session.task.name, asyncio.Event()
        with self._files.subscribed(lambda _, changes: stirred.set(), name):
            if self._files.count(name):
                stirred.set()
            used, gap, due, owed = 0.0, _TICK_SECONDS, 0.0, False
            while True:
                if await _is_set(stirred, _TICK_SECONDS):
                    await _settled(stirred)
                    owed, due = True, 0.0
                before, used = used, await _processor_seconds(session)
                owed |= used - before >= _BUSY_SECONDS
                if not owed or time.monotonic() < due or _is_near_a_limit(session):
                    continue
                began = time.monotonic()
                gap = _TICK_SECONDS if await self._take(session) else min(2 * gap, _SLOWEST_SECONDS)
                used, due, owed = await _processor_seconds(session), began + gap, False
                await asyncio.sleep(_REST * (time.monotonic() - began))

    async def _take(self, session: Session) -> bool:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await self._checkpoints.take_automatically(session)
        except (Failure, OSError, sqlite3.OperationalError) as error:
            _log.warning("no checkpoint of %s: %r", session.task.name, error)
            return False


async def _is_set(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def _settled(stirred: asyncio.Event) -> None:
    deadline = time.monotonic() + _LONGEST_SECONDS
    while stirred.is_set() and time.monotonic() < deadline:
        stirred.clear()
        await _is_set(stirred, _QUIET_SECONDS)


async def _processor_seconds(session: Session) -> float:
    assert session.sandbox is not None
    return (await session.sandbox.meter.usage()).cpu_seconds


def _is_near_a_limit(session: Session) -> bool:
    """git's own memory and processes could take it over."""
    usage, limits = session.usage(), session.task.limits
    amounts = {"memory": usage.memory, "pids": usage.processes}
    return any(name in limits and amount > limits[name].value * _NEAR for name, amount in amounts.items())
