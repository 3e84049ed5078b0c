"""Watches a tree that a sandbox writes, with inotify. Only names and times are read, and no link is followed.

This uses watchdog's binding and not its observer, which walks by path (a directory swapped for a link would lead it out
of the tree), cannot leave a directory out, and queues a flood without bound.
"""

import contextlib
import errno
import itertools
import os
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

from watchdog.observers import inotify_c

Kind = Literal["created", "changed", "deleted"]

MAX_DIRECTORIES = 16384  # the user's editor needs watches too
MAX_DEPTH = 64
MAX_PATH = 1024  # of a directory: matching a path takes longer with its length
_MAX_ENTRIES = 50_000  # of one directory
_STEP_ENTRIES = 2000
_STEP_BYTES = 64 * 1024

_inotify: Any = inotify_c  # its annotations differ from release to release
_IN = _inotify.InotifyConstants
_APPEARED = _IN.IN_CREATE | _IN.IN_MOVED_TO
_VANISHED = _IN.IN_DELETE | _IN.IN_MOVED_FROM
_MASK = _APPEARED | _VANISHED | _IN.IN_MODIFY | _IN.IN_ONLYDIR | _IN.IN_EXCL_UNLINK
_EVENT = struct.Struct("iIII")
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class TreeWatch:
    """A recursive inotify watch. Its methods block, and are for one thread at a time."""

    def __init__(self, root: str, skip: Callable[[str], bool], since_ns: int) -> None:
        """Watch `root`. Files written after `since_ns` are reported too, though no watch was there to see them."""
        self.partial = False  # some of the tree is not watched
        self._skip = skip
        self._root = os.open(root, _DIRECTORY)
        self.fd: int = _inotify.inotify_init()
        if self.fd < 0:
            os.close(self._root)
            raise OSError(errno.EMFILE, "fs.inotify.max_user_instances is reached")
        os.set_inheritable(self.fd, False)
        os.set_blocking(self.fd, False)
        self._folders: dict[int, str] = {}  # watch -> "" or a path that ends in /
        self._unread: deque[tuple[str, int]] = deque([("", since_ns)])
        self._caught_up = since_ns

    @property
    def busy(self) -> bool:
        """Tell whether directories remain to be scanned, so that `step` has work even with no event to read."""
        return bool(self._unread)

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._root)

    def step(self) -> list[tuple[str, Kind]]:
        """Return a bounded batch of changes. A path that ends in / is a directory, with all that was in it."""
        found = list(self._events())
        budget = _STEP_ENTRIES
        while self._unread and budget > 0:
            with contextlib.suppress(OSError):  # it is gone, or is a directory no more
                budget -= self._scan(*self._unread.popleft(), found)
            budget -= 1
        return found

    def _events(self) -> Iterator[tuple[str, Kind]]:
        began = time.time_ns()
        try:
            data = os.read(self.fd, _STEP_BYTES)
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
            if mask & _IN.IN_Q_OVERFLOW:
                self._unread = deque([("", self._caught_up)])
            elif mask & _IN.IN_IGNORED:
                self._folders.pop(watch, None)
            elif name and watch in self._folders and not self._skip(path := self._folders[watch] + name):
                if not mask & _IN.IN_ISDIR:
                    yield path, "deleted" if mask & _VANISHED else "created" if mask & _IN.IN_CREATE else "changed"
                elif mask & _APPEARED:
                    self._queue(path, 0)
                elif mask & _IN.IN_MOVED_FROM:
                    self._forget(f"{path}/")
                    yield f"{path}/", "deleted"
        if len(data) < _STEP_BYTES // 2 and not self._unread:
            self._caught_up = max(self._caught_up, began - 10**8)  # a file's times come from a coarser clock

    def _queue(self, path: str, since_ns: int) -> None:
        if len(self._unread) >= MAX_DIRECTORIES or path.count("/") >= MAX_DEPTH or len(path) > MAX_PATH:
            self.partial = True
        else:
            self._unread.append((f"{path}/", since_ns))

    def _forget(self, folder: str) -> None:
        for watch in [watch for watch, path in self._folders.items() if path.startswith(folder)]:
            del self._folders[watch]
            _inotify.inotify_rm_watch(self.fd, watch)

    @contextlib.contextmanager
    def _opened(self, folder: str) -> Iterator[int]:
        fd = os.open(".", _DIRECTORY, dir_fd=self._root)
        try:
            for name in folder.split("/")[:-1]:
                fd, parent = os.open(name, _DIRECTORY, dir_fd=fd), fd
                os.close(parent)
            yield fd
        finally:
            os.close(fd)

    def _scan(self, folder: str, since_ns: int, found: list[tuple[str, Kind]]) -> int:
        count = 0
        with self._opened(folder) as fd, os.scandir(fd) as entries:
            # By descriptor, so that it is the directory that was opened, whatever has its name by now.
            watch = _inotify.inotify_add_watch(self.fd, b"/proc/self/fd/%d" % fd, _MASK)
            if watch < 0 or (watch not in self._folders and len(self._folders) >= MAX_DIRECTORIES):
                _inotify.inotify_rm_watch(self.fd, watch)
                self.partial = True
                return 0
            self._folders[watch] = folder
            for entry in itertools.islice(entries, _MAX_ENTRIES):
                count += 1
                with contextlib.suppress(OSError):
                    is_directory = entry.is_dir(follow_symlinks=False)
                    if not is_directory and entry.stat(follow_symlinks=False).st_ctime_ns <= since_ns:
                        continue  # as most are, and matching a path takes longer than this
                    if self._skip(path := folder + entry.name):
                        continue
                    if is_directory:
                        self._queue(path, since_ns)
                    else:
                        found.append((path, "changed" if since_ns else "created"))
        self.partial |= count == _MAX_ENTRIES
        return count
