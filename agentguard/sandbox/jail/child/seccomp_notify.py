"""Receives the system calls that a jail's filter passes on (seccomp_unotify(2)), in the jail's monitor.

A program's arguments are read from memory that its process can change before the kernel reads it. So what
is decided on them guards against mistakes, and is no boundary. Every other call here is always refused.
"""

import _thread
import contextlib
import errno
import fcntl
import os
import resource
import select
import struct
from collections.abc import Mapping

from agentguard.guest import rlimits
from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import started_program

MAX_ARGUMENTS = 1024
MAX_ARGUMENT_BYTES = 32 * 1024

_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTIFICATION = struct.Struct("=QI4xi12x3Q24x")
_RESPONSE = struct.Struct("=QqiI")
_WORD = struct.Struct("=Q")
_CONTINUE = _WAKE_ON_THE_SAME_PROCESSOR = 1
_BLOCK = 4096  # no page is smaller
_PATH_MAX = 4096
_RECEIVERS = 3
_SLICE_NANOSECONDS = 100_000  # the shortest: of threads that wake together, the scheduler runs such a one first

# The kinds of frame on `events`. FORBIDDEN has a call's name. The others have PROGRAM_HEADER, and then the path and the
# arguments, with a NUL between each two.
FORBIDDEN, STARTED, TO_DECIDE = range(3)
PROGRAM_HEADER = struct.Struct("=Q?")  # the notification's id, and whether the arguments are complete


class _Memory:
    """Reads a program's path and arguments from the process that starts it, for one thread."""

    def __init__(self) -> None:
        self._read = syscalls.ProcessMemoryReader(_BLOCK).read
        self._pid = 0
        self._blocks: dict[int, bytes] = {}

    def path(self, pid: int, address: int) -> bytes:
        """Turn to another call, and read its path. Raise OSError if the memory cannot be read."""
        self._pid, self._blocks = pid, {}
        return self._text(address, _PATH_MAX)

    def _block(self, start: int) -> bytes:
        self._blocks[start] = block = self._read(self._pid, start)
        return block

    def _text(self, address: int, most: int) -> bytes:
        found, start = b"", address - (offset := address % _BLOCK)
        while len(found) < most:
            block = self._blocks.get(start) or self._block(start)
            if (end := block.find(0, offset)) >= 0:
                return (found + block[offset:end])[:most]
            found, start, offset = found + block[offset:], start + _BLOCK, 0
        return found[:most]

    def arguments(self, array: int) -> tuple[list[bytes], bool]:
        """Read a NULL-terminated array of strings, up to the limits. Also return whether it is complete."""
        found: list[bytes] = []
        room = MAX_ARGUMENT_BYTES
        while array and room and len(found) < MAX_ARGUMENTS:
            start = array - (offset := array % _BLOCK)
            block = self._blocks.get(start) or self._block(start)
            if offset > _BLOCK - _WORD.size:  # a pointer that is not aligned
                block += self._block(start + _BLOCK)
            if not (address := _WORD.unpack_from(block, offset)[0]):
                return found, True
            found.append(text := self._text(address, room))
            array, room = array + _WORD.size, room - len(text)
        return found, not array


class NotificationReceiver:
    """Receives a jail's seccomp notifications, and reports each as a frame on the socket `events`.

    A signal can interrupt a call until it has been received, and shells do not retry an exec. So threads block in the
    kernel to receive each call at once. With `decided`, a program's exec is left for the reader of `events` to answer.
    With `proc`, programs are seen at their arch_prctl(2) instead, which no signal can fail: they have no handler yet.
    One thread is then enough, and each further one would be woken for nothing.
    A program waits for all that is done here, so it is little: the reader decodes.
    """

    def __init__(
        self, listener: int, events: int, root: int, proc: int | None, names: Mapping[int, str], *, decided: bool
    ) -> None:
        self._listener, self._root, self._proc, self._names, self._decided = listener, root, proc, names, decided
        self._events, self._sending = events, _thread.allocate_lock()
        # The guest's own processes still have our value of this limit, and may start anything.
        # If that value is the command's mark too, the two cannot be told apart, and every process is checked.
        own = resource.getrlimit(rlimits.MARK)
        self._unmarked = None if own == rlimits.MARKED else own

    def start(self) -> None:
        with contextlib.suppress(OSError):  # before Linux 6.6
            fcntl.ioctl(self._listener, _SET_FLAGS, _WAKE_ON_THE_SAME_PROCESSOR)
        for _ in range(_RECEIVERS if self._proc is None else 1):
            _thread.start_new_thread(self._receive, ())

    def _receive(self) -> None:
        ended, memory, empty = select.poll(), _Memory(), bytes(_NOTIFICATION.size)
        ended.register(self._listener, 0)
        with contextlib.suppress(OSError):
            syscalls.set_time_slice(_SLICE_NANOSECONDS)
        while True:
            try:
                received = fcntl.ioctl(self._listener, _RECEIVE, empty)
            except OSError:
                if ended.poll(0):
                    return
                continue
            identifier, pid, number, *words = _NOTIFICATION.unpack(received)
            refusal: int | None = errno.EPERM
            try:
                refusal = self._judge(identifier, pid, number, words, memory)
            except ConnectionError:
                pass
            finally:
                if refusal is not None:
                    answer(self._listener, identifier, refusal)

    def _report(self, kind: int, payload: bytes) -> None:
        """Send a frame. This blocks while the reader is behind, and so slows the jail's programs down."""
        with self._sending:
            frames.write_all(self._events, frames.frame(kind, payload))

    def _judge(self, identifier: int, pid: int, number: int, words: list[int], memory: _Memory) -> int | None:
        """Decide on a call. Return an errno to refuse it, 0 to let it continue, or None if it is answered later."""
        if (name := self._names.get(number)) not in ("execve", "execveat", "arch_prctl"):
            self._report(FORBIDDEN, (name or f"call {number}").encode())
            return errno.EPERM
        try:
            if resource.prlimit(pid, rlimits.MARK) == self._unmarked:
                return 0
        except OSError:
            pass
        path_address, argv_address = words[:2] if name == "execve" else words[1:]
        try:
            if self._proc is not None:
                path, arguments, whole = started_program.read(self._proc, pid, memory.path, MAX_ARGUMENT_BYTES)
            elif _is_absent(self._root, path := memory.path(pid, path_address)):
                return errno.ENOENT
            else:
                arguments, whole = memory.arguments(argv_address)
        except OSError as error:
            if error.errno == errno.EFAULT and self._proc is None:
                return errno.EFAULT
            path, arguments, whole = b"", [], False
        # If the caller has died, its pid may belong to another process by now.
        if not is_waiting(self._listener, identifier):
            return errno.EPERM
        program = PROGRAM_HEADER.pack(identifier, whole) + b"\0".join((path, *arguments))
        self._report(TO_DECIDE if self._decided else STARTED, program)
        return None if self._decided else 0


def answer(listener: int, identifier: int, refusal: int) -> None:
    """Fail a call with the errno `refusal`, or with 0 let it continue."""
    try:
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identifier, 0, -refusal, 0 if refusal else _CONTINUE))
    except OSError:
        return  # the caller has died, or was interrupted


def is_waiting(listener: int, identifier: int) -> bool:
    try:
        fcntl.ioctl(listener, _IS_VALID, _WORD.pack(identifier))
    except OSError:
        return False
    return True


def _is_absent(root: int, path: bytes) -> bool:
    """Tell whether `path` is missing in the jail, so that the misses of a PATH search are not reported as programs."""
    if not path.startswith(b"/") or path.startswith((b"/proc/", b"/dev/")) or os.access(path, os.F_OK):
        return False
    try:
        os.close(syscalls.openat2_in_root(root, path, os.O_PATH | os.O_NOFOLLOW))
    except OSError as error:
        return error.errno == errno.ENOENT
    return False
