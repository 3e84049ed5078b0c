"""The runner's end of the streams within the guest's channel: exec streams, and the daemon's requests."""

import asyncio
import itertools
import socket
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames, mux
from agentguard.protocol.channel import Channel, ChannelClosedError

MAX_EXEC_STREAMS = 64
MAX_BACKLOG = 2 * MAX_EXEC_STREAMS * mux.WINDOW  # more than all streams may have in flight

_FRAME_LIMIT = 512 * 1024


class ExecStream:
    """A stream of frames to one worker."""

    def __init__(self, streams: mux.NestedMux, number: int, channel: Channel) -> None:
        self._mux, self._number, self._channel = streams, number, channel

    @property
    def closed(self) -> bool:
        return not self._mux.is_open(self._number)

    async def receive(self) -> tuple[int, bytes]:
        return await self._channel.receive()

    def send(self, kind: int, payload: bytes) -> None:
        """Send a frame, or close the stream if the guest acknowledges input that it does not take."""
        self._channel.send(kind, payload)
        if self._channel.backlog > MAX_BACKLOG:
            self.close()

    def send_message(self, fields: Mapping[str, object]) -> None:
        self._channel.send_message(fields)

    def close(self) -> None:
        self._channel.abort()
        if self._number in self._mux.streams:
            self._mux.reset(self._number)


class ExecStreams:
    """A task's streams. They can be opened once its command has been started."""

    def __init__(self, guest: Channel) -> None:
        # By language: the stream and job of its interpreter, and the lock by which callers take turns with it.
        self.interpreters: dict[type, tuple[ExecStream, int]] = {}
        self.interpreter_turns: defaultdict[type, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._guest = guest
        self._mux = mux.NestedMux(asyncio.get_running_loop(), self._write)
        self._open: list[ExecStream] = []
        self._spare: ExecStream | None = None
        self._numbers = itertools.count(1)
        self._last_request = 0

    def _write(self, payload: bytes) -> None:
        if self._guest.backlog > MAX_BACKLOG:  # it grants credit, and does not read
            self._guest.abort()
        self._guest.send(frames.STREAM, payload)

    def _attach(self, connection: socket.socket, request: dict[str, Any] | None) -> int:
        if self._mux.closed:
            connection.close()
            raise ChannelClosedError("the command has ended")
        self._guest.send_message({"op": "open-stream", "stream": (number := next(self._numbers)), "request": request})
        self._mux.attach(number, connection)
        return number

    def relay_request(self, request: dict[str, Any], connection: socket.socket) -> None:
        """Send the guest a request, and relay its response to `connection`. An earlier request is given up."""
        if self._last_request in self._mux.streams:
            self._mux.reset(self._last_request)
        self._last_request = self._attach(connection, request)

    async def open_ahead(self) -> None:
        """Open a spare stream, so that its process is ready when the next caller comes."""
        self._spare = await self.open()

    async def open(self) -> ExecStream:
        spare, self._spare = self._spare, None
        if spare and not spare.closed:
            return spare
        self._open = [stream for stream in self._open if not stream.closed]
        if len(self._open) >= MAX_EXEC_STREAMS:
            raise AgentGuardError(
                f"the task is serving {MAX_EXEC_STREAMS} callers already.", "Wait for one of them to end."
            )
        ours, theirs = socket.socketpair()
        with ours:
            number = self._attach(theirs, None)
            self._open.append(
                stream := ExecStream(self._mux, number, await Channel.open(ours.detach(), limit=_FRAME_LIMIT))
            )
        return stream

    def new_job(self) -> int:
        """Return a new job number, which identifies all the processes that one request starts."""
        return next(self._numbers)

    def end_job(self, job: int) -> None:
        if not self._mux.closed:
            self._guest.send_message({"op": "end-job", "job": job})

    def feed(self, payload: bytes) -> None:
        """Route a frame from the guest to its stream."""
        try:
            self._mux.unwrap(payload)
        except mux.ProtocolError as error:
            raise ChannelClosedError(str(error)) from None

    def close(self) -> None:
        self._mux.drop_all()
