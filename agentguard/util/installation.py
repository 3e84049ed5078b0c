"""Keeps a long-lived process on the release that it started as, while the installed package is replaced or removed.

After `pin`, the package's modules and data files come from a copy in memory. A module is still executed only when it is
first imported, so the process loads no library that it does not use. A new process could only be started from the
files on disk, so `paths.python_command` refuses once those differ.
"""

import contextlib
import errno
import importlib.util
import io
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import BinaryIO, NamedTuple

from agentguard import __version__, paths
from agentguard.errors import AgentGuardError

_ROOTS = (paths.PACKAGE, paths.shipped("profiles"))


class _File(NamedTuple):
    content: bytes
    stamp: tuple[int, int, int]


_pinned: dict[str, _File] = {}  # by path


def _stamp(file: str | int) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_ctime_ns


def _read(path: str) -> _File:
    with open(path, "rb", buffering=0) as file:
        return _File(file.read(), _stamp(file.fileno()))


def _files() -> Iterator[str]:
    for root in _ROOTS:
        for directory, subdirectories, names in os.walk(root):
            subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
            yield from (os.path.join(directory, name) for name in names if name.endswith((".py", ".js", ".toml")))


def _is_untouched(path: str) -> bool:
    try:
        return _stamp(path) == _pinned[path].stamp
    except OSError:
        return False


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        """Use the cached bytecode if the source on disk is untouched even after that was read."""
        with contextlib.suppress(OSError, SyntaxError):
            if (code := super().get_code(fullname)) and _is_untouched(self.path):
                return code
        return compile(_pinned[self.path].content, self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("agentguard."):
            stem = os.path.join(paths.PACKAGE, *name.split(".")[1:])
            for source in filter(_pinned.__contains__, (f"{stem}/__init__.py", f"{stem}.py")):
                return importlib.util.spec_from_file_location(name, source, loader=_Loader(name, source))
        return None


def pin() -> None:
    """Read the package's code and data into memory, and use that copy from now on."""
    _pinned.update({path: _read(path) for path in _files()})
    sys.meta_path.insert(0, _Finder)
    paths.python_command_checks.append(require_unchanged)


def has_changed() -> bool:
    """Tell whether the files on disk differ from the pinned ones. Installing the same release again changes nothing."""
    try:
        return not all(_is_untouched(path) or _read(path).content == one.content for path, one in _pinned.items())
    except OSError:
        return True


def changed_error() -> AgentGuardError:
    return AgentGuardError(
        f"agentguard has been upgraded or removed since the daemon started, as release {__version__}.",
        "agentguard daemon restart",
    )


def require_unchanged() -> None:
    if has_changed():
        raise changed_error()


def _is_pinned(path: str) -> bool:
    return bool(_pinned) and any(paths.is_within(path, root) for root in _ROOTS)


def open_file(path: str) -> BinaryIO:
    """Open any file for reading. One of the package's comes from the pinned copy, if there is one."""
    if not _is_pinned(path):
        return open(path, "rb")
    if path not in _pinned:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return io.BytesIO(_pinned[path].content)


def list_files(directory: str) -> list[str]:
    """List the names that `open_file` finds in a directory, which need not exist."""
    if _is_pinned(directory):
        return [os.path.basename(path) for path in _pinned if os.path.dirname(path) == directory]
    return os.listdir(directory) if os.path.isdir(directory) else []
