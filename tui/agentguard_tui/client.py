"""An asyncio client of the control socket. Failures raise AgentGuardError."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any

from agentguard.client import connection, daemon_control
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard_tui.formatting import Record

MAX_TEXT_BYTES = 4 * 1024 * 1024


class DaemonRequest:
    """One request's connection to the daemon."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def frame(self) -> tuple[int, bytes]:
        try:
            kind, length = frames.HEADER.unpack(await self._reader.readexactly(frames.HEADER.size))
            return kind, await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, OSError):
            raise connection.daemon_gone() from None

    async def answer(self) -> Record:
        return connection.checked((await self.frame())[1])

    async def events(self) -> AsyncIterator[Record]:
        while (event := await self.answer())["event"] != "result":
            yield event
            await asyncio.sleep(0)  # a flood must leave the keyboard its turn

    def send_message(self, **fields: object) -> None:
        self._writer.write(frames.message(fields))


def _begin(operation: str, start: bool, fields: dict[str, object]) -> socket.socket:
    try:
        if not (link := (connection.begin if start else daemon_control.look)(operation, **fields)):
            raise AgentGuardError("the daemon is not running.", "Press ctrl+r to start it.")
        # A socket object is closed even if the caller has stopped waiting.
        return socket.socket(fileno=link.fd)
    except OSError as error:
        raise AgentGuardError(f"cannot reach the daemon: {error.strerror}.", "Run `agentguard doctor`.") from None


@contextlib.asynccontextmanager
async def request(operation: str, *, start: bool = False, **fields: object) -> AsyncIterator[DaemonRequest]:
    """Send a request, and yield its connection.

    Only a user's action may `start` a daemon, so that watching does not undo `daemon stop`.
    """
    reader, writer = await asyncio.open_unix_connection(sock=await asyncio.to_thread(_begin, operation, start, fields))
    try:
        yield DaemonRequest(reader, writer)
    finally:
        writer.close()


async def ask(operation: str, *, start: bool = True, **fields: object) -> Any:
    async with request(operation, start=start, **fields) as asked:
        return (await asked.answer())["value"]


async def read(operation: str, **fields: object) -> tuple[Record, str, bool]:
    """Request a text such as a diff. Return its notes, the text, and whether the text is complete."""
    async with request(operation, start=False, **fields) as asked:
        notes, text = await asked.answer(), bytearray()
        while len(text) <= MAX_TEXT_BYTES:
            kind, payload = await asked.frame()
            if kind == frames.MESSAGE:
                connection.checked(payload)
                break
            text += payload
        return notes, text.decode(errors="backslashreplace"), len(text) <= MAX_TEXT_BYTES


async def launch(operation: str, wanted: Record, size: tuple[int, int], **fields: object) -> Record:
    """Run, resume or fork a task in the background, on a terminal of `size` (columns, rows), and return it."""
    caller = connection.caller()
    caller["env"].setdefault("TERM", "xterm-256color")
    async with request(operation, start=True, request=caller | wanted, **fields) as asked:
        await asked.answer()
        terminal = {"columns": size[0], "rows": size[1], "streams": [0, 1, 2], "raw": True}
        asked.send_message(op="go", detach=True, remove=False, joined=True, terminal=terminal)
        task: Record = (await asked.answer())["value"]
        return task
