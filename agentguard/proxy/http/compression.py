"""Undoes the content codings gzip, deflate, br and zstd, in pieces of a bounded size and up to a limit."""

import abc
import importlib
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from agentguard.proxy import limits
from agentguard.proxy.http.messages import RequestRejectedError, UpstreamError

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
LIBRARIES = ("brotli", _ZSTD)  # loaded at their first use, since few servers compress unasked
_ZLIB_OR_GZIP_HEADER = 32 + zlib.MAX_WBITS
_ZSTD_WINDOW_BITS = 23  # the most that RFC 9659 lets a server ask for


class Decompressor(abc.ABC):
    """Decompresses one body or message."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit
        self._state: Any = None
        self.is_whole = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield what the next bytes become. Raises RequestRejectedError."""
        for piece in self._pieces(data) if data else ():
            self._left -= len(piece)
            if self._left < 0:
                raise RequestRejectedError(502, f"the server's answer decodes to over {self._limit >> 20} MiB.")
            yield piece

    @abc.abstractmethod
    def _pieces(self, data: bytes) -> Iterator[bytes]: ...


class _Zlib(Decompressor):
    def _pieces(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == limits.READ_BYTES and not self.is_whole):
            if self.is_whole:  # gzip may have several members
                # Some servers send deflate without zlib's header, whose first byte names the method 8.
                has_header = data[0] == 0x1F or data[0] & 0x8F == 0x08
                self._state = zlib.decompressobj(_ZLIB_OR_GZIP_HEADER if has_header else -zlib.MAX_WBITS)
            try:
                piece = self._state.decompress(data, limits.READ_BYTES)
            except zlib.error:
                raise UpstreamError from None
            self.is_whole = self._state.eof
            data = self._state.unused_data if self.is_whole else self._state.unconsumed_tail
            yield piece


class _Brotli(Decompressor):
    def _pieces(self, data: bytes) -> Iterator[bytes]:
        brotli, piece = importlib.import_module("brotli"), b""
        self._state = self._state or brotli.Decompressor()
        while data or not self._state.can_accept_more_data() or (piece and not self.is_whole):
            try:
                piece, data = self._state.process(data, output_buffer_limit=limits.READ_BYTES), b""
            except brotli.error:
                raise UpstreamError from None
            self.is_whole = self._state.is_finished()
            yield piece


class _Zstd(Decompressor):
    def _pieces(self, data: bytes) -> Iterator[bytes]:
        zstd = importlib.import_module(_ZSTD)
        while data or not (self.is_whole or self._state.needs_input):
            if self.is_whole:  # there may be several frames
                window = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
                self._state = zstd.ZstdDecompressor(options=window)
            try:
                piece = self._state.decompress(data, limits.READ_BYTES)
            except zstd.ZstdError:
                raise UpstreamError from None
            self.is_whole = self._state.eof
            data = self._state.unused_data if self.is_whole else b""
            yield piece


CODINGS: dict[bytes, type[Decompressor]] = {
    b"gzip": _Zlib,
    b"x-gzip": _Zlib,
    b"deflate": _Zlib,
    b"br": _Brotli,
    b"zstd": _Zstd,
}
