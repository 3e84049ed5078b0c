"""The task client for asyncio."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from agentguard.client.aio import AsyncConnection
from agentguard.sdk.calls import StrPath
from agentguard.sdk.tasks.client import begin
from agentguard.sdk.tasks.operations import Operations
from agentguard.sdk.tasks.requests import EventDecoder, Exchange, Request
from agentguard.sdk.tasks.results import TaskEvent

_P = ParamSpec("_P")
_T = TypeVar("_T")


async def _carry_out(request: Request) -> None:
    losses = 0
    while not request.done:
        with contextlib.closing(await asyncio.to_thread(begin, request, losses)) as link, contextlib.suppress(EOFError):
            stream = AsyncConnection(link)
            while not request.done:
                if reply := request.on_frame(*await stream.receive()):
                    await stream.write(reply)
        losses += 1


def _awaitable(
    method: Callable[Concatenate[Operations, _P], Exchange[_T]],
) -> Callable[Concatenate["AsyncTaskClient", _P], Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def call(client: "AsyncTaskClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        exchange = method(client._operations, *args, **kwargs)
        try:
            while True:
                await _carry_out(next(exchange))
        except StopIteration as end:
            result: _T = end.value
            return result

    return call


class AsyncTaskClient:
    """The asyncio form of `TaskClient`. Cancelling a call ends a wait or a check, and leaves the task running."""

    def __init__(self, repo: StrPath = ".") -> None:
        self._operations = Operations(repo)

    start = _awaitable(Operations.start)
    agent_command = _awaitable(Operations.agent_command)
    policy = _awaitable(Operations.policy)
    resume = _awaitable(Operations.resume)
    send = _awaitable(Operations.send)
    wait = _awaitable(Operations.wait)
    get = _awaitable(Operations.get)
    names = _awaitable(Operations.names)
    tasks = _awaitable(Operations.tasks)
    output = _awaitable(Operations.output)
    diff = _awaitable(Operations.diff)
    files = _awaitable(Operations.files)
    check = _awaitable(Operations.check)
    preview = _awaitable(Operations.preview)
    merge = _awaitable(Operations.merge)
    sync = _awaitable(Operations.sync)
    cost = _awaitable(Operations.cost)
    stop = _awaitable(Operations.stop)
    remove = _awaitable(Operations.remove)

    async def events(self, *names: str) -> AsyncGenerator[TaskEvent, None]:
        """Yield the present state of these tasks, or of all, and then each change. It goes on through a restart."""
        decoder, losses = EventDecoder(frozenset(names)), 0
        while True:
            link = await asyncio.to_thread(begin, Request("watch"), losses)
            with contextlib.closing(link), contextlib.suppress(EOFError):
                stream = AsyncConnection(link)
                while True:
                    for event in decoder.events((await stream.receive())[1]):
                        yield event
                    losses = 0
            losses += 1

    async def reconnect(self) -> None:
        """After a DaemonLostError, wait for the daemon that takes over. Raise that again if it was stopped for good."""
        (await asyncio.to_thread(begin, Request("status"), losses=1)).close()
