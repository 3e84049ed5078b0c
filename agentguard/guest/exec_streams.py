"""Process 1's end of the streams within its channel. Each leads to a worker process, so the command is not held up."""

import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from agentguard.guest import exec_worker, handlers, process_tree
from agentguard.guest.stdio import forget_child_signals
from agentguard.protocol.frames import BlockingChannel
from agentguard.protocol.mux import NestedMux
from agentguard.util.fds import close_all_but


class StreamWorkers:
    """Forks the workers. It is its mux's Loop, within the command's select loop."""

    def __init__(self, task: dict[str, Any], write: Callable[[bytes], None]) -> None:
        """`task` is the request that ran the task's command, whose settings every other command shares."""
        self.readers: dict[int, Callable[[], object]] = {}
        self.writers: dict[int, Callable[[], object]] = {}
        self._task, self._mux = task, NestedMux(self, write)
        self._pids: dict[int, int] = {}  # by stream

    def add_reader(self, fd: int, callback: Callable[[], object]) -> None:
        self.readers[fd] = callback

    def add_writer(self, fd: int, callback: Callable[[], object]) -> None:
        self.writers[fd] = callback

    def remove_reader(self, fd: int) -> None:
        self.readers.pop(fd, None)

    def remove_writer(self, fd: int) -> None:
        self.writers.pop(fd, None)

    def attend(self, readable: list[int]) -> None:
        """Write what is pending to the workers, and read those that are ready."""
        for callbacks, ready in ((self.writers, list(self.writers)), (self.readers, readable)):
            for fd in ready:
                if fd in callbacks:
                    callbacks[fd]()

    def open(self, number: int, request: dict[str, Any] | None) -> None:
        """Fork a worker that answers `request`, or without one serves exec requests. At a limit, end the stream."""
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                if (pid := os.fork()) == 0:
                    self._work(theirs.fileno(), request)
                self._mux.attach(number, socket.socket(fileno=ours.detach()))
                self._pids[number] = pid
        except OSError:
            self._mux.reset(number)

    def _work(self, fd: int, request: dict[str, Any] | None) -> None:
        try:
            forget_child_signals()
            close_all_but(fd)
            if request:
                handlers.answer(BlockingChannel(fd), request)
            else:
                exec_worker.serve(BlockingChannel(fd), self._task)
        finally:
            os._exit(0)

    def deliver(self, payload: bytes) -> None:
        self._mux.unwrap(payload)
        for number in [number for number in self._pids if not self._mux.is_open(number)]:
            process_tree.send(self._pids.pop(number), signal.SIGCONT)  # a stopped worker would never see the end

    def close(self) -> None:
        self._mux.drop_all()
