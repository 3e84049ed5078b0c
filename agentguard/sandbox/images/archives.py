"""Reads tar archives, compressed or not, and directories, as streams of members. It counts all that it reads."""

import bz2
import contextlib
import gzip
import hashlib
import io
import lzma
import os
import sys
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Member = tuple[tarfile.TarInfo, Iterable[bytes]]

DAMAGED = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, gzip.BadGzipFile, RecursionError)

_PIECE = 256 * 1024
_MAX_HEADER_BYTES = 1 << 20  # of a long name or of PAX records, as in Go's archive/tar
_HEADERS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.ZstdFile,
    **{bytes([number]) + b"\x2a\x4d\x18": zstd.ZstdFile for number in range(0x50, 0x60)},  # a frame to skip
    b"\xfd7zXZ\0": lzma.LZMAFile,
    **{b"BZh%d1AY&SY" % level: bz2.BZ2File for level in range(1, 10)},
}


class _StrictInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """Refuse a damaged header, which tarfile would take for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """Refuse a header that tarfile would read into memory whole."""
        if self.size < 0 or (self.type in _HEADERS and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class TarStream:
    """The members of a tar archive, and the digest of its decompressed bytes."""

    def __init__(self, file: io.BufferedReader, algorithm: str, count: Callable[[int], None]) -> None:
        """`count` is told how many bytes have been decompressed, and may raise."""
        start = file.peek(16)
        self._stream = next((of(file) for magic, of in _DECOMPRESSORS.items() if start.startswith(magic)), file)
        self._hash, self._count, self._bytes = hashlib.new(algorithm), count, 0

    def read(self, size: int) -> bytes:
        self._hash.update(data := self._stream.read(size))
        self._bytes += len(data)
        self._count(self._bytes)
        return bytes(data)

    def __iter__(self) -> Iterator[Member]:
        if not self._stream.peek(1):
            return
        source: Any = self
        with tarfile.open(fileobj=source, mode="r|", tarinfo=_StrictInfo, encoding="utf-8", bufsize=1 << 15) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                yield member, _pieces(archive.extractfile(member)) if member.isreg() else ()

    def digest(self) -> str:
        while self.read(_PIECE):
            pass
        return f"{self._hash.name}:{self._hash.hexdigest()}"


def _pieces(file: IO[bytes] | None) -> Iterator[bytes]:
    while file and (piece := file.read(_PIECE)):
        yield piece


class DirectoryStream:
    """The files below a directory, as members with their hard links, and a digest of them. No link is followed."""

    def __init__(self, top: str, without: Collection[str]) -> None:
        self._top, self._without = top, without
        self._hash = hashlib.sha256()
        self.unreadable = 0

    def __iter__(self) -> Iterator[Member]:
        pending = [""]
        with tarfile.open(fileobj=io.BytesIO(), mode="w") as describer:
            while pending:
                if (path := pending.pop()) in self._without:
                    continue
                full = self._top + path
                with contextlib.suppress(FileNotFoundError):
                    if not os.path.islink(full) and not os.access(full, os.R_OK | os.X_OK * os.path.isdir(full)):
                        self.unreadable += 1
                    elif member := describer.gettarinfo(full, path):
                        if member.isdir():
                            pending += (f"{path}/{name}" for name in sorted(os.listdir(full), reverse=True))
                        self._hash.update(
                            ascii((path, member.type, member.mode, member.linkname, member.size)).encode()
                        )
                        yield member, self._content(full) if member.isreg() else ()

    def _content(self, path: str) -> Iterator[bytes]:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            for piece in _pieces(file):
                self._hash.update(piece)
                yield piece

    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"
