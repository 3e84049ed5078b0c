"""Answers the system calls that a jail's filter passes to the daemon (seccomp_unotify(2)).

A program's arguments are read from memory that its process can change before the kernel reads it. So what
is decided on them guards against mistakes, and is no boundary. Every other call here is always refused.
"""

import _thread
import asyncio
import contextlib
import errno
import fcntl
import functools
import os
import resource
import select
import signal
import struct
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping

from agentguard.guest import rlimits
from agentguard.sandbox import syscalls
from agentguard.sandbox.base import ExecEvent, ExecPolicy
from agentguard.util.aio import run_until

MAX_ARGUMENTS = 1024
MAX_ARGUMENT_BYTES = 32 * 1024

_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = _WAKE_ON_THE_SAME_PROCESSOR = 1
_BLOCK = 4096  # no page is smaller
_PATH_MAX = 4096
_RECEIVERS = 3
_MAX_BACKLOG = 64
_WAKE = signal.SIGURG  # which is ignored by default


class _Memory:
    """Reads another process's memory. Its methods raise OSError."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._blocks: dict[int, bytes] = {}

    def _from(self, address: int) -> bytes:
        start = address - address % _BLOCK
        if start not in self._blocks:
            self._blocks[start] = syscalls.process_vm_readv(self._pid, start, _BLOCK)
        return self._blocks[start][address - start :]

    def _pointer(self, address: int) -> int:
        word = self._from(address)[:8]
        return int.from_bytes(word if len(word) == 8 else (word + self._from(address + len(word)))[:8], "little")

    def text(self, address: int, most: int) -> bytes:
        found = b""
        while len(found) < most:
            piece, ended, _ = self._from(address + len(found)).partition(b"\0")
            found += piece
            if ended:
                break
        return found[:most]

    def texts(self, array: int) -> tuple[list[str], bool]:
        """Read a NULL-terminated array of strings, up to the limits. Also return whether it is complete."""
        found: list[str] = []
        room = MAX_ARGUMENT_BYTES
        while array and room and len(found) < MAX_ARGUMENTS:
            if not (address := self._pointer(array + 8 * len(found))):
                return found, True
            found.append(os.fsdecode(text := self.text(address, room)))
            room -= len(text)
        return found, not array


class SeccompNotifier:
    """Receives and answers a jail's seccomp notifications.

    A signal can interrupt a call until it has been received, and shells do not retry an exec. So threads block in the
    kernel to receive each call at once, which the event loop could not guarantee.
    """

    def __init__(self, listener: int, root: int, names: Mapping[int, str]) -> None:
        self.observer: ExecPolicy | None = None
        self._listener, self._names = listener, names
        self._loop = asyncio.get_running_loop()
        self._waiting: set[asyncio.Task[None]] = set()
        self._unmarked = resource.getrlimit(rlimits.MARK)
        self._closed = False
        self._backlog = threading.Semaphore(_MAX_BACKLOG)
        self._told: deque[Callable[[], object]] = deque()
        self._threads: set[int] = set()
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):  # before Linux 6.6
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THE_SAME_PROCESSOR)
        _be_wakeable()
        with self._lock:
            for _ in range(_RECEIVERS):
                self._threads.add(_thread.start_new_thread(self._receive, (os.dup(listener), os.dup(root))))

    def close(self) -> None:
        self._closed = True
        for job in self._waiting:
            job.cancel()
        os.close(self._listener)
        self._wake()
        self._catch_up()

    def _wake(self) -> None:
        """Signal the receiver threads until they exit. Before Linux 6.11 they stay blocked when the jail has gone."""
        with self._lock:
            for thread in self._threads:
                signal.pthread_kill(thread, _WAKE)
            if self._threads:
                self._loop.call_later(1, self._wake)

    def _receive(self, listener: int, root: int) -> None:
        ended = select.poll()
        ended.register(listener, 0)
        try:
            while not self._closed:
                try:
                    received = syscalls.ioctl(listener, _RECEIVE, _NOTIFICATION.size)
                except OSError:
                    if ended.poll(0):
                        return
                else:
                    identifier, pid, number, *arguments = _NOTIFICATION.unpack(received)
                    refusal: int | None = errno.EPERM
                    try:
                        refusal = self._judge(listener, root, identifier, pid, number, arguments)
                    finally:
                        if refusal is not None:
                            _answer(listener, identifier, refusal)
                    if self._told:
                        with contextlib.suppress(RuntimeError):  # the daemon is ending
                            self._loop.call_soon_threadsafe(self._catch_up)
        finally:
            os.close(listener)
            os.close(root)
            with self._lock:
                self._threads.remove(threading.get_ident())

    def _tell(self, work: Callable[..., object], *arguments: object) -> None:
        """Queue `work` for the event loop, to run once the call is answered. Block while the queue is full."""
        self._backlog.acquire()
        self._told.append(functools.partial(work, *arguments))

    def _catch_up(self) -> None:
        for _ in range(len(self._told)):
            self._backlog.release()
            self._told.popleft()()

    def _judge(self, listener: int, root: int, identifier: int, pid: int, number: int, words: list[int]) -> int | None:
        """Decide on a call. Return an errno to refuse it, 0 to let it continue, or None if it is answered later."""
        observer, name = self.observer, self._names.get(number, f"call {number}")
        if name not in ("execve", "execveat"):
            if observer:
                self._tell(observer.forbidden, name)
            return errno.EPERM
        with contextlib.suppress(OSError):
            # The guest's own processes still have the daemon's value of this limit, and may start anything.
            # If that value is the command's mark too, the two cannot be told apart, and every process is checked.
            limit = resource.prlimit(pid, rlimits.MARK)
            if limit == self._unmarked and self._unmarked != rlimits.MARKED:
                return 0
        path_address, argv_address = words[:2] if name == "execve" else words[1:3]
        try:
            memory = _Memory(pid)
            if _is_absent(root, path := memory.text(path_address, _PATH_MAX)):
                return errno.ENOENT
            program = ExecEvent(os.fsdecode(path), *memory.texts(argv_address))
        except OSError as error:
            if error.errno == errno.EFAULT:
                return errno.EFAULT
            program = ExecEvent("", [], whole=False)
        # If the caller has died, its pid may belong to another process by now.
        if not observer or not _is_waiting(listener, identifier):
            return errno.EPERM
        if not observer.decides:
            self._tell(observer.may_start, program)
            return 0
        self._tell(self._decide, observer, identifier, program)
        return None

    def _decide(self, observer: ExecPolicy, identifier: int, program: ExecEvent) -> None:
        if not self._closed:
            self._waiting.add(job := asyncio.create_task(self._answer_later(observer, identifier, program)))
            job.add_done_callback(self._waiting.discard)

    async def _answer_later(self, observer: ExecPolicy, identifier: int, program: ExecEvent) -> None:
        allowed = False
        try:
            if isinstance(verdict := observer.may_start(program), bool):
                allowed = verdict
            else:
                with contextlib.suppress(ProcessLookupError):
                    allowed = await run_until(_awaited(verdict), self._left(identifier), ProcessLookupError())
        finally:
            if not self._closed:
                _answer(self._listener, identifier, 0 if allowed else errno.EPERM)

    async def _left(self, identifier: int) -> None:
        while not self._closed and _is_waiting(self._listener, identifier):
            await asyncio.sleep(0.5)


async def _awaited(verdict: Awaitable[bool]) -> bool:
    return await verdict


@functools.cache
def _be_wakeable() -> None:
    signal.signal(_WAKE, lambda *_: None)


def _answer(listener: int, identifier: int, refusal: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identifier, 0, -refusal, 0 if refusal else _CONTINUE))


def _is_waiting(listener: int, identifier: int) -> bool:
    try:
        fcntl.ioctl(listener, _IS_VALID, struct.pack("=Q", identifier))
    except OSError:
        return False
    return True


def _is_absent(root: int, path: bytes) -> bool:
    """Tell whether `path` is missing in the jail, so that the misses of a PATH search are not reported as programs."""
    if not path.startswith(b"/") or path.startswith((b"/proc/", b"/dev/")):
        return False
    try:
        os.close(syscalls.openat2_in_root(root, path, os.O_PATH | os.O_NOFOLLOW))
    except OSError as error:
        return error.errno == errno.ENOENT
    return False
