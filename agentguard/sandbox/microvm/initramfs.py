"""Builds a VM's initramfs: the kernel's modules, and our Python bundle as /init."""

import contextlib
import glob
import os
import stat
import tempfile
from collections.abc import Iterator

from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.sandbox.transport import python_bundle, walk

SUPERVISOR = "agentguard.guest.supervisor.microvm_init"

_FOLDER, _FILE = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o755


def _record(name: str, mode: int, content: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    """Return one archive entry in cpio's `newc` format."""
    path = os.fsencode(name) + b"\0"
    numbers = (0, mode, 0, 0, 1, 0, len(content), 0, 0, *device, len(path), 0)
    head = b"070701" + b"".join(b"%08x" % number for number in numbers) + path
    return head + bytes(-len(head) % 4) + content + bytes(-len(content) % 4)


def _records(kernel: str, runtime_directory: str) -> Iterator[bytes]:
    for folder in (*reversed(ancestors(python_bundle.PLACE)), "/dev"):
        yield _record(folder[1:], _FOLDER)
    yield _record("dev/console", stat.S_IFCHR | 0o600, device=(5, 1))
    for source, name in ((runtime_directory, python_bundle.PLACE[1:]), (f"{kernel}/modules", "modules")):
        for item in walk.walk(source, name):
            yield _record(item.name, _FOLDER if stat.S_ISDIR(item.mode) else _FILE, b"".join(walk.content(item)))
    loader, python, _ = python_bundle.COMMAND
    yield _record("init", _FILE, f"#!{loader} {python}\nfrom {SUPERVISOR} import main\nmain()\n".encode())
    yield _record("TRAILER!!!", 0)


def made(kernel: str, runtime_directory: str) -> str:
    """Return the initramfs's path, in the kernel's directory. Build it first if agentguard or Python has changed."""
    path = os.path.join(kernel, f"initramfs-{os.path.basename(runtime_directory)}")
    if not os.path.exists(path):
        for old in set(glob.glob(f"{glob.escape(kernel)}/initramfs-*")) - {path}:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(old)
        with tempfile.NamedTemporaryFile(dir=kernel) as file:
            file.writelines(_records(kernel, runtime_directory))
            file.flush()
            with contextlib.suppress(FileExistsError):
                os.link(file.name, path)
    return path
