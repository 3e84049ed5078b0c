"""The requests that read a task's output log, from a position that the client keeps."""

import asyncio
import contextlib
import re
from typing import Any

from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import InvalidArgumentError
from agentguard.protocol import frames, task_requests
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner.output_log import OutputReader, directory_in
from agentguard.util.aio import run_until

_PIECE_BYTES = 1024 * 1024
_POLL_SECONDS = 10  # D-Bus clients give up on a call after 25


def _reader(manager: TaskManager, name: str, position: str | None) -> OutputReader:
    if not (place := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,12})", position or "0:0")):
        raise InvalidArgumentError(f"{position!r} is no cursor into a log.", "Pass an empty one, or the last call's.")
    return OutputReader(directory_in(manager.task(name).directory), (int(place[1]), int(place[2])))


def _position(reader: OutputReader) -> str:
    return "{}:{}".format(*reader.position)


async def send(manager: TaskManager, client: Channel, request: task_requests.Logs) -> None:
    """Send the log's frames. With `follow`, go on until the task's run ends.

    A `position` message comes at the start and before each frame. It says where to go on once that frame is in.
    """
    reader = _reader(manager, request.name, request.position)

    def send_position() -> None:
        if request.position is not None:
            client.send_message({"event": "position", "next": _position(reader)})

    async def serve() -> None:
        send_position()
        while True:
            runner = manager.runner(request.name) if request.follow else None
            changed = runner.changed if runner else None
            for kind, payload in reader.frames():
                send_position()
                client.send(kind, payload)
                await client.drain()
            if changed is None:
                return
            await changed.wait()

    await run_until(serve(), client.receive(), ChannelClosedError())


async def read(manager: TaskManager, request: task_requests.ReadOutput) -> dict[str, Any]:
    """Return the next piece of the log (in JSON, as base64), the position after it, and whether no more will come."""
    reader = _reader(manager, request.name, request.position)
    if not (data := _piece(reader)) and (runner := manager.runner(request.name)):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await runner.changed.wait()
        data = _piece(reader)
    return {"data": data, "next": _position(reader), "ended": not data and not manager.runner(request.name)}


async def transcript(manager: TaskManager, request: task_requests.Transcript) -> str:
    """Render the end of the log as text."""
    from agentguard.runner.transcript import MAX_BYTES, render  # pyte is slow to load

    reader = _reader(manager, request.name, None)

    def read_and_render() -> str:
        output, is_cut = bytearray(), False
        for kind, payload in reader.frames():
            output += payload if kind == frames.TERMINAL else payload.replace(b"\n", b"\r\n")
            is_cut |= len(output) > MAX_BYTES
            del output[:-MAX_BYTES]
        return "agentguard: earlier output is left out. To print all of it: --raw\n" * is_cut + render(bytes(output))

    return await asyncio.to_thread(read_and_render)


def _piece(reader: OutputReader) -> bytes:
    data = bytearray()
    for _, payload in reader.frames():
        data += payload
        if len(data) >= _PIECE_BYTES:
            break
    return bytes(data)
