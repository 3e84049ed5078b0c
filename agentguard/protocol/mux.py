"""Multiplexes many streams over one transport. Both ends run this code, and neither trusts the other.

A stream joins a socket here to one at the other end. Flow control is credit-based: at most one window of a stream is in
flight, so an unread stream blocks no other.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple, Protocol

from agentguard.protocol import frames

# Kinds of frame, besides frames.MESSAGE. The first four start with their stream's number.
DATA = 1
END = 2  # no more data will come
CLOSE = 3  # no more data will come, and no more is wanted
CREDIT = 4  # grants credit for so many bytes, which have been delivered
DATAGRAM = 5  # starts with SENDER
_STREAM_KINDS = (DATA, END, CLOSE, CREDIT)

NUMBER = struct.Struct("!I")
SENDER = struct.Struct("!4sH")
# These are open from the start. The daemon gives later streams even numbers, and the guest odd ones.
GUEST_STREAM, SUPERVISOR_STREAM = 1, 2

KEEPALIVES = 8  # so many in a row without a sign of the other end close the transport

WINDOW = 256 * 1024
MAX_STREAMS = 1024  # twice what the proxy serves at once, since a closed one may linger
_MAX_FRAME = NUMBER.size + frames.CHUNK
_BUSY_BYTES = 1024 * 1024  # with so much unsent, no socket is read
_DEAF_BYTES = 8 * _BUSY_BYTES  # reached only if the peer sends requests and never reads


class ProtocolError(Exception):
    """The other end does not keep to the protocol."""


class Loop(Protocol):
    """The part of an event loop that the mux uses."""

    def add_reader(self, fd: int, callback: Callable[[], object], /) -> object: ...
    def add_writer(self, fd: int, callback: Callable[[], object], /) -> object: ...
    def remove_reader(self, fd: int, /) -> object: ...
    def remove_writer(self, fd: int, /) -> object: ...


class MuxState(NamedTuple):
    """What another process needs to go on with a transport whose streams are idle."""

    received: bytes
    unsent: bytes
    windows: list[tuple[int, int, int]]  # each stream's number, its credit, and the credit that it owes


class Multiplexer:
    """One end of a set of streams, whose frames go out through `send` and come in through `deliver`."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.streams: dict[int, _Stream] = {}
        self.closed = False
        self._held: dict[int, _Stream] = {}

    def send(self, kind: int, payload: bytes) -> None:
        raise NotImplementedError

    @property
    def busy(self) -> bool:
        """Tell whether so much is unsent that no socket should be read."""
        return False

    def attach(self, number: int, connection: socket.socket) -> None:
        """Open stream `number` on `connection`, and take ownership of the socket."""
        if self.closed:
            connection.close()
        else:
            self.streams[number] = _Stream(self, number, connection)

    def deliver(self, kind: int, payload: bytes) -> None:
        """Pass a frame to its stream, unless that was closed meanwhile. Raises ProtocolError."""
        if kind not in _STREAM_KINDS or len(payload) < NUMBER.size:
            raise ProtocolError("a frame names no stream")
        if stream := self.streams.get(NUMBER.unpack_from(payload)[0]):
            stream.receive(kind, payload[NUMBER.size :])

    def is_open(self, number: int) -> bool:
        """Tell whether the other end may still send on a stream."""
        return number in self.streams and not self.streams[number].got_all

    def reset(self, number: int) -> None:
        """End a stream in both directions."""
        if stream := self.streams.get(number):
            stream.drop()
        self.send(CLOSE, NUMBER.pack(number))

    def hold(self, stream: "_Stream") -> None:
        """Remember a paused stream, to resume reading it once the mux is no longer busy."""
        self._held[stream.number] = stream

    def forget(self, stream: "_Stream") -> None:
        self.streams.pop(stream.number, None)
        self._held.pop(stream.number, None)

    def drop_all(self) -> None:
        self.closed = True
        for stream in list(self.streams.values()):
            stream.drop()


class NestedMux(Multiplexer):
    """Streams within a guest's channel. Each of their frames is the payload of a `frames.STREAM`, after its kind."""

    def __init__(self, loop: Loop, write: Callable[[bytes], None]) -> None:
        """`write` sends such a payload."""
        super().__init__(loop)
        self._write = write

    def send(self, kind: int, payload: bytes) -> None:
        if not self.closed:
            self._write(bytes([kind]) + payload)

    def unwrap(self, payload: bytes) -> None:
        self.deliver(int.from_bytes(payload[:1]), payload[1:])


class Mux(Multiplexer):
    """Streams over a transport of their own. It owns the descriptors `source` and `sink`.

    `on_frame` gets the frames that belong to no stream, and may raise ProtocolError.
    """

    def __init__(
        self, loop: Loop, source: int, sink: int, on_frame: Callable[[int, bytes], None], on_end: Callable[[str], None]
    ) -> None:
        super().__init__(loop)
        self._source, self._sink = source, sink
        self._on_frame, self._on_end = on_frame, on_end
        self._received, self._unsent = frames.FrameDecoder(_MAX_FRAME), bytearray()
        self._waiting = False  # for the sink
        self._unanswered = 0  # keepalives sent since something last came
        for fd in (source, sink):
            os.set_blocking(fd, False)
        loop.add_reader(source, self._read)

    def send(self, kind: int, payload: bytes) -> None:
        if self.closed:
            return
        self._unsent += frames.frame(kind, payload)
        if not self._waiting:
            self._write()

    @property
    def busy(self) -> bool:
        return len(self._unsent) > _BUSY_BYTES

    def keep_alive(self) -> None:
        """Send a frame that means nothing, or close if the other end has been silent for KEEPALIVES such calls.

        Calls are counted and not seconds, so that a machine which was asleep does not blame the other.
        """
        if self._unanswered >= KEEPALIVES:
            self.close("the other end is silent")
        self._unanswered += 1
        self.send(CREDIT, NUMBER.pack(0))  # there is no stream 0

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._sink, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # `_read` reports the end, once it has read all that came before
        if self._unsent and not self._waiting:
            self.loop.add_writer(self._sink, self._write)
        elif self._waiting and not self._unsent:
            self.loop.remove_writer(self._sink)
        self._waiting = bool(self._unsent)
        while self._held and not self.busy:
            self._held.popitem()[1].watch()

    def _read(self) -> None:
        try:
            data = os.read(self._source, 2 * frames.CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close("the wire ended")
            return
        self._unanswered = 0
        self._received.feed(data)
        try:
            self._take_frames()
        except (ProtocolError, frames.FrameTooLargeError) as error:
            self.close(str(error))

    def _take_frames(self) -> None:
        for kind, payload in self._received:
            (self.deliver if kind in _STREAM_KINDS else self._on_frame)(kind, payload)
            if self.closed:
                return
        if len(self._unsent) > _DEAF_BYTES:
            raise ProtocolError("the other end does not read")

    def detach(self) -> tuple[MuxState, int, int]:
        """Return the state, and copies of the source and the sink. Nothing may be done here afterwards but `close`."""
        windows = [(number, stream.credit, stream.owed) for number, stream in self.streams.items()]
        return MuxState(bytes(self._received), bytes(self._unsent), windows), os.dup(self._source), os.dup(self._sink)

    def restore(self, state: MuxState) -> None:
        """Go on where a detached mux has stopped. Its streams must be attached first."""
        self._received.feed(state.received)
        self._unsent += state.unsent
        for number, credit, owed in state.windows:
            self.streams[number].credit, self.streams[number].owed = credit, owed
        self._write()

    def close(self, why: str) -> None:
        if self.closed:
            return
        self.drop_all()
        self.loop.remove_reader(self._source)
        self.loop.remove_writer(self._sink)
        os.close(self._source)
        os.close(self._sink)
        self._on_end(why)


class _Stream:
    def __init__(self, mux: Multiplexer, number: int, connection: socket.socket) -> None:
        self.number = number
        self._mux, self._socket = mux, connection
        self._pending = bytearray()  # for the socket
        self.credit = WINDOW  # what we may still send
        self.owed = 0  # bytes delivered to the socket, but not yet credited to the peer
        self._sent_all = self.got_all = self._shut = False
        self._reading = self._writing = False
        connection.setblocking(False)
        self.watch()

    def _send(self, kind: int, data: bytes = b"") -> None:
        self._mux.send(kind, NUMBER.pack(self.number) + data)

    def watch(self) -> None:
        """Register the socket for only those events that the stream can handle now."""
        loop, fd = self._mux.loop, self._socket.fileno()
        if fd < 0:
            return
        reading = self.credit > 0 and not self._sent_all
        if reading and self._mux.busy:
            reading = False
            self._mux.hold(self)
        if reading != self._reading:
            _ = loop.add_reader(fd, self._read) if reading else loop.remove_reader(fd)
        if bool(self._pending) != self._writing:
            _ = loop.add_writer(fd, self._write) if self._pending else loop.remove_writer(fd)
        self._reading, self._writing = reading, bool(self._pending)

    def _read(self) -> None:
        if not self._mux.busy:
            try:
                data = self._socket.recv(min(self.credit, frames.CHUNK))
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self.credit -= len(data)
            self._sent_all = not data
            self._send(DATA if data else END, data)
        self._settle()

    def receive(self, kind: int, data: bytes) -> None:
        if kind == DATA:
            if self.got_all or len(self._pending) + self.owed + len(data) > WINDOW:
                raise ProtocolError("data came that was not asked for")
            self._pending += data
            if not self._writing:
                self._write()
            return
        if kind == CREDIT:
            self.credit += int.from_bytes(data)
            if self.credit > WINDOW:
                raise ProtocolError("credit came for more than was sent")
        else:
            self.got_all = True
            self._sent_all |= kind == CLOSE
        self._settle()

    def _write(self) -> None:
        try:
            written = self._socket.send(self._pending, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            written = 0
        except OSError:
            if self._sent_all:
                self._send(CLOSE)
                self.drop()
                return
            written = len(self._pending)  # discard it, but still forward what the socket's peer sent before closing
        del self._pending[:written]
        self.owed += written
        if self.owed >= WINDOW // 4:
            self._send(CREDIT, NUMBER.pack(self.owed))
            self.owed = 0
        self._settle()

    def _settle(self) -> None:
        if self.got_all and not self._pending:
            if self._sent_all:
                self.drop()
                return
            if not self._shut:
                self._shut = True
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_WR)
        self.watch()

    def drop(self) -> None:
        if (fd := self._socket.fileno()) >= 0:
            self._mux.loop.remove_reader(fd)
            self._mux.loop.remove_writer(fd)
            self._socket.close()
        self._mux.forget(self)
