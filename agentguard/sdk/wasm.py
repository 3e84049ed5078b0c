"""The calls behind `run_wasm`. Wasmtime is an ordinary command in the sandbox, copied in at its first use.

So it works on every back end, and the program that uses the SDK never loads it.
"""

import functools
import hashlib
import importlib.util
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from agentguard import paths
from agentguard.protocol import frames
from agentguard.sdk import calls
from agentguard.sdk.options import refuse_unknown
from agentguard.sdk.results import CodeError, ExecResult, SandboxError, WasmResult

FUEL = 10_000_000_000
MEMORY = 256 * 1024 * 1024

Module = bytes | calls.StrPath
Directories = Iterable[calls.StrPath] | Mapping[str, calls.StrPath]

_RUNTIME = "/tmp/.agentguard-wasmtime"
# The program is the archive's last file, and each is renamed into place: where it is there, all are whole.
_UNPACK = """import io, os, sys, zipfile
with zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read())) as archive:
    for name in archive.namelist():
        os.makedirs(os.path.dirname(path := os.path.join(sys.argv[1], name)), exist_ok=True)
        with open(new := f"{path}.{os.getpid()}", "wb") as file:
            file.write(archive.read(name))
        os.rename(new, path)"""


class WasmOptions(TypedDict, total=False):
    """The keyword arguments of `run_wasm`."""

    input: str | bytes
    env: Mapping[str, str] | None
    read: Directories
    write: Directories
    fuel: int
    memory: int
    timeout: float | str | None
    max_output: int
    on_stdout: calls.Listener
    on_stderr: calls.Listener


@functools.cache
def _package() -> Path:
    if not (spec := importlib.util.find_spec("wasmtime")) or not spec.origin:
        raise SandboxError("run_wasm needs the wasmtime package.", "Install agentguard with its extra: '.[wasm]'")
    return Path(spec.origin).parent


def install_call(python: str) -> calls.ExecCall:
    """Return the call that copies the wasmtime package, and the program that uses it, into the sandbox."""
    import zipfile  # it would slow the start of every program that uses the SDK

    package = _package()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in package.rglob("*"):
            if path.suffix in (".py", ".so"):
                archive.writestr(str(path.relative_to(package.parent)), path.read_bytes())
        archive.writestr("wasi_main.py", Path(paths.PACKAGE, "guest/wasi_main.py").read_bytes())
    return calls.ExecCall(
        [python, "-IS", "-c", _UNPACK, _RUNTIME], None, buffer.getvalue(), None, "", (4000, None, None)
    )


def start_error(stderr: str) -> SandboxError:
    reason = "".join(stderr.strip().splitlines()[-1:])
    return SandboxError(
        f"Wasmtime could not start in the sandbox: {reason}.",
        "It needs Python 3.9 or newer there (the option `python`), and 30 MB in /tmp.",
    )


def check_installed(result: ExecResult) -> None:
    if result.exit_code:
        raise start_error(result.stderr)


def _text(word: calls.StrPath) -> str:
    try:
        return calls.as_word(word).encode().decode()
    except UnicodeEncodeError:
        raise ValueError(f"{word!r} is not UTF-8, as WASI's arguments, variables and paths must be") from None


def _directories(options: WasmOptions) -> list[tuple[str, str, bool]]:
    """List each directory's name in the module, its path in the sandbox, and whether it may be written."""
    found = []
    for key, given in (("read", options.get("read", ())), ("write", options.get("write", ()))):
        if isinstance(given, str | os.PathLike):
            raise TypeError(f"{key} takes a list, as in {key}=[{given!r}]")
        pairs = given.items() if isinstance(given, Mapping) else ((one, one) for one in given)
        found += [(_text(name), _text(path), key == "write") for name, path in pairs]
    names = [name for name, _, _ in found]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the directory {twice[0]!r} is named twice: `write` lets the module read it too")
    return found


def _limit(name: str, number: object, unit: str) -> int:
    if not isinstance(number, int) or not 0 < number < 1 << 63:
        raise ValueError(f"{name} is {number!r}: give a whole number of {unit} above 0")
    return number


def _source(module: Module) -> bytes | None:
    """Return the module's binary or text, or None if it is a path."""
    is_text = isinstance(module, str) and module.lstrip("\ufeff \t\r\n").startswith(("(", ";;"))
    if isinstance(module, os.PathLike) or (isinstance(module, str) and not is_text):
        return None
    if len(source := calls.as_bytes(module)) > frames.MAX_FILE_BYTES:
        raise ValueError(f"the module has {len(source)} bytes, over the limit of {frames.MAX_FILE_BYTES}")
    return source


class WasmCall(calls.PrintingCall[WasmResult | SandboxError]):
    """Runs a WASI module. The result is an error if Wasmtime did not start, as before it has been copied in."""

    def __init__(self, python: str, module: Module, args: Iterable[calls.StrPath], options: WasmOptions) -> None:
        refuse_unknown("run_wasm", options, WasmOptions)
        if isinstance(args, str):
            raise TypeError(f"args takes a list, as in args=[{args!r}]")
        _package()
        source = _source(module)
        path = None if source is not None or isinstance(module, bytes) else _text(module)
        self._fuel = _limit("fuel", options.get("fuel", FUEL), "instructions")
        wanted = {
            "path": path,
            "bytes": len(source or b""),
            "sha256": None if source is None else hashlib.sha256(source).hexdigest(),  # for the audit log
            "fuel": self._fuel,
            "memory": _limit("memory", options.get("memory", MEMORY), "bytes"),
            "directories": _directories(options),
            "argv": [os.path.basename(path or "module.wasm"), *map(_text, args)],
        }
        # The variables go apart from the arguments, which the audit log has.
        env = {_text(name): _text(text) for name, text in calls.checked_env(options.get("env")).items()}
        request = {
            "op": "exec",
            "argv": [python, "-IS", f"{_RUNTIME}/wasi_main.py", json.dumps(wanted)],
            "env": {"AGENTGUARD_WASI_ENV": json.dumps(env)},
            "timeout": calls.as_seconds(options.get("timeout")),
        }
        super().__init__(request, (source or b"") + calls.as_bytes(options.get("input", b"")))
        self._listen(options.get("max_output", calls.MAX_OUTPUT), options.get("on_stdout"), options.get("on_stderr"))
        self._frames = frames.FrameDecoder(frames.CHUNK)
        self._report: dict[str, Any] = {}
        self._own_stderr = b""

    def again(self) -> "WasmCall":
        """Make the call ready to be sent once more."""
        self.done, self._own_stderr, self._frames = False, b"", frames.FrameDecoder(frames.CHUNK)
        return self

    def _on_data(self, kind: int, payload: bytes) -> None:
        if kind != frames.STDOUT:
            self._own_stderr = (self._own_stderr + payload)[-4000:]
            return
        self._frames.feed(payload)
        try:
            inner = [(kind, dict(json.loads(data)) if kind == frames.MESSAGE else data) for kind, data in self._frames]
        except (ValueError, TypeError, RecursionError):
            raise self._garbled() from None
        for inner_kind, content in inner:
            if isinstance(content, dict):
                self._report = content
            else:
                super()._on_data(inner_kind, content)

    @staticmethod
    def _garbled() -> SandboxError:
        return SandboxError("Wasmtime's report cannot be read.", f"Remove {_RUNTIME} in the sandbox, and try again.")

    def _result(self, value: dict[str, Any]) -> WasmResult | SandboxError:
        stderr, status, used = self._own_stderr.decode(errors="replace"), value["exit_code"], None
        error: CodeError | None = None
        match self._report:
            case {"event": "refused", "errno": int(number), "path": path} if 0 < number < 4096:
                raise OSError(number, os.strerror(number), path)
            case {"event": "invalid", "message": str(message)}:
                raise ValueError(message)
            case {"event": "exited", "exit_code": int(status), "fuel_left": int(left), **rest}:
                used = self._fuel - left
                match rest.get("error"):
                    case {"type": str(kind), "message": str(message), "traceback": str(traceback)}:
                        error = CodeError(kind, message, traceback, None)
            case _ if value["timed_out"]:
                error = CodeError("Timeout", f"after {self._request['timeout']:g} s the module was killed", "", None)
            case {"event": "started"}:
                error = CodeError("InterpreterExit", f"Wasmtime ended with status {status}", stderr, None)
            case _:
                return start_error(value["unrunnable"][0].rstrip(".") if "unrunnable" in value else stderr)
        return WasmResult(
            status, error=error, fuel_used=used, timed_out=used is None and value["timed_out"], **self._printed()
        )
