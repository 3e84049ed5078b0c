"""Passes the system calls that a jail's monitor reports to an ExecPolicy, and gives the kernel its verdicts."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Awaitable

from agentguard.protocol.frames import BlockingChannel
from agentguard.sandbox.base import ExecEvent, ExecPolicy
from agentguard.sandbox.jail.child.seccomp_notify import FORBIDDEN, PROGRAM_HEADER, STARTED, answer, is_waiting
from agentguard.util.aio import run_until

_PAUSE_SECONDS = 0.01  # after a report that nothing waits for, so that a burst of programs wakes this process seldom


class SeccompNotifier:
    """The SyscallNotifier of a jail. It owns seccomp's `listener`, and the socket `events` from the monitor."""

    def __init__(self, listener: int, events: int) -> None:
        self.listener, self.events = listener, events
        self._channel = BlockingChannel(events)
        self._policy: ExecPolicy | None = None
        self._waiting: set[asyncio.Task[None]] = set()
        self._closed = self._is_reading = False
        os.set_blocking(events, False)

    def start(self, policy: ExecPolicy) -> None:
        self._policy = policy
        self._listen()

    def _listen(self) -> None:
        if not self._closed:
            asyncio.get_running_loop().add_reader(self.events, self._read_and_pause)

    def _read_and_pause(self) -> None:
        if STARTED in self._read():
            asyncio.get_running_loop().remove_reader(self.events)
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._listen)

    def flush(self) -> None:
        while self._policy and not self._closed and not self._is_reading and self._read():
            pass

    def close(self) -> None:
        self.flush()
        self._closed = True
        for job in self._waiting:
            job.cancel()
        asyncio.get_running_loop().remove_reader(self.events)
        os.close(self.events)
        os.close(self.listener)

    def _read(self) -> set[int]:
        """Handle the reports that have come, and return their kinds."""
        try:
            self._channel.fill()
        except BlockingIOError:
            return set()
        except EOFError:
            asyncio.get_running_loop().remove_reader(self.events)
            return set()
        kinds, self._is_reading = set(), True
        try:
            for kind, payload in self._channel.buffered():
                kinds.add(kind)
                self._handle(kind, payload)
        finally:
            self._is_reading = False
        return kinds

    def _handle(self, kind: int, payload: bytes) -> None:
        assert self._policy is not None
        if kind == FORBIDDEN:
            self._policy.forbidden(payload.decode())
            return
        identifier, whole = PROGRAM_HEADER.unpack_from(payload)
        path, *argv = os.fsdecode(payload[PROGRAM_HEADER.size :]).split("\0")
        if kind == STARTED:
            self._policy.may_start(ExecEvent(path, argv, whole))
        else:
            job = asyncio.create_task(self._decide(self._policy, identifier, ExecEvent(path, argv, whole)))
            self._waiting.add(job)
            job.add_done_callback(self._waiting.discard)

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
