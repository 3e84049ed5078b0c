"""Sends requests to a running sandbox's supervisor, one at a time. No enforcement rests on its answers."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

import msgspec

from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.sandbox.spec import Usage
from agentguard.sandbox.transport import host_end
from agentguard.sandbox.transport.host_end import HostEnd
from agentguard.util import timeouts

_SAMPLE_SECONDS = timeouts.scaled(2)

_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class GuestUsage(host_end.Message, tag="used"):
    """The supervisor's report of resource usage."""

    microseconds: _Count = 0
    memory: _Count = 0
    processes: _Count = 0
    open_files: _Count = 0
    killed_for_memory: _Count = 0
    disk: _Count | None = None
    fills_the_disk: bool = False


class SupervisorClient:
    """Serializes the exchanges with one supervisor."""

    def __init__(self, relay: HostEnd) -> None:
        self._relay = relay
        self._talking = asyncio.Lock()
        self._sampling: asyncio.Task[None] | None = None
        self._usage = Usage()

    async def talk(self, conversation: Callable[[Channel], Coroutine[Any, Any, _T]]) -> _T:
        """Run one exchange with the supervisor.

        It finishes even if the caller is cancelled, to keep the channel in sync.
        """

        async def whole() -> _T:
            async with self._talking:
                return await conversation(self._relay.supervisor)

        job = asyncio.create_task(whole())
        job.add_done_callback(lambda _: job.cancelled() or job.exception())
        return await asyncio.shield(job)

    async def ask(self, answer: type[_T], **request: object) -> _T:
        """Send a request, and return its answer, which must be of type `answer`."""

        async def conversation(channel: Channel) -> _T:
            channel.send_message(request)
            return await host_end.expect(channel, answer)

        return await self.talk(conversation)

    async def usage(self) -> Usage:
        """Sample the sandbox's usage. Return the last figures if new ones are slow to come."""
        if not self._sampling or self._sampling.done():
            self._sampling = asyncio.create_task(self._sample())
        await asyncio.wait([self._sampling], timeout=_SAMPLE_SECONDS)
        return self._usage

    async def _sample(self) -> None:
        with contextlib.suppress(ChannelClosedError):
            used = await self.ask(GuestUsage, op="usage", time=time.time())
            self._usage = Usage(
                used.microseconds / 1e6, used.memory, used.processes, used.open_files, used.killed_for_memory
            )._replace(disk=used.disk, fills_the_disk=used.fills_the_disk)
