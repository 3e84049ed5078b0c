"""Stores a task's output on disk: a line that names the format, then the guest's frames as they came."""

import collections
import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

MAGIC = b"agentguard-output 1\n"


def _segment(directory: str, number: int) -> str:
    return os.path.join(directory, f"output.{number}")


def directory_in(task_directory: str) -> str:
    """Return the directory of a task's log. 0.1.0 kept it beside the task's record, where no runner may write."""
    own = os.path.join(task_directory, "output")
    return task_directory if not os.path.isdir(own) and _segments_in(task_directory) else own


def exists_in(task_directory: str) -> bool:
    """Tell whether a task has a log, which it has once a command of its has started."""
    return bool(_segments_in(directory_in(task_directory)))


def raw_tail(directory: str, size: int) -> bytes:
    """Return the last bytes of a log, frames' headers included, without reading the rest."""
    try:
        last = max(_segments_in(directory), key=lambda name: (len(name), name))
        with open(os.path.join(directory, last), "rb") as file:
            file.seek(max(len(MAGIC), os.fstat(file.fileno()).st_size - size))
            return file.read(size)
    except (OSError, ValueError):
        return b""


def make_directory_in(task_directory: str) -> str:
    """Make that directory for a runner, and return it. An old log is moved there, in one step."""
    own, draft = os.path.join(task_directory, "output"), os.path.join(task_directory, "new-output")
    if not os.path.isdir(own):
        shutil.rmtree(draft, ignore_errors=True)
        os.mkdir(draft)
        for name in _segments_in(task_directory):
            shutil.copy(os.path.join(task_directory, name), draft)
        os.rename(draft, own)
    for name in _segments_in(task_directory):
        os.unlink(os.path.join(task_directory, name))
    return own


def _segments_in(directory: str) -> list[str]:
    return glob.glob("output.[0-9]*", root_dir=directory)


class OutputWriter:
    """Appends frames to a rotating log, which keeps two segments of half the limit each."""

    def __init__(self, directory: str, limit: int) -> None:
        """Open the log in `directory`, to keep at most `limit` bytes."""
        self.has_dropped = False  # the oldest output, at the limit
        self.write_error: OSError | None = None  # the last one, at which a frame was not stored
        self._directory = directory
        self._segment_bytes = limit // 2
        # A resumed task's output goes on after the last whole frame.
        self._number, size = OutputReader(directory).end()
        self._open()
        os.ftruncate(self._fd, size)
        self._size = size

    def _open(self) -> None:
        self._fd = os.open(_segment(self._directory, self._number), os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600)
        self._size = 0

    def append(self, kind: int, payload: bytes) -> None:
        """Append a frame. If the disk is full, drop it and let the task go on."""
        data = frames.frame(kind, payload)
        try:
            if self._size and self._size + len(data) > self._segment_bytes:
                self._rotate()
            data = data if self._size else MAGIC + data
            frames.write_all(self._fd, data)
            self._size += len(data)
        except OSError as error:
            self.write_error = error
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)

    def _rotate(self) -> None:
        full = self._fd
        self._number += 1
        self._open()
        os.close(full)
        if self._number > 1:
            self.has_dropped = True
            os.unlink(_segment(self._directory, self._number - 2))

    def close(self) -> None:
        os.close(self._fd)


class OutputReader:
    """Reads the log incrementally."""

    def __init__(self, directory: str, position: tuple[int, int] = (0, 0)) -> None:
        self._directory = directory
        self._number, self._offset = position

    @property
    def position(self) -> tuple[int, int]:
        """Return the segment and the offset at which the last frame that was yielded ends."""
        return self._number, self._offset

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yield the frames that were written since the last call."""
        while later := self._segments():
            if later[0] > self._number:
                self._number, self._offset = later[0], 0
                yield frames.STDERR, b"agentguard: earlier output was dropped to save the disk.\n"
            with (
                contextlib.suppress(FileNotFoundError),
                open(_segment(self._directory, self._number), "rb") as file,
            ):
                yield from self._rest_of(file)
            if len(later) == 1:
                return
            self._number, self._offset = self._number + 1, 0

    def end(self) -> tuple[int, int]:
        """Return the number of the last segment, and the offset at which its last whole frame ends."""
        self._number = max(self._segments(), default=0)
        collections.deque(self.frames(), maxlen=0)
        return self._number, self._offset

    def _segments(self) -> list[int]:
        names = os.listdir(self._directory) if os.path.isdir(self._directory) else []
        numbers = (int(name.removeprefix("output.")) for name in names if re.fullmatch(r"output\.[0-9]{1,9}", name))
        return sorted(number for number in numbers if number >= self._number)

    def _rest_of(self, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
        if not MAGIC.startswith(first := file.read(len(MAGIC))):
            if first.startswith(MAGIC.removesuffix(b"1\n")):
                raise AgentGuardError(
                    f"{file.name} is in a format that this release cannot read.", "Upgrade agentguard."
                )
            raise AgentGuardError(f"{file.name} is damaged.", "Move it away. It has only what the task printed.")
        file.seek(max(self._offset, len(MAGIC)))
        decoder = frames.FrameDecoder()  # what stays in it is still being written, or was torn by a crash
        while data := file.read(4 * frames.CHUNK):
            decoder.feed(data)
            end = file.tell()
            for found in decoder:
                self._offset = end - decoder.pending
                yield found
