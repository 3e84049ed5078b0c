"""The sandbox's end of the transport: process 1 under the sandbox's own kernel. All network traffic leaves by it."""

import contextlib
import errno
import functools
import itertools
import json
import os
import resource
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from agentguard.protocol import docker, frames, mux

_LOOPBACK_INDEX = 1
_SO_ORIGINAL_DST = 80


def serve(source: int, sink: int, supervise: Callable[[frames.BlockingChannel, int], None]) -> NoReturn:
    """Serve the transport, and run `supervise` in a child with its channel to the daemon and the guest's channel."""
    ends = {number: socket.socketpair() for number in (mux.GUEST_STREAM, mux.SUPERVISOR_STREAM)}
    if os.fork() == 0:
        for fd in (source, sink, *(ours.detach() for ours, _ in ends.values())):
            os.close(fd)
        link = frames.BlockingChannel(ends[mux.SUPERVISOR_STREAM][1].detach())
        with reported(link):
            supervise(link, ends[mux.GUEST_STREAM][1].detach())
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for _, theirs in ends.values():
        theirs.close()
    relay(source, sink, {number: ours for number, (ours, _) in ends.items()})()


def relay(
    source: int, sink: int, streams: dict[int, socket.socket], timeout: float | None = None
) -> Callable[[], NoReturn]:
    """Greet the daemon, and return the function that serves the transport. That exits after `timeout` of silence."""
    # This blocks until the daemon is there. A serial port that is read before then seems to have ended.
    frames.write_all(sink, frames.message({"event": "hello"}))
    network = _Network(source, sink)
    for number, ours in streams.items():
        network.mux.attach(number, ours)
    return functools.partial(network.loop.run, timeout and timeout / mux.KEEPALIVES, network.mux.keep_alive)


class reported(contextlib.AbstractContextManager[None]):
    """A context that exits the forked process when it ends, after reporting any exception to the daemon."""

    def __init__(self, link: frames.BlockingChannel) -> None:
        self._link = link

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> NoReturn:
        try:
            if error and not isinstance(error, EOFError):
                self._link.send_message(event="failed", reason=f"{type(error).__name__}: {error}"[-2000:])
        finally:
            os._exit(0)


class _Loop:
    """The part of an event loop that the mux needs. Importing asyncio would take longer than booting the kernel."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._writers: dict[int, Callable[[], object]] = {}

    def _update(self, fd: int) -> None:
        if events := select.POLLIN * (fd in self._readers) | select.POLLOUT * (fd in self._writers):
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)

    def add_reader(self, fd: int, callback: Callable[[], object]) -> None:
        self._readers[fd] = callback
        self._update(fd)

    def add_writer(self, fd: int, callback: Callable[[], object]) -> None:
        self._writers[fd] = callback
        self._update(fd)

    def remove_reader(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._update(fd)

    def remove_writer(self, fd: int) -> None:
        if self._writers.pop(fd, None):
            self._update(fd)

    def run(self, interval: float | None, tick: Callable[[], None]) -> NoReturn:
        """Run for good. With an `interval`, call `tick` that often, however busy the descriptors are."""
        due = 0.0
        while True:
            if interval and time.monotonic() >= due:
                due = time.monotonic() + interval
                tick()
            for fd, events in self._poll.poll(max(due - time.monotonic(), 0) * 1000 if interval else None):
                if events & ~select.POLLOUT and fd in self._readers:
                    self._readers[fd]()
                if events & ~select.POLLIN and fd in self._writers:
                    self._writers[fd]()


class _Network:
    def __init__(self, source: int, sink: int) -> None:
        self.loop = _Loop()
        self.mux = mux.Mux(self.loop, source, sink, self._on_frame, sys.exit)
        self._numbers = itertools.count(3, 2)
        self._datagrams: socket.socket | None = None

    def _say(self, **fields: object) -> None:
        self.mux.send(frames.MESSAGE, json.dumps(fields).encode())

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == mux.DATAGRAM and self._datagrams:
            address, port = mux.SENDER.unpack_from(payload)
            with contextlib.suppress(OSError):
                self._datagrams.sendto(payload[mux.SENDER.size :], (socket.inet_ntoa(address), port))
            return
        request: dict[str, Any] = json.loads(payload)
        number, port = request["number"], request["port"]
        if request["op"] == "connect":
            # Node's servers bind `localhost` to ::1 only.
            addresses = [address] if (address := request.get("address")) else ["127.0.0.1", "::1"]
            self._connect(number, port, addresses, errno.ECONNREFUSED)
            return
        try:
            (self._listen if request["op"] == "listen" else self._bind)(number, request["address"], port)
        except OSError as error:
            self._say(event="answer", number=number, errno=error.errno or errno.EINVAL)
        else:
            self._say(event="answer", number=number, errno=0)

    def _listen(self, number: int, address: str, port: int) -> None:
        listener = _socket(address, socket.SOCK_STREAM)
        if listener.family == socket.AF_INET and not address.startswith(("127.", "0.")):
            _add_address(address)
        # Shared between our own sockets, so that one address can be served beside all the others.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((address, port))
        listener.listen(512)
        self.loop.add_reader(listener.fileno(), functools.partial(self._accept, number, listener))

    def _accept(self, number: int, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            (address, port, *_), stream, dialled = connection.getsockname(), next(self._numbers), {}
            if port == docker.REDIRECT_PORT and listener.getsockname()[0] == "0.0.0.0":
                dialled["port"] = int.from_bytes(connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)[2:4])
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._say(event="accepted", listener=number, stream=stream, address=address, **dialled)
            self.mux.attach(stream, connection)

    def _bind(self, number: int, address: str, port: int) -> None:
        self._datagrams = made = _socket(address, socket.SOCK_DGRAM)
        made.bind((address, port))
        self.loop.add_reader(made.fileno(), functools.partial(self._forward, made))

    def _forward(self, datagrams: socket.socket) -> None:
        with contextlib.suppress(OSError):
            packet, (address, port) = datagrams.recvfrom(1500)
            if not self.mux.busy:
                self.mux.send(mux.DATAGRAM, mux.SENDER.pack(socket.inet_aton(address), port) + packet)

    def _connect(self, number: int, port: int, addresses: list[str], code: int) -> None:
        if not addresses:
            self._say(event="answer", number=number, errno=code)
            return
        try:
            connection = _socket(addresses[0], socket.SOCK_STREAM)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(BlockingIOError):
                connection.connect((addresses[0], port))
        except OSError:
            self._connect(number, port, addresses[1:], code)
            return

        def settled() -> None:
            self.loop.remove_writer(connection.fileno())
            if failed := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                connection.close()
                self._connect(number, port, addresses[1:], failed)
            else:
                self._say(event="answer", number=number, errno=0)
                self.mux.attach(number, connection)

        self.loop.add_writer(connection.fileno(), settled)


def _socket(address: str, kind: int) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind | socket.SOCK_NONBLOCK)


def _add_address(address: str) -> None:
    """Add an IPv4 address to the loopback interface, by netlink, since gVisor lacks the ioctl."""
    new_address, request_ack_create, local = 20, 0x405, 2
    body = struct.pack("4BI2H4s", socket.AF_INET, 32, 0, 0, _LOOPBACK_INDEX, 8, local, socket.inet_aton(address))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        netlink.send(struct.pack("I2H2I", 16 + len(body), new_address, request_ack_create, 1, 0) + body)
        code = -struct.unpack_from("i", netlink.recv(4096), 16)[0]
    if code not in (0, errno.EEXIST):
        raise OSError(code, os.strerror(code))
