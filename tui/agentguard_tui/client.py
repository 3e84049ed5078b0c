"""The TUI's requests to the daemon. Failures raise AgentGuardError."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from agentguard.client import aio, connection, daemon_control
from agentguard.client.connection import Connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard_tui.formatting import Record

MAX_TEXT_BYTES = 4 * 1024 * 1024

Begin = Callable[..., Connection | None]


class NoDaemonError(AgentGuardError):
    """No daemon runs, and the request was not to start one."""


def request(
    operation: str, begin: Begin = daemon_control.begin_if_running, /, **fields: object
) -> contextlib.AbstractAsyncContextManager[aio.AsyncConnection]:
    """Send a request by `begin`, and yield its connection.

    By default no daemon is started, so that watching does not undo `daemon stop`.
    """

    def send() -> Connection:
        if link := begin(operation, **fields):
            return link
        raise NoDaemonError("the daemon is not running.", "Press ctrl+r to start it.")

    return aio.request(send)


async def ask(operation: str, *, start: bool = True, **fields: object) -> Any:
    async with request(operation, connection.begin if start else daemon_control.begin_if_running, **fields) as asked:
        return (await asked.answer())["value"]


async def read(operation: str, **fields: object) -> tuple[Record, str, bool]:
    """Request a text such as a diff. Return its notes, the text, and whether the text is complete."""
    async with request(operation, **fields) as asked:
        notes, text = await asked.answer(), await asked.data(MAX_TEXT_BYTES)
        return notes, text.decode(errors="backslashreplace"), len(text) <= MAX_TEXT_BYTES


async def stream(operation: str, take: Callable[[bytes], None], **fields: object) -> Record:
    """Pass a request's data to `take` as it comes, and return its result."""
    async with request(operation, connection.begin, **fields) as asked:
        try:
            while (frame := await asked.receive())[0] != frames.MESSAGE:
                take(frame[1])
                await asyncio.sleep(0)  # a flood must leave the keys their turn
        except EOFError:
            raise connection.daemon_gone() from None
        result: Record = connection.checked(frame[1])["value"]
        return result


async def launch(operation: str, wanted: Record, size: tuple[int, int], **fields: object) -> Record:
    """Run, resume or fork a task in the background, on a terminal of `size` (columns, rows), and return it."""
    caller = connection.caller()
    caller["env"].setdefault("TERM", "xterm-256color")
    async with request(operation, connection.begin, request=caller | wanted, **fields) as asked:
        await asked.answer()
        terminal = {"columns": size[0], "rows": size[1], "streams": [0, 1, 2], "raw": True}
        await asked.send_message(op="go", detach=True, remove=False, joined=True, terminal=terminal)
        task: Record = (await asked.answer())["value"]
        return task
