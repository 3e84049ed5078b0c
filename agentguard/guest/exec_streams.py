"""Process 1's end of the lanes. Each is a process of its own, whose stream of frames travels within the channel.

A lane is read only as far as the daemon has made room for it, so one that nobody reads holds up no other.
"""

import contextlib
import os
import signal
import socket
from typing import Any

from agentguard.guest import exec_worker, process_tree
from agentguard.guest.stdio import forget_child_signals
from agentguard.protocol.frames import CHUNK, LANE, LANE_NUMBER, LANE_WINDOW, BlockingChannel, frame
from agentguard.util.fds import close_all_but


class _Lane:
    def __init__(self, fd: int, pid: int) -> None:
        self.fd, self.pid = fd, pid
        self.room = LANE_WINDOW
        self.unwritten = bytearray()

    def write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            try:
                del self.unwritten[: os.write(self.fd, self.unwritten)]
            except ConnectionError:
                self.unwritten.clear()  # its end is noticed by reading


def _frame(number: int, piece: bytes) -> bytes:
    return frame(LANE, LANE_NUMBER.pack(number) + piece)


class ExecWorkers:
    def __init__(self, task: dict[str, Any]) -> None:
        """`task` is the request that ran the task's command, whose settings every other command shares."""
        self._task = task
        self._open: dict[int, _Lane] = {}

    def open(self, number: int) -> bytes:
        """Returns the frame that ends it, if there is no process to be had."""
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                if (pid := os.fork()) == 0:
                    self._work(theirs.fileno())
                ours.setblocking(False)
                self._open[number] = _Lane(ours.detach(), pid)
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

    def widen(self, number: int, count: int) -> None:
        if lane := self._open.get(number):
            lane.room += count

    def deliver(self, payload: bytes) -> None:
        (number,), piece = LANE_NUMBER.unpack_from(payload), payload[LANE_NUMBER.size :]
        if (lane := self._open.get(number)) and piece:
            lane.unwritten += piece
            lane.write()
        elif lane:
            os.close(self._open.pop(number).fd)
            process_tree.send(lane.pid, signal.SIGCONT)  # if something has stopped it, it would never see that

    def waits_for(self) -> tuple[list[int], list[int]]:
        lanes = self._open.values()
        return [lane.fd for lane in lanes if lane.room], [lane.fd for lane in lanes if lane.unwritten]

    def carry(self, readable: list[int]) -> bytes:
        """The frames for the daemon."""
        frames = b""
        for number, lane in list(self._open.items()):
            if lane.unwritten:
                lane.write()
            if lane.fd not in readable:
                continue
            try:
                piece = os.read(lane.fd, min(lane.room, 4 * CHUNK))
            except BlockingIOError:
                continue
            except OSError:
                piece = b""
            lane.room -= len(piece)
            frames += _frame(number, piece)
            if not piece:
                os.close(self._open.pop(number).fd)
        return frames
