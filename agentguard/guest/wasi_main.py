"""The program behind `run_wasm`. The SDK copies it into the sandbox, beside the wasmtime package.

The sandbox's own Python runs it, so it imports nothing of ours. Its argument is the request, as JSON, and the
module's variables are in AGENTGUARD_WASI_ENV. Its standard input is the module, unless that is a file, and then the
module's input. Its standard output is frames, as in `protocol/frames.py`: `started`, the module's two streams, and how
it ended.
"""

from __future__ import annotations

import importlib
import json
import os
import struct
import sys
from typing import Any

_HERE = os.path.dirname(os.path.realpath(__file__))
_MESSAGE, _STDOUT, _STDERR = 0, 2, 3
_CHUNK = 64 * 1024
_TRAPPED = 134  # as the wasmtime command exits
_NOT_RUNNABLE = 126
_MAX_TABLES = 16
_MAX_TABLE_ELEMENTS = 1_000_000
_COMPONENT = b"\0asm\x0d\0\x01\0"


class _InvalidModuleError(Exception):
    pass


def _send(kind: int, data: bytes) -> None:
    for start in range(0, len(data), _CHUNK):
        piece = data[start : start + _CHUNK]
        sys.stdout.buffer.write(struct.pack("!BI", kind, len(piece)) + piece)
    sys.stdout.buffer.flush()


def _report(**fields: object) -> None:
    _send(_MESSAGE, json.dumps(fields).encode())


def _read_module(request: dict[str, Any]) -> bytes:
    if request["path"] is not None:
        with open(request["path"], "rb") as file:
            return file.read()
    data = bytearray()
    while piece := os.read(0, min(request["bytes"] - len(data), _CHUNK)):  # unbuffered: the rest is the module's input
        data += piece
    return bytes(data)


def _check_writable(directory: str) -> None:
    """Refuse a directory through which a module could change what runs the next one."""
    real = os.path.realpath(directory)
    launcher, library = (
        os.path.realpath(os.path.dirname(sys.executable)),
        os.path.realpath(os.path.dirname(os.__file__)),
    )
    for own in (_HERE, launcher, library):
        if os.path.commonpath([real, own]) in (real, own) and os.access(own, os.W_OK):
            raise ValueError(f"a module that writes {directory} could change {own}, which runs it: name another one")


def _store(wasmtime: Any, request: dict[str, Any]) -> Any:
    config, wasi = wasmtime.Config(), wasmtime.WasiConfig()
    config.consume_fuel = True
    config.parallel_compilation = False  # threads count towards limits.pids
    wasi.argv, wasi.env = request["argv"], json.loads(os.environ["AGENTGUARD_WASI_ENV"]).items()
    wasi.inherit_stdin()
    wasi.stdout_custom = lambda data: _send(_STDOUT, data)
    wasi.stderr_custom = lambda data: _send(_STDERR, data)
    for name, directory, writable in request["directories"]:
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))  # for the reason, which wasmtime does not give
        if writable:
            _check_writable(directory)
        wasi.preopen_dir(directory, name, writable)
    store = wasmtime.Store(wasmtime.Engine(config))
    store.set_wasi(wasi)
    store.set_fuel(request["fuel"])
    # The size is that of each memory, so there may be only one.
    store.set_limits(memory_size=request["memory"], memories=1, tables=_MAX_TABLES, table_elements=_MAX_TABLE_ELEMENTS)
    return store


def _start(wasmtime: Any, store: Any, source: bytes) -> None:
    binary = source if source.startswith(b"\0") else wasmtime.wat2wasm(source.decode("utf-8-sig", "replace"))
    if binary.startswith(_COMPONENT):
        raise _InvalidModuleError("this is a component: build a module for WASI preview 1 (wasm32-wasip1)")
    linker = wasmtime.Linker(store.engine)
    linker.define_wasi()
    start = linker.instantiate(store, wasmtime.Module(store.engine, binary)).exports(store).get("_start")
    if not isinstance(start, wasmtime.Func) or start.type(store).params:
        raise _InvalidModuleError("the module exports no function _start without parameters: build it as a command")
    start(store)


def _failure(status: int, kind: str, message: str, traceback: str = "") -> dict[str, object]:
    return {"exit_code": status, "error": {"type": kind, "message": message[:1000], "traceback": traceback[:4000]}}


def _run(wasmtime: Any, store: Any, source: bytes, request: dict[str, Any]) -> dict[str, object]:
    try:
        _start(wasmtime, store, source)
    except wasmtime.ExitTrap as ended:
        return {"exit_code": ended.code}
    except (wasmtime.Trap, wasmtime.WasmtimeError, _InvalidModuleError) as error:
        text = str(error).strip()
        if isinstance(error, wasmtime.Trap) and error.trap_code == wasmtime.TrapCode.OUT_OF_FUEL:
            return _failure(_TRAPPED, "OutOfFuel", f"the module used all its fuel, {request['fuel']}", text)
        if isinstance(error, wasmtime.Trap) or store.get_fuel() < request["fuel"]:
            return _failure(_TRAPPED, "Trap", text.splitlines()[-1].strip(), text)
        if "exceeds memory limits" in text:
            return _failure(_NOT_RUNNABLE, "MemoryLimit", f"{text}, which are {request['memory']} bytes")
        return _failure(_NOT_RUNNABLE, "InvalidModule", text)
    return {"exit_code": 0}


def _main() -> None:
    request = json.loads(sys.argv[1])
    sys.path.insert(0, _HERE)
    wasmtime = importlib.import_module("wasmtime")
    _report(event="started")
    try:
        source, store = _read_module(request), _store(wasmtime, request)
    except OSError as error:
        _report(event="refused", errno=error.errno, path=error.filename)
    except ValueError as error:
        _report(event="invalid", message=str(error))
    else:
        _report(event="exited", **_run(wasmtime, store, source, request), fuel_left=store.get_fuel())
    os._exit(0)  # a thread of wasmtime's may still wait for input


if __name__ == "__main__":
    _main()
