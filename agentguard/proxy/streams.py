"""Bytes in both directions, plain or in TLS.

Not asyncio's streams: the proxy looks at a client's first bytes before it chooses to speak TLS, and a read
that is cancelled must lose nothing. Nothing is read before it is wanted, so a slow side slows the other.
"""

import abc
import asyncio
import contextlib
import fcntl
import functools
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass

from agentguard.protocol.loopback import ready
from agentguard.proxy import limits

CAN_SPLICE = hasattr(os, "splice")  # some builds of Python cannot

_PIPE_BYTES = 256 * 1024
_RECORD_BYTES = 16384  # the most that a TLS record holds, so none is ever read in part


@functools.cache
def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return ends


@dataclass
class Traffic:
    """Bytes that were exchanged with servers."""

    sent: int = 0
    received: int = 0


class FairScheduler:
    """Limits one task's share of the event loop, however many connections it has."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(limits.READS_A_TURN)
        self._woken = 0  # readers that have gone on at once in this turn of the event loop

    def _next_turn(self) -> None:
        self._woken = 0

    def admits_woken(self) -> bool:
        """Tell whether a reader that has just waited for its socket may go on without `take`."""
        if not self._woken:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._woken += 1
        return self._woken <= limits.WOKEN_READS_A_TURN

    async def take(self) -> None:
        """Yield to the event loop, and wait for this task's next turn."""
        async with self._places:
            await asyncio.sleep(0)


class Stream(abc.ABC):
    """A bidirectional byte stream with lookahead."""

    def __init__(self, turns: FairScheduler) -> None:
        self.turns = turns
        self._ahead = b""

    async def read(self) -> bytes:
        """Return the next bytes, or b"" at the end of the stream."""
        data, self._ahead = self._ahead, b""
        return data or await self._read()

    def unread(self, data: bytes) -> None:
        self._ahead = data + self._ahead

    async def peek(self, size: int) -> bytes:
        """Return at least `size` bytes without consuming them, or fewer if the stream ends first."""
        while len(self._ahead) < size and (data := await self._read()):
            self._ahead += data
        return self._ahead

    async def gone(self) -> None:
        """Wait until the peer disconnects. Never returns if the peer sends a lot first."""
        with contextlib.suppress(OSError):
            if len(await self.peek(limits.HELLO_BYTES)) >= limits.HELLO_BYTES:
                await asyncio.Future()

    def is_quiet(self) -> bool:
        """Tell whether the peer has neither sent more nor disconnected."""
        return not self._ahead

    @abc.abstractmethod
    async def _read(self) -> bytes: ...

    @abc.abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abc.abstractmethod
    async def end(self) -> None:
        """Shut down the writing side."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Plain(Stream):
    """A stream over a TCP socket, which counts its traffic."""

    def __init__(
        self,
        connection: socket.socket,
        turns: FairScheduler,
        total: Traffic | None = None,
        at_close: Callable[[Traffic], None] | None = None,
    ) -> None:
        """Wrap a socket. `at_close` is called with this connection's part of the total traffic."""
        super().__init__(turns)
        self._socket = connection
        self._drained = False  # a read now would most likely find nothing
        self._total, self._own, self._at_close = total or Traffic(), Traffic(), at_close
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def _read(self) -> bytes:
        while True:
            if self._drained:
                await ready(self._socket)
            if not (self._drained and self.turns.admits_woken()):
                await self.turns.take()
            try:
                data = self._socket.recv(limits.READ_BYTES)
            except BlockingIOError:
                self._drained = True
            else:
                self._drained = 0 < len(data) < _RECORD_BYTES
                self._count(received=len(data))
                return data

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await ready(self._socket, to_write=True)
        self._count(sent=len(data))

    async def splice_to(self, sink: "Plain") -> None:
        """Copy the rest of the stream to `sink` with splice(2), falling back on a write when `sink` is full."""
        if ahead := self._ahead:
            self._ahead = b""
            await sink.write(ahead)
        outlet, inlet = _pipe()
        while True:
            await self.turns.take()
            try:
                count = os.splice(self._socket.fileno(), inlet, _PIPE_BYTES, flags=os.SPLICE_F_NONBLOCK)
            except BlockingIOError:
                await ready(self._socket)
                continue
            if not count:
                return
            self._count(received=count)
            # All connections share the pipe, so it is emptied before anything else can run.
            moved = 0
            with contextlib.suppress(OSError):  # the write below meets it again
                moved = os.splice(outlet, sink._socket.fileno(), count, flags=os.SPLICE_F_NONBLOCK)
            sink._count(sent=moved)
            if moved < count:
                await sink.write(os.read(outlet, count - moved))

    def _count(self, *, sent: int = 0, received: int = 0) -> None:
        for traffic in (self._total, self._own):
            traffic.sent += sent
            traffic.received += received

    async def end(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and super().is_quiet()
        return False

    def close(self) -> None:
        self._socket.close()
        tell, self._at_close = self._at_close, None
        if tell:
            tell(self._own)


class Tls(Stream):
    """A TLS stream over another stream."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None, *, http2: bool) -> None:
        """Wrap a stream as the TLS client, or as the server if there is no `server_name`."""
        super().__init__(inner.turns)
        self._inner = inner
        self._ended = False
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        # A client's context is shared, and a connection copies this as it is made. A server's is one task's alone.
        context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
        self._tls = context.wrap_bio(self._in, self._out, server_side=not server_name, server_hostname=server_name)

    async def handshake(self) -> "Tls":
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self._inner.read()):
                    raise ConnectionResetError from None
                self._in.write(data)
            else:
                await self._flush()
                return self

    @property
    def protocol(self) -> str | None:
        """Return the application protocol that the handshake chose (ALPN)."""
        return self._tls.selected_alpn_protocol()

    async def _flush(self) -> None:
        await self._inner.write(self._out.read())

    async def _read(self) -> bytes:
        pieces: list[bytes] = []
        while not pieces and not self._ended:
            if not self._in.pending:
                if not (data := await self._inner.read()):
                    break
                # A peer can ask for new keys without end, and each time an answer waits for our next write.
                if self._out.pending > limits.HELLO_BYTES:
                    raise ConnectionResetError
                self._in.write(data)
            try:
                while self._in.pending and not self._ended:
                    pieces.append(piece := self._tls.read(_RECORD_BYTES))
                    self._ended = not piece
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self._ended = True
        return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def end(self) -> None:
        with contextlib.suppress(OSError):
            self._tls.unwrap()
        with contextlib.suppress(OSError):
            await self._flush()
        await self._inner.end()

    def is_quiet(self) -> bool:
        return super().is_quiet() and not self._in.pending and not self._ended and self._inner.is_quiet()

    def close(self) -> None:
        self._inner.close()
