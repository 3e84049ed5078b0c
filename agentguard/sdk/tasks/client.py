"""The blocking task client."""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Concatenate, ParamSpec, TypeVar

from agentguard.client import connection, daemon_control
from agentguard.client.connection import Connection
from agentguard.errors import AgentGuardError
from agentguard.sdk.calls import StrPath
from agentguard.sdk.tasks.operations import Operations
from agentguard.sdk.tasks.requests import MAX_LOSSES, EventDecoder, Exchange, Request, daemon_lost, task_error
from agentguard.sdk.tasks.results import TaskEvent

_P = ParamSpec("_P")
_T = TypeVar("_T")


def begin(request: Request, losses: int) -> Connection:
    """Send a request. After a lost connection, send it only to a daemon that has taken over."""
    if losses and (not request.follows or losses > MAX_LOSSES):
        raise daemon_lost()
    try:
        link = (daemon_control.begin_again if losses else connection.begin)(request.operation, **request.fields())
    except (AgentGuardError, OSError) as failure:
        raise task_error(failure) from None
    if not link:
        raise daemon_lost()
    return link


def _carry_out(request: Request) -> None:
    losses = 0
    while not request.done:
        with contextlib.closing(begin(request, losses)) as link, contextlib.suppress(EOFError):
            while not request.done:
                if reply := request.on_frame(*link.receive()):
                    link.write(reply)
        losses += 1


def _blocking(
    method: Callable[Concatenate[Operations, _P], Exchange[_T]],
) -> Callable[Concatenate["TaskClient", _P], _T]:
    @functools.wraps(method)
    def call(client: "TaskClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        exchange = method(client._operations, *args, **kwargs)
        try:
            while True:
                _carry_out(next(exchange))
        except StopIteration as end:
            result: _T = end.value
            return result

    return call


class TaskClient:
    """Starts and steers tasks of the checkout that `repo` is in. Threads may share it, and it needs no closing."""

    def __init__(self, repo: StrPath = ".") -> None:
        self._operations = Operations(repo)

    start = _blocking(Operations.start)
    agent_command = _blocking(Operations.agent_command)
    policy = _blocking(Operations.policy)
    resume = _blocking(Operations.resume)
    send = _blocking(Operations.send)
    wait = _blocking(Operations.wait)
    get = _blocking(Operations.get)
    names = _blocking(Operations.names)
    tasks = _blocking(Operations.tasks)
    output = _blocking(Operations.output)
    diff = _blocking(Operations.diff)
    files = _blocking(Operations.files)
    check = _blocking(Operations.check)
    preview = _blocking(Operations.preview)
    merge = _blocking(Operations.merge)
    sync = _blocking(Operations.sync)
    cost = _blocking(Operations.cost)
    stop = _blocking(Operations.stop)
    remove = _blocking(Operations.remove)

    def events(self, *names: str) -> Generator[TaskEvent, None, None]:
        """Yield the present state of these tasks, or of all, and then each change. It goes on through a restart."""
        decoder, losses = EventDecoder(frozenset(names)), 0
        while True:
            with contextlib.closing(begin(Request("watch"), losses)) as link, contextlib.suppress(EOFError):
                while True:
                    yield from decoder.events(link.receive()[1])
                    losses = 0
            losses += 1

    def reconnect(self) -> None:
        """After a DaemonLostError, wait for the daemon that takes over. Raise that again if it was stopped for good."""
        begin(Request("status"), losses=1).close()
