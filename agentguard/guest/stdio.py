"""Relays a process's standard streams over a channel, and delivers the daemon's signals to it."""

import contextlib
import json
import os
import select
import signal
from collections import deque
from collections.abc import Iterator
from typing import Any

from agentguard.guest import process_tree, tty_signals
from agentguard.guest.spawn import Streams
from agentguard.protocol import frames

# Output waits here when the daemon is slow. Past this the command blocks, as on any full pipe.
_MAX_UNSENT = 4 * frames.CHUNK
_LARGEST_PIPE = 1024 * 1024


@contextlib.contextmanager
def child_signals() -> Iterator[int]:
    """Yield a descriptor that becomes readable when a child exits or stops."""
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        yield wake_read
    finally:
        forget_child_signals()
        os.close(wake_read)
        os.close(wake_write)


def forget_child_signals() -> None:
    """Undo the SIGCHLD handling that `child_signals` set up."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)


def _wait(readers: list[int], writers: list[int]) -> list[int]:
    """Wait until one of the descriptors is ready, and return the readers that are.

    select(2) takes none above 1023, and in a container process 1 has one for each connection.
    """
    poll = select.poll()
    for fd in {*readers, *writers}:
        poll.register(fd, select.POLLIN * (fd in readers) | select.POLLOUT * (fd in writers))
    return [fd for fd, events in poll.poll() if events & ~select.POLLOUT and fd in readers]


class GuestStdio:
    """A poll loop that relays one process's standard streams to and from the daemon."""

    def __init__(self, link: frames.BlockingChannel, streams: Streams, pid: int) -> None:
        self.status: int | None = None
        self._link = link
        self._streams = streams
        self._pid = pid
        self._unsent = bytearray()
        self._paused = False  # the reader of the output is behind
        self._input: deque[bytes] = deque()

    def run(self, wake: int) -> None:
        """Relay until the process is done. Call `finish` afterwards to send the remaining output."""
        link, streams = self._link, self._streams
        os.set_blocking(link.fd, False)
        self._take_frames()
        while not self._is_done():
            more_readers, more_writers = self._waits_for()
            unpaused = () if self._paused else streams.outputs
            outputs = (*unpaused, *more_readers) if len(self._unsent) < _MAX_UNSENT else ()
            writers = [*[link.fd] * bool(self._unsent), *more_writers]
            if self._input and streams.input is not None:
                writers.append(streams.input)
            readable = _wait([link.fd, wake, *outputs], writers)
            for fd in streams.outputs.keys() & readable:
                self._read_output(fd)
            self._attend(readable)
            if link.fd in readable:
                link.fill()
                self._take_frames()
            if wake in readable:
                os.read(wake, 4096)
                self.reap()
            self._write_input()
            if self._unsent:
                with contextlib.suppress(BlockingIOError):
                    del self._unsent[: os.write(link.fd, self._unsent)]
        os.set_blocking(link.fd, True)

    def _is_done(self) -> bool:
        return self.status is not None

    def _waits_for(self) -> tuple[list[int], list[int]]:
        """Return further descriptors to select for reading and for writing, which `_attend` handles."""
        return [], []

    def _attend(self, readable: list[int]) -> None:
        pass

    def finish(self) -> None:
        """Send the output written so far, up to a limit, since a leftover process may write forever."""
        for fd in list(self._streams.outputs):
            most = len(self._unsent) + _LARGEST_PIPE
            while len(self._unsent) < most and self._read_output(fd):
                pass
        frames.write_all(self._link.fd, bytes(self._unsent))
        self._unsent.clear()

    def _read_output(self, fd: int) -> bool:
        try:
            data = os.read(fd, frames.CHUNK)
        except OSError:
            return False
        if data:
            self._unsent += frames.frame(self._streams.outputs[fd], data)
        else:
            self._close_output(fd)
        return bool(data)

    def _close_output(self, fd: int) -> None:
        del self._streams.outputs[fd]
        os.close(fd)

    def reap(self) -> None:
        """Reap exited children, record the process's exit status, and report if it was suspended."""
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if pid != self._pid:
                    continue
                if os.WIFSTOPPED(status):
                    self._unsent += frames.message({"event": "suspended"})
                else:
                    code = os.waitstatus_to_exitcode(status)
                    self.status = code if code >= 0 else 128 - code

    def _write_input(self) -> None:
        """Write queued input, acknowledging each piece so that the sender never runs far ahead of the command."""
        while self._input:
            if (rest := self._write_piece(self._input[0])) is not None:
                self._input[0] = rest
                return
            self._input.popleft()
            self._unsent += frames.message({"event": "consumed"})

    def _write_piece(self, piece: bytes) -> bytes | None:
        """Write to the command's stdin; an empty piece means EOF.

        Return the unwritten rest, or None if none is left.
        """
        streams = self._streams
        if streams.input is None:
            return None
        try:
            if piece or streams.input == streams.master:
                return piece[os.write(streams.input, piece or b"\x04") :] or None
        except BlockingIOError:
            return piece
        except OSError:
            if streams.input == streams.master:
                return None
        os.close(streams.input)
        streams.input = None
        return None

    def _take_frames(self) -> None:
        for kind, payload in self._link.buffered():
            self._take(kind, payload)

    def _take(self, kind: int, payload: bytes) -> None:
        if kind == frames.STDIN:
            self._take_input(payload)
        else:
            self._obey(json.loads(payload))

    def _take_input(self, piece: bytes) -> None:
        streams = self._streams
        by_hand = piece and streams.signals_by_hand and streams.input == streams.master
        if by_hand and streams.slave is not None and not (piece := tty_signals.without_signals(streams.slave, piece)):
            self._unsent += frames.message({"event": "consumed"})
        else:
            self._input.append(piece)

    def _obey(self, request: dict[str, Any]) -> None:
        streams = self._streams
        if request["op"] == "resize":
            streams.resize(request["rows"], request["columns"])
            if (request.get("redraw") or streams.signals_by_hand) and streams.slave is not None:
                with contextlib.suppress(OSError):
                    process_tree.send(-os.tcgetpgrp(streams.slave), signal.SIGWINCH)
        elif request["op"] == "signal":
            with contextlib.suppress(ProcessLookupError):
                process_tree.send(-os.getpgid(self._pid), request["number"])
        elif request["op"] in ("pause", "unpause"):
            self._paused = request["op"] == "pause"
        elif request["op"] == "close":
            # The stream's reader has gone, so let the command get SIGPIPE.
            self._close_outputs(request["stream"])

    def _close_outputs(self, kind: int) -> None:
        for fd, its_kind in list(self._streams.outputs.items()):
            if its_kind == kind != frames.TERMINAL:
                self._close_output(fd)
