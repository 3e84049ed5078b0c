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

MAX_ARGUMENTS = 1024
MAX_ARGUMENT_BYTES = 32 * 1024

_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = _WAKE_ON_THE_SAME_PROCESSOR = 1
_BLOCK = 4096  # no page is smaller
_PATH_MAX = 4096
_RECEIVERS = 3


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


class NotificationReceiver:
    """Receives a jail's seccomp notifications, and reports each as a message on the socket `events`.

    A signal can interrupt a call until it has been received, and shells do not retry an exec. So threads block in the
    kernel to receive each call at once. With `decided`, a program's exec is left for the reader of `events` to answer.
    """

    def __init__(self, listener: int, events: int, root: int, names: Mapping[int, str], *, decided: bool) -> None:
        self._listener, self._root, self._names, self._decided = listener, root, names, decided
        self._events, self._sending = frames.BlockingChannel(events), _thread.allocate_lock()
        self._unmarked = resource.getrlimit(rlimits.MARK)

    def start(self) -> None:
        with contextlib.suppress(OSError):  # before Linux 6.6
            fcntl.ioctl(self._listener, _SET_FLAGS, _WAKE_ON_THE_SAME_PROCESSOR)
        for _ in range(_RECEIVERS):
            _thread.start_new_thread(self._receive, ())

    def _receive(self) -> None:
        ended = select.poll()
        ended.register(self._listener, 0)
        while True:
            try:
                received = syscalls.ioctl(self._listener, _RECEIVE, _NOTIFICATION.size)
            except OSError:
                if ended.poll(0):
                    return
                continue
            identifier, pid, number, *arguments = _NOTIFICATION.unpack(received)
            refusal: int | None = errno.EPERM
            try:
                with contextlib.suppress(ConnectionError):
                    refusal = self._judge(identifier, pid, number, arguments)
            finally:
                if refusal is not None:
                    answer(self._listener, identifier, refusal)

    def _report(self, **fields: object) -> None:
        """Send a message. This blocks while the reader is behind, and so slows the jail's programs down."""
        with self._sending:
            self._events.send_message(**fields)

    def _judge(self, identifier: int, pid: int, number: int, words: list[int]) -> int | None:
        """Decide on a call. Return an errno to refuse it, 0 to let it continue, or None if it is answered later."""
        name = self._names.get(number, f"call {number}")
        if name not in ("execve", "execveat"):
            self._report(forbidden=name)
            return errno.EPERM
        with contextlib.suppress(OSError):
            # The guest's own processes still have our value of this limit, and may start anything.
            # If that value is the command's mark too, the two cannot be told apart, and every process is checked.
            limit = resource.prlimit(pid, rlimits.MARK)
            if limit == self._unmarked and self._unmarked != rlimits.MARKED:
                return 0
        path_address, argv_address = words[:2] if name == "execve" else words[1:3]
        try:
            memory = _Memory(pid)
            if _is_absent(self._root, path := memory.text(path_address, _PATH_MAX)):
                return errno.ENOENT
            program = os.fsdecode(path), *memory.texts(argv_address)
        except OSError as error:
            if error.errno == errno.EFAULT:
                return errno.EFAULT
            program = "", [], False
        # If the caller has died, its pid may belong to another process by now.
        if not is_waiting(self._listener, identifier):
            return errno.EPERM
        self._report(program=program, identifier=identifier if self._decided else None)
        return None if self._decided else 0


def answer(listener: int, identifier: int, refusal: int) -> None:
    """Fail a call with the errno `refusal`, or with 0 let it continue."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identifier, 0, -refusal, 0 if refusal else _CONTINUE))


def is_waiting(listener: int, identifier: int) -> bool:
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
