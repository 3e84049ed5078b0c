"""Passes the system calls that a jail's monitor reports to an ExecPolicy, and gives the kernel its verdicts."""

import asyncio
import contextlib
import errno
import json
import os
from collections.abc import Awaitable

from agentguard.protocol.frames import BlockingChannel
from agentguard.sandbox.base import ExecEvent, ExecPolicy
from agentguard.sandbox.jail.child.seccomp_notify import answer, is_waiting
from agentguard.util.aio import run_until


class SeccompNotifier:
    """The SyscallNotifier of a jail. It owns seccomp's `listener`, and the socket `events` from the monitor."""

    def __init__(self, listener: int, events: int) -> None:
        self.listener, self.events = listener, events
        self._channel = BlockingChannel(events)
        self._policy: ExecPolicy | None = None
        self._waiting: set[asyncio.Task[None]] = set()
        self._closed = False
        os.set_blocking(events, False)

    def start(self, policy: ExecPolicy) -> None:
        self._policy = policy
        asyncio.get_running_loop().add_reader(self.events, self._read)

    def flush(self) -> None:
        while self._policy and not self._closed and self._read():
            pass

    def close(self) -> None:
        self.flush()
        self._closed = True
        for job in self._waiting:
            job.cancel()
        asyncio.get_running_loop().remove_reader(self.events)
        os.close(self.events)
        os.close(self.listener)

    def _read(self) -> bool:
        """Handle the reports that have come, and return whether there were any."""
        assert self._policy is not None
        try:
            self._channel.fill()
        except BlockingIOError:
            return False
        except EOFError:
            asyncio.get_running_loop().remove_reader(self.events)
            return False
        for _, payload in self._channel.buffered():
            if "forbidden" in (report := json.loads(payload)):
                self._policy.forbidden(report["forbidden"])
            elif report["identifier"] is None:
                self._policy.may_start(ExecEvent(*report["program"]))
            else:
                job = asyncio.create_task(
                    self._decide(self._policy, report["identifier"], ExecEvent(*report["program"]))
                )
                self._waiting.add(job)
                job.add_done_callback(self._waiting.discard)
        return True

    async def _decide(self, policy: ExecPolicy, identifier: int, program: ExecEvent) -> None:
        allowed = False
        try:
            if isinstance(verdict := policy.may_start(program), bool):
                allowed = verdict
            else:
                with contextlib.suppress(ProcessLookupError):
                    allowed = await run_until(_awaited(verdict), self._caller_gone(identifier), ProcessLookupError())
        finally:
            if not self._closed:
                answer(self.listener, identifier, 0 if allowed else errno.EPERM)

    async def _caller_gone(self, identifier: int) -> None:
        while not self._closed and is_waiting(self.listener, identifier):
            await asyncio.sleep(0.5)


async def _awaited(verdict: Awaitable[bool]) -> bool:
    return await verdict
