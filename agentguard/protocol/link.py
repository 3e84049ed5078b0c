"""Typed messages, calls and descriptors in both directions over one Unix socket, between the daemon and a runner.

Each frame is a JSON object: a `message` with the names of its `fds`, and an `id` if it is a call; or the `value` or the
`error` of the call `reply`; or the id of a call to `cancel`.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from agentguard.errors import FAILED, AgentGuardError
from agentguard.protocol import channel, frames
from agentguard.protocol.channel import ChannelClosedError

MAX_CALLS = 1024  # open at once; more than the proxy's connections
_MAX_DESCRIPTORS = 16

Descriptors = dict[str, int]

_log = logging.getLogger(__name__)


class Message(msgspec.Struct, tag_field="type", tag=True):
    """The base class of all messages."""


class _Envelope(msgspec.Struct, omit_defaults=True):
    message: dict[str, Any] | None = None
    fds: list[str] = []
    id: int | None = None
    reply: int | None = None
    value: Any = None
    error: tuple[str, str, int] | None = None
    cancel: int | None = None


def close_all(fds: Mapping[str, int]) -> None:
    for fd in fds.values():
        os.close(fd)


class Link:
    """One end of the connection. It owns the socket, and the descriptors that it is given to send.

    `handler` gets each message of the union `kinds`, in order, and owns its descriptors. For a call it returns the
    result, or an awaitable of it. A frame over `limit` bytes closes the link, and so does a peer that does not read.
    """

    def __init__(
        self, connection: socket.socket, kinds: Any, handler: Callable[[Any, Descriptors], object], *, limit: int
    ) -> None:
        self.closed = asyncio.Event()
        self.on_close: Callable[[], None] = lambda: None
        self.backlog = 0  # bytes that are not yet sent
        self._socket, self._kinds, self._handler, self._limit = connection, kinds, handler, limit
        self._loop = asyncio.get_running_loop()
        self._decoder = frames.FrameDecoder(limit)
        self._received_fds: deque[int] = deque()
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[_Envelope]] = {}
        self._serving: dict[int, asyncio.Future[Any]] = {}
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._read)

    def send(self, message: Message, fds: Descriptors | None = None) -> None:
        """Send a message that has no answer. A closed link drops it."""
        self._send(_Envelope(msgspec.to_builtins(message), list(fds or ())), fds)

    async def call(self, message: Message, result: Any, fds: Descriptors | None = None) -> Any:
        """Send a call, and return its answer as the type `result`.

        Raise AgentGuardError if the peer does, and ChannelClosedError if the link closes first.
        """
        self._waiting[number := next(self._numbers)] = answer = self._loop.create_future()
        try:
            self._send(_Envelope(msgspec.to_builtins(message), list(fds or ()), number), fds)
            if self.closed.is_set() or (reply := await answer).reply is None:
                raise ChannelClosedError("the connection ended")
        except asyncio.CancelledError:
            self._send(_Envelope(cancel=number))
            raise
        finally:
            del self._waiting[number]
        if reply.error:
            raise AgentGuardError(*reply.error)
        try:
            return msgspec.convert(reply.value, result)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ChannelClosedError(f"an answer is not valid: {str(error)[:200]}") from None

    def close(self) -> None:
        """Close the link, fail the calls that wait on it, and cancel those that it serves."""
        if self.closed.is_set():
            return
        self.closed.set()
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        for fd in (*self._received_fds, *(fd for _, fds in self._unsent for fd in fds)):
            os.close(fd)
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(_Envelope())
        for job in self._serving.values():
            job.cancel()
        self.on_close()

    async def flush(self) -> None:
        """Wait until all is sent, or the link has closed."""
        while self.backlog and not self.closed.is_set():
            await asyncio.sleep(0.005)

    def _send(self, envelope: _Envelope, fds: Descriptors | None = None) -> None:
        if self.closed.is_set():
            return close_all(fds or {})
        data = frames.message(msgspec.to_builtins(envelope))
        self._unsent.append((memoryview(data), list((fds or {}).values())))
        self.backlog += len(data)
        if len(self._unsent) == 1:
            self._write()
        elif self.backlog > 16 * self._limit:
            self.close()
        return None

    def _write(self) -> None:
        while self._unsent:
            data, fds = self._unsent[0]
            try:
                count = socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
            except BlockingIOError:
                self._loop.add_writer(self._socket.fileno(), self._write)
                return
            except OSError:
                count = len(data)  # `_read` reports the end, once it has read all that came before
            for fd in fds:
                os.close(fd)
            self.backlog -= count
            self._unsent.popleft()
            if count < len(data):
                self._unsent.appendleft((data[count:], []))
        self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, frames.CHUNK, _MAX_DESCRIPTORS)
        except BlockingIOError:
            return None
        except OSError:
            data, fds = b"", []
        for fd in fds:
            os.set_inheritable(fd, False)
        self._received_fds += fds
        if not data or len(self._received_fds) > 2 * _MAX_DESCRIPTORS:
            return self.close()
        self._decoder.feed(data)
        try:
            for _, payload in self._decoder:
                if not self.closed.is_set():
                    self._take(channel.decode(payload, _Envelope))
        except (ChannelClosedError, frames.FrameTooLargeError) as error:
            _log.warning("a link was closed: %r", error)
            self.close()

    def _take(self, envelope: _Envelope) -> None:
        if (answer := self._waiting.get(envelope.reply or 0)) and not answer.done():
            answer.set_result(envelope)
        elif job := self._serving.get(envelope.cancel or 0):
            job.cancel()
        if envelope.message is None:
            return
        if len(set(envelope.fds)) < len(envelope.fds) or len(envelope.fds) > len(self._received_fds):
            raise ChannelClosedError("a message lacks its descriptors")
        if len(self._serving) >= MAX_CALLS or envelope.id in self._serving:
            raise ChannelClosedError("too many calls are open")
        fds = {name: self._received_fds.popleft() for name in envelope.fds}
        try:
            message = msgspec.convert(envelope.message, self._kinds)
        except (msgspec.ValidationError, UnicodeError) as error:
            close_all(fds)
            _log.warning("a message on a link was not understood: %r", str(error)[:200])
            if envelope.id is not None:
                why = f"the task's runner and the daemon are of different releases ({str(error)[:200]})."
                self._send(_Envelope(reply=envelope.id, error=(why, "Stop the task and resume it.", FAILED)))
            return
        result = self._handler(message, fds)
        if (number := envelope.id) is not None:
            self._serving[number] = job = asyncio.ensure_future(
                result if isinstance(result, Awaitable) else _as_is(result)
            )
            job.add_done_callback(lambda _: self._reply(number))

    def _reply(self, number: int) -> None:
        job = self._serving.pop(number)
        with contextlib.suppress(asyncio.CancelledError):
            try:
                self._send(_Envelope(reply=number, value=msgspec.to_builtins(job.result())))
            except AgentGuardError as failure:
                self._send(_Envelope(reply=number, error=(failure.message, failure.fix, failure.status)))
            except Exception as error:
                if not isinstance(error, OSError | ChannelClosedError):
                    _log.exception("a call failed")
                self._send(_Envelope(reply=number, error=(f"{error}.", "", FAILED)))


async def _as_is(result: object) -> object:
    return result
