"""Process 1's end of the exec streams. Each has a worker process, whose frames are multiplexed over the channel.

Flow control is credit-based: a stream is read only as far as the daemon has granted, so an unread one blocks no other.
"""

import contextlib
import os
import signal
import socket
from typing import Any

from agentguard.guest import exec_worker, process_tree
from agentguard.guest.stdio import forget_child_signals
from agentguard.protocol.frames import (
    CHUNK,
    EXEC_STREAM,
    EXEC_STREAM_NUMBER,
    EXEC_STREAM_WINDOW,
    BlockingChannel,
    frame,
)
from agentguard.util.fds import close_all_but


class _Worker:
    def __init__(self, fd: int, pid: int) -> None:
        self.fd, self.pid = fd, pid
        self.room = EXEC_STREAM_WINDOW
        self.unwritten = bytearray()

    def write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            try:
                del self.unwritten[: os.write(self.fd, self.unwritten)]
            except ConnectionError:
                self.unwritten.clear()  # its end is noticed by reading


def _frame(number: int, piece: bytes) -> bytes:
    return frame(EXEC_STREAM, EXEC_STREAM_NUMBER.pack(number) + piece)


class ExecWorkers:
    """The worker processes of the open exec streams, by stream number."""

    def __init__(self, task: dict[str, Any]) -> None:
        """Take `task`, the request that ran the task's command, whose settings every other command shares."""
        self._task = task
        self._open: dict[int, _Worker] = {}

    def open(self, number: int) -> bytes:
        """Fork a worker for stream `number`. Return the stream's end frame if that fails, and otherwise no bytes."""
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                if (pid := os.fork()) == 0:
                    self._work(theirs.fileno())
                ours.setblocking(False)
                self._open[number] = _Worker(ours.detach(), pid)
        except OSError:
            return _frame(number, b"")
        return b""

    def _work(self, fd: int) -> None:
        try:
            forget_child_signals()
            close_all_but(fd)
            exec_worker.serve(BlockingChannel(fd), self._task)
        finally:
            os._exit(0)

    def grant_credit(self, number: int, count: int) -> None:
        """Grant a stream `count` more bytes of credit."""
        if exec_stream := self._open.get(number):
            exec_stream.room += count

    def deliver(self, payload: bytes) -> None:
        """Pass the daemon's data to a stream's worker. Empty data closes the stream."""
        (number,), piece = EXEC_STREAM_NUMBER.unpack_from(payload), payload[EXEC_STREAM_NUMBER.size :]
        if (exec_stream := self._open.get(number)) and piece:
            exec_stream.unwritten += piece
            exec_stream.write()
        elif exec_stream:
            os.close(self._open.pop(number).fd)
            process_tree.send(exec_stream.pid, signal.SIGCONT)  # a stopped worker would never see the EOF

    def waits_for(self) -> tuple[list[int], list[int]]:
        """Return the descriptors to select for reading, and those for writing."""
        exec_streams = self._open.values()
        return [exec_stream.fd for exec_stream in exec_streams if exec_stream.room], [
            exec_stream.fd for exec_stream in exec_streams if exec_stream.unwritten
        ]

    def carry(self, readable: list[int]) -> bytes:
        """Write pending input to the workers, read their output, and return it as frames for the daemon."""
        frames = b""
        for number, exec_stream in list(self._open.items()):
            if exec_stream.unwritten:
                exec_stream.write()
            if exec_stream.fd not in readable:
                continue
            try:
                piece = os.read(exec_stream.fd, min(exec_stream.room, 4 * CHUNK))
            except BlockingIOError:
                continue
            except OSError:
                piece = b""
            exec_stream.room -= len(piece)
            frames += _frame(number, piece)
            if not piece:
                os.close(self._open.pop(number).fd)
        return frames
