"""An HTTP/2 connection and its streams, in either role: framing, flow control and the limits on floods.

A stream's window is given back only as its data is taken, so no stream holds more than one window.
"""

import abc
import asyncio
import collections
import contextlib
import time
from collections.abc import Iterable
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings

from agentguard.proxy import limits
from agentguard.proxy.http import http2_frames
from agentguard.proxy.http.messages import End, Headers, Response
from agentguard.proxy.streams import Stream

_FIRST_WINDOW = 65535  # of a connection, whatever the settings say
_EVENTS_A_TURN = 64


class _StateMachine(h2.connection.H2Connection):
    MAX_CLOSED_STREAMS = 1024

    def _receive_frame(self, frame: Any) -> list[h2.events.Event]:
        frame._body_repr = str  # h2 formats each frame for its log, even when it has none, and all data as hex
        return super()._receive_frame(frame)

    def spend_window(self, number: int, size: int) -> None:
        """Account for DATA frames that are made elsewhere."""
        self.outbound_flow_control_window -= size
        self.streams[number].outbound_flow_control_window -= size

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """Report a GOAWAY and go on. h2 would refuse every later frame, though open streams may finish."""
        event = h2.events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class _FloodError(Exception):
    """The peer has passed a limit on frames that carry no message."""


class Http2Stream:
    """One stream: what has arrived on it, and the means to send."""

    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self.number = number
        self.heads: collections.deque[Response] = collections.deque()
        self.data: bytes | bytearray = b""
        self.end: End | None = None
        self.trailers: Headers = []
        self.error: int | None = None  # set once it is reset, or its connection has ended
        self.changed = asyncio.Event()
        self.sent_all = False
        self._connection = connection
        self._taken = 0  # bytes of the window that are not yet given back

    def fail(self, error: int) -> None:
        self.error = error if self.error is None else self.error
        self.changed.set()

    async def receive(self) -> Response | bytes | End:
        """Return what has arrived, also after a reset. Then raise ConnectionResetError."""
        while not (self.heads or self.data or self.end is not None):
            if self.error is not None:
                raise ConnectionResetError
            self.changed.clear()
            await self.changed.wait()
        if self.heads:
            return self.heads.popleft()
        if not self.data and self.end is not None:
            return self.end
        data, self.data = bytes(self.data), b""
        self.give_back(len(data))
        return data

    def give_back(self, size: int) -> None:
        """Reopen the stream's window by bytes that the proxy no longer holds."""
        self._taken += size
        connection = self._connection
        if self._taken >= connection.window // 4 and self.end is None and self.error is None:
            with contextlib.suppress(h2.exceptions.StreamClosedError, KeyError):  # by a frame that is not yet handled
                connection.h2.increment_flow_control_window(self._taken, self.number)
            self._taken = 0
            connection.flush()

    def send_headers(self, headers: Iterable[tuple[bytes, bytes]], *, end: bool) -> None:
        self._check_open()
        try:
            self._connection.h2.send_headers(self.number, list(headers), end_stream=end)
        except h2.exceptions.ProtocolError:
            raise ConnectionAbortedError from None
        self.sent_all = end
        self._connection.flush()

    async def send_data(self, data: bytes) -> None:
        """Send as fast as the peer's windows open and its socket drains."""
        connection, machine, at = self._connection, self._connection.h2, 0
        try:
            while at < len(data):
                self._check_open()
                room = min(machine.local_flow_control_window(self.number), limits.HTTP2_WRITE_BYTES)
                if room <= 0 or connection.unsent_bytes >= limits.HTTP2_WRITE_BYTES:
                    connection.may_send.clear()
                    await connection.may_send.wait()
                    continue
                stop, size = min(at + room, len(data)), machine.max_outbound_frame_size
                machine.send_data(
                    self.number, data[at : (at := min(at + size, stop))]
                )  # this checks the stream's state
                connection.flush()
                if at < stop:
                    machine.spend_window(self.number, stop - at)
                    connection.queue(*http2_frames.data_frames(self.number, memoryview(data)[at:stop], size))
                    at = stop
        except h2.exceptions.ProtocolError:
            raise ConnectionResetError from None

    def send_end(self, trailers: Headers) -> None:
        if self.sent_all:
            return
        if trailers:
            self.send_headers(trailers, end=True)
            return
        self._check_open()
        try:
            self._connection.h2.end_stream(self.number)
        except h2.exceptions.ProtocolError:
            raise ConnectionResetError from None
        self.sent_all = True
        self._connection.flush()

    def _check_open(self) -> None:
        if self.error is not None:
            raise ConnectionResetError

    def close(self, error: int) -> None:
        """Forget the stream, and reset it unless both sides have ended it."""
        connection = self._connection
        connection.streams.pop(self.number, None)
        if self.error is None and not (self.sent_all and self.end is not None):
            with contextlib.suppress(h2.exceptions.ProtocolError):
                connection.h2.reset_stream(self.number, error)
            connection.flush()
        self.fail(error)


class Http2Connection(abc.ABC):
    """Reads frames into streams, and writes the streams' frames."""

    def __init__(self, stream: Stream, *, we_serve: bool) -> None:
        self.stream = stream
        self.streams: dict[int, Http2Stream] = {}
        self.window = limits.HTTP2_REQUEST_WINDOW if we_serve else limits.HTTP2_RESPONSE_WINDOW
        self.unsent_bytes = 0
        self.may_send = asyncio.Event()
        self.is_closing = False  # no stream may be opened
        self._unsent: list[bytes | memoryview] = []
        self._has_unsent = asyncio.Event()
        self._frames = http2_frames.FrameJoiner(http2_frames.CLIENT_PREFACE_BYTES if we_serve else 0)
        self._ended = False
        self._received = 0
        self._allowance, self._allowed_at = float(limits.HTTP2_RESETS), time.monotonic()
        # A response's fields have been checked as they came from the server.
        checks = dict.fromkeys(("validate_outbound_headers", "normalize_outbound_headers"), not we_serve)
        self.h2 = _StateMachine(
            h2.config.H2Configuration(client_side=not we_serve, header_encoding=None, logger=None, **checks)
        )
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: self.window,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.HTTP2_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.HEADER_BYTES,
            SettingCodes.MAX_FRAME_SIZE: limits.HTTP2_FRAME_BYTES,
        }
        self.h2.local_settings = Settings(client=not we_serve, initial_values=settings)
        self.h2.max_inbound_frame_size = limits.HTTP2_FRAME_BYTES
        self.h2.decoder.max_header_list_size = limits.HEADER_BYTES
        self.h2.initiate_connection()
        # The streams' windows bound the memory. The connection's is wide, so that one stalled stream stalls no other.
        self.h2.increment_flow_control_window(self.window * limits.HTTP2_STREAMS - _FIRST_WINDOW)
        self.flush()

    def flush(self) -> None:
        """Hand the frames made so far to the writer, which no stream's cancellation can stop within a frame."""
        if data := self.h2.data_to_send():
            self.queue(data)

    def queue(self, *frames: bytes | memoryview) -> None:
        """Hand the writer whole frames, in parts."""
        self._unsent += frames
        self.unsent_bytes += sum(map(len, frames))
        self._has_unsent.set()

    async def run(self) -> None:
        """Carry frames until the connection ends, and then fail the streams that are left."""
        writer = asyncio.create_task(self._write())
        try:
            with contextlib.suppress(OSError):
                await self._read()
                self._fail_streams()
                await asyncio.wait([writer], timeout=1)  # a GOAWAY says why
        finally:
            self._fail_streams()
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    def _fail_streams(self) -> None:
        self.is_closing = self._ended = True
        self.flush()
        self._has_unsent.set()
        for stream in list(self.streams.values()):
            self._reset(stream, ErrorCodes.CONNECT_ERROR)

    async def _write(self) -> None:
        while self._unsent or not self._ended:
            if not self._unsent:
                self._has_unsent.clear()
                await self._has_unsent.wait()
                continue
            data, self._unsent, self.unsent_bytes = b"".join(self._unsent), [], 0
            self.may_send.set()
            await self.stream.write(data)

    async def _read(self) -> None:
        try:
            while data := await self.stream.read():
                for count, event in enumerate(self.h2.receive_data(self._frames.feed(data)), 1):
                    self._handle(event)
                    if not count % _EVENTS_A_TURN:
                        await self.stream.turns.take()
                self.flush()
                if self.unsent_bytes > limits.HTTP2_UNSENT_BYTES:
                    raise _FloodError
        except _FloodError:
            self.h2.close_connection(ErrorCodes.ENHANCE_YOUR_CALM, b"agentguard: too many frames without a message")
        except http2_frames.FrameTooLongError:
            self.h2.close_connection(ErrorCodes.FRAME_SIZE_ERROR)
        except h2.exceptions.ProtocolError:
            pass  # h2 has made the GOAWAY

    def _handle(self, event: h2.events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, h2.events.DataReceived):
            self._data(event, stream)
        elif isinstance(event, h2.events.WindowUpdated | h2.events.RemoteSettingsChanged):
            self.may_send.set()
        elif isinstance(event, h2.events.StreamReset):
            self.count_reset()
            if stream:
                self._reset(stream, event.error_code)
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.is_closing = True
            for refused in list(self.streams.values()) if self.h2.config.client_side else ():
                if refused.number > (event.last_stream_id or 0):
                    self._reset(refused, ErrorCodes.REFUSED_STREAM)
        elif stream and isinstance(event, h2.events.TrailersReceived):
            stream.trailers = list(event.headers)
        elif stream and isinstance(event, h2.events.StreamEnded):
            stream.end = End(stream.trailers)
        else:
            self._head(event, stream)
        if stream:
            stream.changed.set()

    def _data(self, event: h2.events.DataReceived, stream: Http2Stream | None) -> None:
        self._received += event.flow_controlled_length
        if self._received >= self.window:
            self.h2.increment_flow_control_window(self._received)
            self._received = 0
        if stream:
            if stream.data and isinstance(stream.data, bytes):  # most often it is taken before more comes, uncopied
                stream.data = bytearray(stream.data)
            stream.data += event.data
            if padding := event.flow_controlled_length - len(event.data):
                stream.give_back(padding)

    def count_reset(self) -> None:
        """Count a stream that was reset or refused, and end the connection if there are too many."""
        now = time.monotonic()
        earned = (now - self._allowed_at) * limits.HTTP2_RESETS_A_SECOND
        self._allowance, self._allowed_at = min(self._allowance + earned, limits.HTTP2_RESETS) - 1, now
        if self._allowance < 0:
            raise _FloodError

    def _reset(self, stream: Http2Stream, error: int) -> None:
        stream.fail(error)
        self.may_send.set()

    @abc.abstractmethod
    def _head(self, event: h2.events.Event, stream: Http2Stream | None) -> None:
        """Handle an event that may be the head of a request or of a response."""
