"""Answering the system calls that a jail's filter passes to the daemon (seccomp_unotify(2)).

A program's arguments are read from memory that its process can change before the kernel reads it. So what
is decided on them guards against mistakes, and is no boundary. Every other call here is always refused.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import resource
import select
import struct
from collections.abc import Mapping

from agentguard.backends.interface import Overseer, Program
from agentguard.backends.jail import syscalls
from agentguard.guest import bounds

MAX_ARGUMENTS = 1024
MAX_ARGUMENT_BYTES = 32 * 1024

_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = _WAKE_ON_THE_SAME_PROCESSOR = 1
_BLOCK = 4096  # no page is smaller
_PATH_MAX = 4096


class _Memory:
    """Another process's. Raises OSError."""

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
        """Also whether they are all there."""
        found: list[str] = []
        room = MAX_ARGUMENT_BYTES
        while array and room and len(found) < MAX_ARGUMENTS:
            if not (address := self._pointer(array + 8 * len(found))):
                return found, True
            found.append(os.fsdecode(text := self.text(address, room)))
            room -= len(text)
        return found, not array


class JailCalls:
    def __init__(self, listener: int, root: int, names: Mapping[int, str]) -> None:
        self.overseer: Overseer | None = None
        self._listener, self._root, self._names = listener, root, names
        self._waiting: set[asyncio.Task[None]] = set()
        self._unmarked = resource.getrlimit(bounds.MARK)
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        with contextlib.suppress(OSError):  # before Linux 6.6
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THE_SAME_PROCESSOR)
        asyncio.get_running_loop().add_reader(listener, self._receive)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        for job in self._waiting:
            job.cancel()
        os.close(self._listener)

    def _receive(self) -> None:
        # Asking when nothing is there would block.
        if not (events := sum(happened for _, happened in self._poll.poll(0))) & select.POLLIN:
            if events & select.POLLHUP:
                asyncio.get_running_loop().remove_reader(self._listener)
            return
        try:
            received = fcntl.ioctl(self._listener, _RECEIVE, bytes(_NOTIFICATION.size))
        except OSError:
            return  # the process has died meanwhile
        identifier, pid, number, *arguments = _NOTIFICATION.unpack(received)
        name = self._names.get(number, f"call {number}")
        refusal: int | None = errno.EPERM
        try:
            if name in ("execve", "execveat"):
                refusal = self._start(identifier, pid, *(arguments[:2] if name == "execve" else arguments[1:3]))
            elif self.overseer:
                self.overseer.forbidden(name)
        finally:
            if refusal is not None:
                self._answer(identifier, refusal)

    def _answer(self, identifier: int, refusal: int) -> None:
        """0 lets the call go on."""
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(identifier, 0, -refusal, 0 if refusal else _CONTINUE))

    def _is_waiting(self, identifier: int) -> bool:
        try:
            fcntl.ioctl(self._listener, _IS_VALID, struct.pack("=Q", identifier))
        except OSError:
            return False
        return True

    def _start(self, identifier: int, pid: int, path_address: int, argv_address: int) -> int | None:
        """The errno, or None if the answer comes later."""
        with contextlib.suppress(OSError):
            if resource.prlimit(pid, bounds.MARK) == self._unmarked != bounds.MARKED:
                return 0
        try:
            memory = _Memory(pid)
            if self._is_absent(path := memory.text(path_address, _PATH_MAX)):
                return errno.ENOENT
            program = Program(os.fsdecode(path), *memory.texts(argv_address))
        except OSError as error:
            if error.errno == errno.EFAULT:
                return errno.EFAULT
            program = Program("", [], whole=False)
        # If it has died, the process id may be a stranger's by now.
        if not self.overseer or not self._is_waiting(identifier):
            return errno.EPERM
        if isinstance(allowed := self.overseer.may_start(program), bool):
            return 0 if allowed else errno.EPERM
        self._waiting.add(job := asyncio.create_task(self._answer_later(identifier, asyncio.ensure_future(allowed))))
        job.add_done_callback(self._waiting.discard)
        return None

    def _is_absent(self, path: bytes) -> bool:
        """A search of PATH tries each directory in turn. Those tries are no programs."""
        if not path.startswith(b"/") or path.startswith((b"/proc/", b"/dev/")):
            return False
        try:
            os.close(syscalls.openat2_in_root(self._root, path, os.O_PATH))
        except OSError as error:
            return error.errno == errno.ENOENT
        return False

    async def _answer_later(self, identifier: int, allowed: "asyncio.Future[bool]") -> None:
        try:
            while not allowed.done() and self._is_waiting(identifier):
                await asyncio.wait([allowed], timeout=0.5)
        finally:
            allowed.cancel()
        yes = allowed.done() and not allowed.cancelled() and not allowed.exception() and allowed.result()
        self._answer(identifier, 0 if yes else errno.EPERM)
