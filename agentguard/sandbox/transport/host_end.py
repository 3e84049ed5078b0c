"""The host's end of the transport. A guest can only answer requests, and offer connections to the proxy."""

import asyncio
import contextlib
import errno
import ipaddress
import itertools
import json
import logging
import os
import socket
from collections import deque
from typing import Annotated, Any, TypeVar

import msgspec

from agentguard.protocol import channel, docker, frames, mux
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.sandbox.base import GUEST_FRAME_LIMIT
from agentguard.util import timeouts

ANSWER_SECONDS = timeouts.scaled(60)
_BACKLOG = 512

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Message(msgspec.Struct, tag_field="event", tag=str.lower, forbid_unknown_fields=True):
    """The base class of the messages from the sandbox's end of the transport and from its supervisor."""


class Hello(Message):
    """The other end is ready."""


class Answer(Message):
    """The result of a request to listen, bind or connect. An `errno` of 0 is success."""

    number: int
    errno: Annotated[int, msgspec.Meta(ge=0, le=4095)]


class Accepted(Message):
    """A listener in the sandbox has accepted a connection, which is now `stream`."""

    listener: int
    stream: Annotated[int, msgspec.Meta(ge=3, lt=2**32)]
    address: Annotated[str, msgspec.Meta(max_length=45)]  # the address that the client connected to
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None  # and the port, if the connection was redirected


class SupervisorDone(Message, tag="done"):
    """The supervisor has completed a request."""


class SupervisorFailed(Message, tag="failed"):
    """The supervisor has failed."""

    reason: Annotated[str, msgspec.Meta(max_length=4000)]


async def expect(supervisor: Channel, kind: type[_T]) -> _T:
    """Receive the supervisor's next message, and raise ChannelClosedError unless it is a `kind`."""
    found: _T | SupervisorFailed = channel.decode((await supervisor.receive())[1], kind | SupervisorFailed)
    if isinstance(found, SupervisorFailed):
        raise ChannelClosedError(found.reason)
    return found


class _Connection(socket.socket):
    name: tuple[str, int]

    def getsockname(self) -> tuple[str, int]:
        return self.name


class _Listener(socket.socket):
    """A stand-in for a listening socket in the sandbox. It is readable while it has a connection to accept."""

    def __init__(self, address: str, port: int) -> None:
        ours, self._bell = socket.socketpair()
        super().__init__(fileno=ours.detach())
        self.setblocking(False)
        self.address, self.port = address, port
        self.waiting: deque[_Connection] = deque()

    def offer(self, connection: _Connection) -> None:
        if not self.waiting:
            self._bell.send(b"+")
        self.waiting.append(connection)

    def accept(self) -> tuple[socket.socket, Any]:
        if not self.waiting:
            raise BlockingIOError
        if len(self.waiting) == 1:
            self.recv(1)
        return self.waiting.popleft(), None

    def close(self) -> None:
        while self.waiting:
            self.waiting.pop().close()
        self._bell.close()
        super().close()


class _Datagrams(socket.socket):
    """A stand-in for the datagram socket in the sandbox."""

    def __init__(self, over: mux.Mux) -> None:
        ours, self._inlet = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(fileno=ours.detach())
        self.setblocking(False)
        self._mux = over

    def offer(self, packet: bytes) -> None:
        with contextlib.suppress(OSError):  # dropped, as by any full socket
            self._inlet.send(packet, socket.MSG_DONTWAIT)

    def recvfrom(self, size: int, flags: int = 0, /) -> tuple[bytes, Any]:
        packet = self.recv(mux.SENDER.size + size)
        address, port = mux.SENDER.unpack_from(packet)
        return packet[mux.SENDER.size :], (socket.inet_ntoa(address), port)

    def sendto(self, data: bytes, receiver: tuple[str, int], /) -> int:  # type: ignore[override]
        if not self._mux.busy:
            self._mux.send(mux.DATAGRAM, mux.SENDER.pack(socket.inet_aton(receiver[0]), receiver[1]) + data)
        return len(data)

    def close(self) -> None:
        self._inlet.close()
        super().close()


class HostEnd:
    """A Loopback over the transport, with the channels to the guest and its supervisor. It owns both descriptors."""

    channel: Channel
    supervisor: Channel

    def __init__(self, source: int, sink: int) -> None:
        self._mux = mux.Mux(asyncio.get_running_loop(), source, sink, self._on_frame, self._on_end)
        self._numbers = itertools.count(4, 2)
        self._asked: dict[int, asyncio.Future[int]] = {}
        self._listeners: dict[int, _Listener] = {}
        self._datagrams: _Datagrams | None = None
        self._greeted = asyncio.Event()
        self._channels: list[Channel] = []
        self._why = ""
        self._ends = []
        for number in (mux.GUEST_STREAM, mux.SUPERVISOR_STREAM):
            ours, theirs = socket.socketpair()
            self._mux.attach(number, theirs)
            self._ends.append(ours)

    async def greeted(self) -> None:
        """Wait for the other end's hello, or for its end."""
        await self._greeted.wait()

    def keep_alive(self) -> None:
        self._mux.keep_alive()

    async def greet(self) -> None:
        """Wait for the other end's hello, and open the channels. Nothing may be sent before that."""
        await self._greeted.wait()
        while self._ends:
            self._channels.append(await Channel.open(self._ends.pop(0).detach(), limit=GUEST_FRAME_LIMIT))
        if self._mux.closed:
            raise ChannelClosedError(self._why or "the wire ended")
        self.channel, self.supervisor = self._channels

    def detach(self) -> tuple[mux.MuxState, dict[str, int]]:
        """Close this end, and return the state and the descriptors with which `attach` goes on."""
        if self.closed:
            raise ChannelClosedError(self._why or "the wire ended")
        state, source, sink = self._mux.detach()
        self.close()
        return state, {"source": source, "sink": sink}

    @classmethod
    async def attach(cls, state: mux.MuxState, fds: dict[str, int]) -> "HostEnd":
        end = cls(fds["source"], fds["sink"])
        end._mux.restore(state)
        end._greeted.set()
        await end.greet()
        return end

    @property
    def closed(self) -> bool:
        return self._mux.closed

    def close(self) -> None:
        self._mux.close("")
        for one in self._channels:
            one.abort()
        while self._ends:
            self._ends.pop().close()

    def _on_end(self, why: str) -> None:
        if why:
            _log.warning("a sandbox's wire was closed: %r", why)
        self._why = why
        self._greeted.set()
        for answer in self._asked.values():
            if not answer.done():
                answer.set_result(errno.ENETDOWN)

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == mux.DATAGRAM and len(payload) >= mux.SENDER.size and self._datagrams:
            self._datagrams.offer(payload)
            return
        if kind != frames.MESSAGE:
            raise mux.ProtocolError(f"a frame of kind {kind} came out of turn")
        try:
            message = channel.decode(payload, Hello | Answer | Accepted)
        except ChannelClosedError as error:
            raise mux.ProtocolError(str(error)) from None
        if isinstance(message, Hello):
            self._greeted.set()
        elif isinstance(message, Accepted):
            self._accept(message)
        elif (answer := self._asked.get(message.number)) and not answer.done():
            answer.set_result(message.errno)

    def _accept(self, message: Accepted) -> None:
        listener = self._listeners.get(message.listener)
        if not listener or message.stream % 2 == 0 or message.stream in self._mux.streams:
            raise mux.ProtocolError("a connection came that nothing listens for")
        try:
            dialled = ipaddress.ip_address(message.address)
        except ValueError:
            raise mux.ProtocolError("a connection came for what is no address") from None
        if listener.address != "0.0.0.0" and dialled != ipaddress.ip_address(listener.address):
            raise mux.ProtocolError("a connection came for another address than its listener's")
        if message.port and (listener.address, listener.port) != ("0.0.0.0", docker.REDIRECT_PORT):
            raise mux.ProtocolError("a connection came for another port than its listener's")
        try:
            if listener.fileno() < 0 or len(listener.waiting) >= _BACKLOG:
                raise ConnectionRefusedError
            connection = self._open(message.stream)
        except OSError:
            self._mux.reset(message.stream)
            return
        connection.name = str(dialled), message.port or listener.port
        listener.offer(connection)

    def _open(self, number: int) -> _Connection:
        if len(self._mux.streams) >= mux.MAX_STREAMS:
            raise OSError(errno.EMFILE, "the sandbox has too many connections")
        ours, theirs = socket.socketpair()
        self._mux.attach(number, theirs)
        connection = _Connection(fileno=ours.detach())
        connection.setblocking(False)
        return connection

    async def _ask(self, made: socket.socket, op: str, number: int, **fields: object) -> None:
        """Send a request and wait for its answer. On failure, close `made` and raise."""
        self._asked[number] = answer = asyncio.get_running_loop().create_future()
        try:
            self._mux.send(frames.MESSAGE, json.dumps({"op": op, "number": number, **fields}).encode())
            if code := errno.ENETDOWN if self._mux.closed else await asyncio.wait_for(answer, ANSWER_SECONDS):
                raise OSError(code, os.strerror(code))
        except BaseException:
            made.close()
            raise
        finally:
            del self._asked[number]

    async def listen(self, address: str, port: int) -> socket.socket:
        listener = self._listeners[number := next(self._numbers)] = _Listener(address, port)
        try:
            await self._ask(listener, "listen", number, address=address, port=port)
        except OSError:
            del self._listeners[number]
            raise
        return listener

    async def datagrams(self, address: str, port: int) -> socket.socket:
        self._datagrams = made = _Datagrams(self._mux)
        await self._ask(made, "datagrams", next(self._numbers), address=address, port=port)
        return made

    async def connect(self, port: int, address: str | None = None) -> socket.socket:
        connection = self._open(number := next(self._numbers))
        try:
            await self._ask(connection, "connect", number, port=port, address=address)
        except BaseException:
            self._mux.reset(number)
            raise
        return connection
