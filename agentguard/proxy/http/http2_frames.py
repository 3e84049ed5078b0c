"""Spares h2 the work for each DATA frame of a bulk transfer, which costs it more than TLS costs."""

import struct
from collections.abc import Iterator

from agentguard.proxy import limits

_HEADER = struct.Struct("!IBI")  # the length with the type, the flags, the stream
_DATA = 0
CLIENT_PREFACE_BYTES = 24


class FrameTooLongError(Exception):
    """A frame announces more than the agreed size. h2 would wait for all of it before it says so."""


def data_frames(number: int, data: memoryview, size: int) -> Iterator[bytes | memoryview]:
    """Yield the headers and payloads of DATA frames of at most `size` bytes, without flags."""
    for start in range(0, len(data), size):
        payload = data[start : start + size]
        yield _HEADER.pack(len(payload) << 8 | _DATA, 0, number)
        yield payload


class FrameJoiner:
    """Passes whole frames on. Adjacent DATA frames of one stream, if they have no flags, become one."""

    def __init__(self, preface: int) -> None:
        """`preface` is the number of bytes before the first frame."""
        self._preface = preface
        self._rest = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Return the frames that are now whole. Raises FrameTooLongError."""
        self._rest += data
        with memoryview(self._rest) as view:
            used, frames = self._join(view)
        del self._rest[:used]
        return frames

    def _join(self, view: memoryview) -> tuple[int, bytes]:
        at = min(self._preface, len(view))
        self._preface -= at
        parts: list[bytes | memoryview] = [view[:at]]
        header_at = joined = stream = 0  # of the DATA frame that may still grow, if `header_at` is set
        while at + _HEADER.size <= len(view):
            first, flags, number = _HEADER.unpack_from(view, at)
            if (length := first >> 8) > limits.HTTP2_FRAME_BYTES:
                parts.clear()
                raise FrameTooLongError
            if (end := at + _HEADER.size + length) > len(view):
                break
            if first & 0xFF != _DATA or flags:
                header_at = 0
                parts.append(view[at:end])
            else:
                if not header_at or number != stream or joined + length > limits.HTTP2_FRAME_BYTES:
                    header_at, joined, stream = len(parts), 0, number
                    parts.append(b"")
                joined += length
                parts[header_at] = _HEADER.pack(joined << 8 | _DATA, 0, number)
                parts.append(view[at + _HEADER.size : end])
            at = end
        return at, b"".join(parts)
