"""The daemon's handle on a gate worker. All calls block, and nothing that the worker sends is trusted."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Protocol

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.gate import worker_messages as messages
from agentguard.git.command import CANCELLER
from agentguard.git.mirror import link_or_copy
from agentguard.git.repository import read_optional
from agentguard.protocol import channel, frames
from agentguard.protocol.channel import ChannelClosedError
from agentguard.util import atomic, timeouts

REQUEST_SECONDS = timeouts.scaled(600)
MAX_DATA_BYTES = 4 * 1024**3  # of one request

Answerer = Callable[[messages.Query], object]


class WorkerError(AgentGuardError):
    """The worker was ended, died, took too long or broke the protocol."""


class Connection(Protocol):
    """A running worker. Any thread may use it, except the event loop's, which may only call `close`."""

    directory: str
    """The host directory that the worker sees, read-only, as its input."""

    def send(self, fields: dict[str, Any]) -> None: ...

    def receive(self, seconds: float) -> tuple[int, bytes]:
        """Return the next frame. Raise ChannelClosedError or TimeoutError."""

    def close(self) -> None:
        """Kill the worker, without waiting."""


class Worker:
    """One job's worker, which starts at the first request and can read only the objects that it has been given."""

    def __init__(self, connect: Callable[[], Connection], repositories: Iterable[str]) -> None:
        self._connect = connect
        self._pending = list(repositories)
        self._connection: Connection | None = None
        self._shallow: set[str] = set()
        self._lock = threading.RLock()
        self._ended = ""

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.end("its job is over")

    def end(self, why: str) -> None:
        """Kill the worker, and make the present request and all later ones fail. This does not block."""
        self._ended = self._ended or why
        if self._connection:
            self._connection.close()

    def raise_if_ended(self) -> None:
        if self._ended:
            raise WorkerError(f"the gate's worker was ended: {self._ended}")

    def start(self) -> None:
        """Start the worker ahead of its first request."""
        with self._lock:
            self._started()

    def show(self, *repositories: str) -> None:
        """Give the worker the objects that these bare repositories of the daemon's have now."""
        with self._lock:
            self._pending += repositories

    def add_shallow(self, repository: str) -> None:
        """Have the worker's history end where that of a bare repository does."""
        with self._lock:
            if new := set(read_optional(os.path.join(repository, "shallow")).split()) - self._shallow:
                self._shallow |= new
                text = "".join(f"{oid}\n" for oid in sorted(self._shallow))
                atomic.replace(os.path.join(self._started().directory, "shallow"), text.encode())

    @contextlib.contextmanager
    def input_file(self) -> Iterator[tuple[str, str]]:
        """Yield a new name in the worker's input, and the path at which to make that file."""
        with self._lock:
            name = f"incoming-{os.urandom(8).hex()}"
            yield name, os.path.join(self._started().directory, name)

    def index_copy(self, file: IO[bytes], start: int, *, strict: bool) -> None:
        """Add the objects of the pack, which may be thin, that starts at the offset `start` of `file`."""
        with self.input_file() as (name, path):
            file.seek(start)
            with open(path, "wb") as copy:
                shutil.copyfileobj(file, copy)
            self.call(messages.IndexPack(name, strict=strict, thin=True), None)
            os.unlink(path)

    def _started(self) -> Connection:
        self.raise_if_ended()
        if not self._connection:
            self._connection = self._connect()
            if self._ended:
                self._connection.close()
                self.raise_if_ended()
        while self._pending:
            for part in ("objects", "lists"):
                _link_files(os.path.join(self._pending[-1], part), os.path.join(self._connection.directory, part))
            self.add_shallow(self._pending.pop())
        return self._connection

    def call(
        self,
        request: messages.Message,
        kind: object,
        *,
        out: IO[bytes] | None = None,
        most: int = MAX_DATA_BYTES,
        answer: Answerer | None = None,
    ) -> Any:
        """Make a request, and return its result, which must have the type `kind`.

        Up to `most` bytes of data go to `out`, and queries to `answer`. Without these, the worker may send none.
        """
        with self._lock:
            if canceller := CANCELLER.get():
                canceller.on_cancel(lambda: self.end("its request was given up"))
            try:
                connection = self._started()
                connection.send(msgspec.to_builtins(request))
                return msgspec.convert(self._converse(connection, out, most, answer), kind)
            except (ChannelClosedError, TimeoutError, msgspec.ValidationError, UnicodeError) as error:
                self.raise_if_ended()
                self.end(why := _explain(error))
                raise WorkerError(f"the gate's worker failed: {why}", "Try again.") from None
            except OSError:
                self.raise_if_ended()  # which has deleted its input
                self.end("its input or its data could not be stored")
                raise

    def _converse(self, connection: Connection, out: IO[bytes] | None, most: int, answer: Answerer | None) -> object:
        deadline = time.monotonic() + REQUEST_SECONDS
        while True:
            kind, payload = connection.receive(deadline - time.monotonic())
            if kind != frames.MESSAGE:
                if not out or (most := most - len(payload)) < 0:
                    raise msgspec.ValidationError("too much data")
                out.write(payload)
                continue
            said = msgspec.convert(channel.parse(payload), messages.Result | messages.Failure | messages.Query)
            if out:
                out.flush()
            if isinstance(said, messages.Result):
                return said.value
            if isinstance(said, messages.Failure):
                raise AgentGuardError(said.message, said.fix)
            if not answer:
                raise msgspec.ValidationError("a query out of turn")
            try:
                connection.send(msgspec.to_builtins(messages.Result(answer(said))))
            except AgentGuardError:
                self.end("a query of its has failed")
                raise


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"it took more than {REQUEST_SECONDS} seconds"
    if isinstance(error, ChannelClosedError):
        return f"it was killed, or ran out of memory ({error})"
    return f"it sent a bad message ({str(error)[:200]})"


def _link_files(source: str, destination: str) -> None:
    """Hard-link the files below a directory that only the daemon writes, without git's `info`."""
    for folder, folders, names in os.walk(source):
        folders[:] = [name for name in folders if name != "info"]
        os.makedirs(there := destination + folder.removeprefix(source), exist_ok=True)
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a temporary file
                link_or_copy(os.path.join(folder, name), os.path.join(there, name))
