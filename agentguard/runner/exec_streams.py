"""The runner's end of exec streams: byte streams within the guest's channel, each to a process serving requests."""

import asyncio
import itertools
from collections.abc import Mapping

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.protocol.channel import Channel, ChannelClosedError, Frames

MAX_EXEC_STREAMS = 64
MAX_BACKLOG = MAX_EXEC_STREAMS * (frames.INPUT_WINDOW + 1) * frames.CHUNK  # more than all streams may have in flight


class ExecStream:
    """One stream of frames, with credit-based flow control for what the guest sends."""

    def __init__(self, guest: Channel, number: int, registry: dict[int, "ExecStream"]) -> None:
        self._guest, self._number, self._registry = guest, number, registry
        self._reader = asyncio.StreamReader()
        self._frames = Frames(self._reader, limit=frames.EXEC_STREAM_WINDOW // 2 - frames.HEADER.size)
        self._room = frames.EXEC_STREAM_WINDOW
        self._taken = 0
        registry[number] = self
        guest.send_message({"op": "open-stream", "exec_stream": number})

    @property
    def closed(self) -> bool:
        return self._number not in self._registry

    def feed(self, piece: bytes) -> None:
        """Buffer data from the guest. Close the stream on an empty piece, or if the guest exceeds its credit."""
        self._room -= len(piece)
        if piece and self._room >= 0:
            self._reader.feed_data(piece)
        else:
            self.close()

    async def receive(self) -> tuple[int, bytes]:
        """Return the next frame, and grant the guest more credit once half the window is consumed."""
        kind, payload = await self._frames.receive()
        self._taken += frames.HEADER.size + len(payload)
        if self._taken >= frames.EXEC_STREAM_WINDOW // 2 and not self.closed:
            self._guest.send_message({"op": "credit", "exec_stream": self._number, "bytes": self._taken})
            self._room, self._taken = self._room + self._taken, 0
        return kind, payload

    def send(self, kind: int, payload: bytes) -> None:
        self._offer(frames.frame(kind, payload))

    def send_message(self, fields: Mapping[str, object]) -> None:
        self._offer(frames.message(fields))

    def _offer(self, piece: bytes) -> None:
        """Send data, or close the stream if the guest has left too much unread."""
        if self._guest.backlog > MAX_BACKLOG:
            self.close()
        elif not self.closed:
            self._write(piece)

    def _write(self, piece: bytes) -> None:
        self._guest.send(frames.EXEC_STREAM, frames.EXEC_STREAM_NUMBER.pack(self._number) + piece)

    def close(self) -> None:
        """Close the stream. Data that has arrived can still be received."""
        if self._registry.pop(self._number, None):
            self._write(b"")
            self._reader.feed_eof()


class ExecStreams:
    """A task's open exec streams, by number."""

    def __init__(self) -> None:
        self.guest: Channel | None = None  # while its command runs
        # The stream and job of the Python interpreter, and the lock by which callers take turns with it.
        self.python: tuple[ExecStream, int] | None = None
        self.python_turn = asyncio.Lock()
        self._open: dict[int, ExecStream] = {}
        self._spare: ExecStream | None = None
        self._numbers = itertools.count(1)

    def open_ahead(self) -> None:
        """Open a spare stream, so that its process is ready when the next caller comes."""
        if self.guest:
            self._spare = self.open()

    def open(self) -> ExecStream:
        spare, self._spare = self._spare, None
        if spare and not spare.closed:
            return spare
        if not self.guest:
            raise ChannelClosedError("the command has ended")
        if len(self._open) >= MAX_EXEC_STREAMS:
            raise AgentGuardError(
                f"the task is serving {MAX_EXEC_STREAMS} callers already.", "Wait for one of them to end."
            )
        return ExecStream(self.guest, next(self._numbers), self._open)

    def new_job(self) -> int:
        """Return a new job number, which identifies all the processes that one request starts."""
        return next(self._numbers)

    def end_job(self, job: int) -> None:
        if self.guest:
            self.guest.send_message({"op": "end-job", "job": job})

    def feed(self, payload: bytes) -> None:
        """Route a frame from the guest to its stream."""
        if len(payload) < frames.EXEC_STREAM_NUMBER.size:
            raise ChannelClosedError("the guest sent a frame for no exec stream")
        if exec_stream := self._open.get(frames.EXEC_STREAM_NUMBER.unpack_from(payload)[0]):
            exec_stream.feed(payload[frames.EXEC_STREAM_NUMBER.size :])

    def close(self) -> None:
        self.guest = None
        for exec_stream in list(self._open.values()):
            exec_stream.close()
