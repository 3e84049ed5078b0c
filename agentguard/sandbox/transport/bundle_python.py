"""A program that copies one module with all that it needs to run: interpreter, libraries and other modules.

It learns what those are by importing the module, so it imports little else until it has looked.
"""

import ctypes
import importlib
import marshal
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

_ELF_PROGRAM_HEADER = 56


class _Loaded(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def _libraries() -> list[str]:
    """List the loaded shared libraries, by the names under which they were requested."""
    found = []

    def note(loaded: Any, *_: object) -> int:
        found.append(os.fsdecode(loaded.contents.name or b""))
        return 0

    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Loaded), ctypes.c_size_t, ctypes.c_void_p)
    ctypes.CDLL(None).dl_iterate_phdr(callback(note), None)
    return [path for path in found if os.path.isabs(path)]


def _segments(program: bytes) -> list[tuple[int, int, int]]:
    """Return the type, offset and size of each ELF segment."""

    def number(at: int, size: int) -> int:
        return int.from_bytes(program[at : at + size], "little")

    headers = (number(32, 8) + index * _ELF_PROGRAM_HEADER for index in range(number(56, 2)))
    return [(number(at, 4), number(at + 8, 8), number(at + 32, 8)) for at in headers]


def _stripped(path: str) -> bytes:
    """Return an ELF file cut off after its last segment.

    Debug sections make some builds of Python four times as large.
    """
    with open(path, "rb") as file:
        program = file.read()
    return program[: max(offset + size for _, offset, size in _segments(program))]


def _files(specs: list[ModuleSpec], libraries: list[str]) -> dict[str, bytes]:
    from importlib.util import MAGIC_NUMBER

    files = {"bin/interpreter": (python := _stripped(sys.executable))}
    loader = next(python[offset : offset + size - 1] for kind, offset, size in _segments(python) if kind == 3)
    extensions = {spec.origin for spec in specs}
    for path in set(libraries) - extensions:
        is_loader = os.path.samefile(path, loader)
        files["lib/ld.so" if is_loader else f"lib/{os.path.basename(path)}"] = _stripped(path)
    for spec in specs:
        stem = "modules/" + spec.name.replace(".", "/")
        if isinstance(spec.loader, ExtensionFileLoader):
            files[f"{stem}.so"] = _stripped(spec.loader.path)
        else:
            code = marshal.dumps(spec.loader.get_code(spec.name))  # type: ignore[union-attr]
            name = f"{stem}/__init__.pyc" if spec.submodule_search_locations is not None else f"{stem}.pyc"
            files[name] = MAGIC_NUMBER + bytes(12) + code
    return files


def main() -> int:
    """Bundle the module in the first argument below the directory in the second, and print the bundle's path."""
    module, directory = sys.argv[1:]
    for name in getattr(importlib.import_module(module), "LAZY_IMPORTS", ()):
        importlib.import_module(name)
    found = (getattr(one, "__spec__", None) for name, one in list(sys.modules.items()) if name != __name__)
    specs = list({spec.name: spec for spec in found if spec and spec.has_location}.values())
    libraries = _libraries()

    import fcntl
    import hashlib
    import shutil

    os.makedirs(os.path.dirname(directory), exist_ok=True)
    fcntl.flock(os.open(os.path.dirname(directory), os.O_RDONLY), fcntl.LOCK_EX)
    sources = sorted({sys.executable, __file__, *libraries, *(str(spec.origin) for spec in specs)})
    marks = [(path, os.stat(path).st_ctime_ns) for path in sources if os.path.exists(path)]
    current = os.path.join(directory, hashlib.sha256(ascii(marks).encode()).hexdigest()[:16])
    if not os.path.isdir(current):
        shutil.rmtree(directory, ignore_errors=True)
        os.umask(0o022)
        start = f"from {module} import main\nmain()\n".encode()
        for name, content in {**_files(specs, libraries), "start": start}.items():
            os.makedirs(os.path.dirname(path := f"{current}.new/{name}"), exist_ok=True)
            with open(os.open(path, os.O_CREAT | os.O_WRONLY, 0o755), "wb") as file:
                file.write(content)
        os.rename(f"{current}.new", current)
    print(current)
    return 0
