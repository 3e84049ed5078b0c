"""Measures a gVisor sandbox's usage. The host sees its CPU time and memory, but only gVisor knows its processes."""

import asyncio
import contextlib
from typing import Annotated

import msgspec

from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.base import Meter
from agentguard.sandbox.spec import Usage
from agentguard.sandbox.transport import host_end
from agentguard.sandbox.transport.supervisor_client import SupervisorClient
from agentguard.util import timeouts

_ASKED_KILLS = 10  # in a row. If the sandbox is still over its limit then, gVisor itself is killed.
_KILL_SECONDS = timeouts.scaled(2)
_OWN_THREADS = 2  # the transport and the supervisor, which gVisor counts as the same user as the command


class Killed(host_end.Message):
    """The supervisor's answer to `end_largest`: the name of the process that it killed."""

    name: Annotated[str, msgspec.Meta(max_length=64)] | None


class GvisorMeter:
    """A Meter that combines the figures of runsc's jail with the supervisor's."""

    def __init__(self, outside: Meter, supervisor: SupervisorClient, memory: int | None) -> None:
        self.hard = outside.hard | {"pids", "open_files"}
        self._outside, self._supervisor, self._memory = outside, supervisor, memory
        self._asked = 0

    async def usage(self) -> Usage:
        inside = await self._supervisor.usage()
        usage = await self._outside.usage()
        if not self._memory or usage.memory <= self._memory:
            self._asked = 0
        return usage._replace(processes=inside.processes, open_files=inside.open_files, own_threads=_OWN_THREADS)

    async def unlinked_bytes(self) -> int | None:
        return await self._outside.unlinked_bytes()

    async def end_largest(self) -> str | None:
        self._asked += 1
        if self._asked <= _ASKED_KILLS:
            with contextlib.suppress(ChannelClosedError, TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    return (await self._supervisor.ask(Killed, op="end_largest")).name
        return await self._outside.end_largest() and "gVisor"
