"""Builds a squashfs root from files or a tarball. It is streamed to mksquashfs, so nothing is unpacked on the host."""

import contextlib
import lzma
import os
import stat
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO

from agentguard.errors import AgentGuardError
from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.sandbox.transport import walk

Member = tuple[tarfile.TarInfo, Iterable[bytes]]

_PIECE = 1024 * 1024
_BAD_ARCHIVE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
_NEEDED = ("git", "sh")
_EXPORT = "Give it one root file system, as `docker export` writes; `docker save` writes layers."


def of_files(items: Iterable[walk.Item]) -> Iterator[Member]:
    for item in items:
        info = tarfile.TarInfo(item.name)
        info.type = tarfile.SYMTYPE if item.target else tarfile.DIRTYPE if stat.S_ISDIR(item.mode) else tarfile.REGTYPE
        info.mode, info.size, info.mtime, info.linkname = item.mode, item.size, item.modified // 10**9, item.target
        yield info, walk.content(item) if item.size else ()


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except _BAD_ARCHIVE as error:
        raise AgentGuardError(f"cannot read {path} as a tarball: {error}.", _EXPORT) from None


def of_tarball(path: str, without: Collection[str], advance: Callable[[int], None]) -> Iterator[Member]:
    with _reading(path), open(path, "rb") as file, tarfile.open(fileobj=file, mode="r|*") as archive:
        for info in archive:
            advance(file.tell())
            place = f"/{_clean(info.name)}"
            if any(folder in without for folder in (place, *ancestors(place))):
                continue
            data = archive.extractfile(info) if info.isreg() else None
            yield info, _pieces(data, path) if data else ()


def _pieces(data: IO[bytes], path: str) -> Iterator[bytes]:
    with _reading(path):
        while piece := data.read(_PIECE):
            yield piece


def _clean(name: str) -> str:
    return os.path.normpath("/" + name.lstrip("/")).lstrip("/")


def _header(name: str, like: tarfile.TarInfo) -> bytes:
    """Return a tar header that is owned by root, world-readable and never setuid, since the guest's user differs."""
    info = tarfile.TarInfo(name)
    info.type = tarfile.REGTYPE if like.isreg() else like.type
    info.mode = 0o755 if like.isdir() or like.mode & 0o111 else 0o644
    info.size, info.mtime = like.size if like.isreg() else 0, min(max(int(like.mtime), 0), 2**32 - 1)
    info.linkname = _clean(like.linkname) if like.islnk() else like.linkname
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")


def _stream(members: Iterable[Member]) -> Iterator[bytes]:
    folder = tarfile.TarInfo()
    folder.type = tarfile.DIRTYPE
    is_folder: dict[str, bool] = {}
    for info, pieces in members:
        name = _clean(info.name)
        parents = [path[1:] for path in reversed(ancestors(f"/{name}"))]
        usable = info.isreg() or info.isdir() or info.issym() or (info.islnk() and _clean(info.linkname) in is_folder)
        if not (name and usable) or name in is_folder or not all(is_folder.get(path, True) for path in parents):
            continue
        yield from (_header(path, folder) for path in parents if path not in is_folder)
        is_folder |= {**dict.fromkeys(parents, True), name: info.isdir()}
        yield _header(name, info)
        left = info.size if info.isreg() else 0
        for piece in pieces:
            left -= len(piece)
            yield piece
        yield bytes(left + (-info.size % tarfile.BLOCKSIZE if info.isreg() else 0))
    for program in _NEEDED:
        if not any(f"{place}/{program}" in is_folder for place in ("bin", "usr/bin", "usr/local/bin")):
            raise AgentGuardError(f"the root has no {program}, which every task needs.", f"Install it there. {_EXPORT}")
    yield bytes(2 * tarfile.BLOCKSIZE)


def write(members: Iterable[Member], destination: str, mksquashfs: str, compression: list[str]) -> None:
    options = ["-tar", "-noappend", "-no-xattrs", "-root-mode", "755", "-mem", "256M", "-quiet", "-no-progress"]
    with (
        tempfile.TemporaryFile(dir=os.path.dirname(destination)) as output,
        subprocess.Popen(
            [mksquashfs, "-", destination, *options, *compression],
            env={},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:
            for piece in _stream(members):
                process.stdin.write(piece)
        if process.wait():
            output.seek(0)
            why = " ".join(output.read(300).decode(errors="replace").split())
            raise AgentGuardError(f"mksquashfs failed: {why}", "It must be 4.5 or newer, and its disk must have room.")
