"""Writing a recording's file."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.proxy.recording.format import End, Header, Last, Line, Request, encode

MAX_FILE_BYTES = 4 * 1024**3
_QUICK_BYTES = 64 * 1024  # of a request that is redacted on the event loop


def _cannot_record(path: str, error: OSError) -> AgentGuardError:
    return AgentGuardError(f"cannot record to {path}: {error.strerror}.", "Name another file.")


def create(path: str) -> int:
    """Create a recording's empty file, and return its descriptor."""
    try:
        return os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    except OSError as error:
        raise _cannot_record(path, error) from None


class RecordingWriter:
    """Appends lines to a new recording, and stops with a warning at the size limit or a write error."""

    def __init__(self, path: str, fd: int, first: Header, warn: Callable[[str, str], object]) -> None:
        self.exchanges = 0
        self._path, self._warn = path, warn
        self._size = 0
        self._thread = ThreadPoolExecutor(1)  # so a task takes one core at most
        self._redacting: deque[Future[Request]] = deque()
        try:
            self._fd: int | None = fd
            frames.write_all(self._fd, encode(first))
        except OSError as error:
            raise _cannot_record(path, error) from None

    def write(self, line: Line) -> None:
        if self._fd is None:
            return
        self.exchanges += isinstance(line, End)
        self._size += len(text := encode(line))
        why = f"it has reached its limit of {MAX_FILE_BYTES >> 30} GiB"
        try:
            if self._size <= MAX_FILE_BYTES:
                frames.write_all(self._fd, text)
                return
        except OSError as error:
            why = error.strerror or "it cannot be written"
        self._stop()
        self._warn(self._path, f"the recording ends here: {why}")

    def write_request(self, redacted: Callable[[], Request], size: int) -> None:
        """Redact and write a request. A large one is redacted in a thread, so its line may follow its response's."""
        if size <= _QUICK_BYTES or self._fd is None:
            self.write(redacted())
        else:
            self._redacting.append(job := self._thread.submit(redacted))
            asyncio.wrap_future(job).add_done_callback(lambda _: self._write_redacted())

    def _write_redacted(self) -> None:
        while self._redacting and self._redacting[0].done():
            self.write(self._redacting.popleft().result())

    async def caught_up(self) -> None:
        """Wait until the requests so far are written. Callers do so before reading more, for backpressure."""
        if self._redacting:
            await asyncio.wait([asyncio.wrap_future(self._redacting[-1])])

    def close(self) -> None:
        self._thread.shutdown()
        self._write_redacted()
        self.write(Last())
        self._stop()

    def _stop(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None
