"""Reads the path and arguments of a program that the kernel has just started, from the monitor's own /proc."""

import contextlib
import os
from collections.abc import Callable

from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import rootfs

_AT_EXECFN = 31
_MAX_SCRIPT_INDEX = 10  # five interpreters may run one another, each with one argument
_ENVIRONMENT_BYTES = 128 * 1024


def mount_proc() -> int:
    """Return a detached /proc of this PID namespace, by whose process ids notifications name their callers."""
    syscalls.unshare(syscalls.CLONE_NEWNS)
    return rootfs.new_proc()


def read(proc: int, pid: int, text_at: Callable[[int, int], bytes], most: int) -> tuple[bytes, list[bytes], bool]:
    """Return the path that was executed, up to `most` bytes of its arguments, and whether those are complete."""
    vector = memoryview(_content(proc, f"{pid}/auxv", 1024)).cast("Q").tolist()
    path = text_at(pid, dict(zip(vector[::2], vector[1::2], strict=True)).get(_AT_EXECFN, 0))
    line = _content(proc, f"{pid}/cmdline", most + 1)
    arguments = line[:most].removesuffix(b"\0").split(b"\0")
    if path in arguments[1 : _MAX_SCRIPT_INDEX + 1] and _is_script(proc, pid, path):
        arguments = [_typed_name(proc, pid, path), *arguments[arguments.index(path, 1) + 1 :]]
    return path, arguments, len(line) <= most


def _content(proc: int, name: str, most: int) -> bytes:
    fd = os.open(name, os.O_RDONLY, dir_fd=proc)
    try:
        return os.read(fd, most)
    finally:
        os.close(fd)


def _is_script(proc: int, pid: int, path: bytes) -> bool:
    """Tell whether an interpreter runs in the place of `path`. The kernel has then put that before the arguments."""
    with contextlib.suppress(OSError):
        named = os.stat(os.path.join(b"%d/cwd" % pid, path), dir_fd=proc)
        return not os.path.samestat(named, os.stat(f"{pid}/exe", dir_fd=proc))
    return False


def _typed_name(proc: int, pid: int, path: bytes) -> bytes:
    """Return a script's `argv[0]`, which the kernel has dropped: its name if that leads to it by PATH, or its path."""
    variables = _content(proc, f"{pid}/environ", _ENVIRONMENT_BYTES).split(b"\0")
    search = next((one.removeprefix(b"PATH=") for one in variables if one.startswith(b"PATH=")), b"")
    folder, name = os.path.split(path)
    return name if folder.startswith(b"/") and folder in search.split(b":") else path
