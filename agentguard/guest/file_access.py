"""Reads, writes and lists files for an exec stream. Paths and symlinks resolve as they do for any command."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from typing import Any

from agentguard.protocol import frames

_BATCH = 200  # entries in one message


def _refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _require_regular(mode: int) -> None:
    """Raise OSError unless `mode` is a regular file's, since a FIFO or a device may never reach EOF."""
    if not stat.S_ISREG(mode):
        raise _refusal(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL)


def _read(link: frames.BlockingChannel, path: str, request: dict[str, Any]) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        _require_regular((status := os.fstat(fd)).st_mode)
        sent = 0
        while status.st_size <= frames.MAX_FILE_BYTES and (data := os.read(fd, frames.CHUNK)):
            if (sent := sent + len(data)) > frames.MAX_FILE_BYTES:
                break
            link.send(frames.STDOUT, data)
    finally:
        os.close(fd)
    if max(sent, status.st_size) > frames.MAX_FILE_BYTES:
        raise _refusal(errno.EFBIG)
    link.send_message(event="done")


def _write(link: frames.BlockingChannel, path: str, request: dict[str, Any]) -> None:
    """Replace the file atomically with the data that the daemon sends."""
    if path.endswith("/"):
        raise _refusal(errno.EISDIR)
    path, mode = os.path.realpath(path), request["mode"]
    with contextlib.suppress(FileNotFoundError):
        _require_regular(old := os.stat(path).st_mode)
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # rename does not check the file's write permission
        mode = stat.S_IMODE(old) if mode is None else mode
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = os.path.join(os.path.dirname(path), f".agentguard-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb") as file:
            while piece := link.receive()[1]:
                file.write(piece)
                link.send_message(event="consumed")
            if mode is not None:
                os.fchmod(file.fileno(), mode)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    link.send_message(event="done")


def _list(link: frames.BlockingChannel, path: str, request: dict[str, Any]) -> None:
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
    names = sorted(os.listdir(path))
    for start in range(0, len(names), _BATCH):
        entries = []
        for name in names[start : start + _BATCH]:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(os.path.join(path, name))
                kind = kinds.get(stat.S_IFMT(status.st_mode), "other")
                entries.append((name, kind, status.st_size, stat.S_IMODE(status.st_mode), status.st_mtime))
        link.send_message(event="listed", entries=entries)
    link.send_message(event="done")


HANDLERS: dict[str, Callable[[frames.BlockingChannel, str, dict[str, Any]], None]] = {
    "read": _read,
    "write": _write,
    "list": _list,
}
