"""Answers the messages that the daemon may send at any time while a command runs."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from agentguard.protocol import runner as messages
from agentguard.protocol.channel import Channel, ChannelClosedError, Frames
from agentguard.protocol.link import Descriptors, Message
from agentguard.runner.activity import ActivityMonitor
from agentguard.runner.clients import Clients
from agentguard.runner.command import Command
from agentguard.runner.limit_enforcer import LimitEnforcer
from agentguard.runner.network import TaskNetwork
from agentguard.runner.runtime_policy import RuntimePolicy
from agentguard.sandbox.base import GUEST_FRAME_LIMIT
from agentguard.util.aio import run_until


@dataclass
class RequestHandler:
    """Passes each message to the part of the runner that it is for."""

    command: Command
    clients: Clients
    network: TaskNetwork
    policy: RuntimePolicy
    limits: LimitEnforcer
    activity: ActivityMonitor
    _jobs: set[asyncio.Task[None]] = field(default_factory=set)

    def __call__(self, message: Message, fds: Descriptors) -> object:
        match message:
            case messages.Stop():
                self.command.stop(message.why)
            case messages.Grant():
                self.policy.widen(message)
            case messages.RaiseAlert():
                self.command.reporter.alerts.add(message.kind, message.subject, message.detail)
            case messages.Waiting():
                self.clients.set_waiting(message.waiting, ring=message.ring)
            case messages.Attach():
                self._start(self.clients.attach(message, fds["client"]))
            case messages.ServeExec():
                self._start(self.clients.serve_exec(message, fds["client"]))
            case messages.WatchScreen():
                self._start(self.clients.watch_screen(message, fds["client"]))
            case messages.GuestRequest():
                self._start(self._ask_guest(message, fds["stream"]))
            case messages.Publish():
                return self.network.publish(message.ports, remove=message.remove)
            case messages.TypePrompt():
                return self.activity.type_prompt(message)
            case messages.TakeSample():
                return self._sample(fresh=message.fresh)
            case messages.ListRemoteTips():
                return self.network.pushes.tips(message)
            case messages.FetchFromRemote():
                return self.network.pushes.fetch(message, fds["out"])
        return None

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(job := asyncio.create_task(work))
        job.add_done_callback(self._jobs.discard)

    async def _sample(self, *, fresh: bool) -> messages.Sample:
        usage = await self.command.sandbox.meter.usage() if fresh else self.limits.usage
        traffic, output = self.network.traffic, self.command.output_frames
        return messages.Sample(
            usage.cpu_seconds,
            usage.memory,
            usage.processes,
            traffic.sent,
            traffic.received,
            output,
            self.command.ending,
        )

    async def _ask_guest(self, request: messages.GuestRequest, fd: int) -> None:
        with socket.socket(fileno=fd) as daemon, contextlib.suppress(ChannelClosedError, TimeoutError):
            if request.changed:
                await self.command.sandbox.refresh(request.changed)
            self.command.exec_streams.relay_request(request.request, daemon.dup())


async def _relay(source: Frames, sink: Channel) -> None:
    while True:
        sink.send(*await source.receive())
        with contextlib.suppress(ChannelClosedError):
            await sink.drain()


async def relay_export(guest: Channel, fd: int) -> None:
    """Relay between the daemon's socket `fd` and the guest, until either closes."""
    daemon = await Channel.open(fd, limit=16 * GUEST_FRAME_LIMIT)
    with contextlib.closing(daemon), contextlib.suppress(ChannelClosedError):
        await run_until(_relay(daemon, guest), _relay(guest, daemon), ChannelClosedError())
