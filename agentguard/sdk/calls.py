"""The protocol of each SDK call, with no I/O, so that both the blocking and the asyncio sandbox can drive it."""

import codecs
import errno
import json
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Generic, Literal, TypeVar

from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.sdk import rich_results
from agentguard.sdk.results import CodeError, CodeResult, CodeWarning, Entry, ExecResult, SandboxError, Variable
from agentguard.util import durations

MAX_OUTPUT = 1_000_000
_TOO_LARGE = f"File is over the limit of {frames.MAX_FILE_BYTES} bytes"

_T = TypeVar("_T")
StrPath = str | os.PathLike[str]
Command = str | Sequence[StrPath]
Language = Literal["python", "javascript"]
Listener = Callable[[str], object] | None


def checked(payload: bytes) -> dict[str, Any]:
    """Decode a message from the daemon, and raise SandboxError if it reports a failure."""
    try:
        return connection.checked(payload)
    except AgentGuardError as failure:
        raise SandboxError.of(failure) from None


def as_bytes(data: str | bytes) -> bytes:
    return data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(memoryview(data))


def as_seconds(timeout: float | str | None) -> float | None:
    if isinstance(timeout, str):
        try:
            timeout = durations.seconds(timeout)
        except ValueError as error:
            raise ValueError(f"timeout is {timeout!r}: {error}") from None
    if timeout is not None and not 0 < timeout <= 1e9:
        raise ValueError(f"timeout is {timeout!r}: give a number of seconds above 0, or None")
    return timeout


def as_word(word: StrPath) -> str:
    if b"\0" in os.fsencode(text := os.fsdecode(word)):
        raise ValueError(f"{text!r} has a NUL character, which no argument, variable or path can hold")
    return text


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if bad := [name for name in env or () if not name or "=" in name]:
        raise ValueError(f"{bad[0]!r} cannot be a variable's name")
    return {as_word(name): as_word(text) for name, text in (env or {}).items()}


class _Output:
    """Collects one output stream. Past the limit it keeps the start and the end, where a build says what failed."""

    def __init__(self, most: int, listener: Listener) -> None:
        if most < 0:
            raise ValueError(f"max_output is {most}: give a number of bytes")
        self.left_out = 0
        self._most, self._listener = most, listener
        self._kept = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes, *, last: bool = False) -> None:
        self._kept += data
        if len(self._kept) > (self._most if last else 2 * self._most):
            over, middle = len(self._kept) - self._most, self._most // 2
            del self._kept[middle : middle + over]
            self.left_out += over
        if self._listener and (text := self._decoder.decode(data, last)):
            self._listener(text)

    def text(self) -> str:
        self.add(b"", last=True)
        if self.left_out:
            middle = self._most // 2
            self._kept[middle:middle] = b"\n[agentguard: output truncated, %d bytes left out]\n" % self.left_out
        return self._kept.decode(errors="replace")


class Call(Generic[_T]):
    """One call's state machine. Send what `opening` returns, then what `on_frame` returns, until `done`."""

    def __init__(self, request: dict[str, Any], data: bytes | None = None) -> None:
        self.done = False
        self._request = request
        self._data = data
        self._input: memoryview | None = None
        self._last = b""

    def opening(self) -> bytes:
        self._input = None if self._data is None else memoryview(self._data)
        return frames.message(self._request) + b"".join(self._piece() for _ in range(frames.INPUT_WINDOW))

    def _piece(self) -> bytes:
        if self._input is None:
            return b""
        piece = bytes(self._input[: frames.CHUNK])
        self._input = self._input[frames.CHUNK :] if piece else None
        return frames.frame(frames.STDIN, piece)

    def on_frame(self, kind: int, payload: bytes) -> bytes:
        """Handle a frame from the daemon, and return the bytes to send in reply, if any."""
        if kind != frames.MESSAGE:
            self._on_data(kind, payload)
        elif (message := json.loads(payload))["event"] == "consumed":
            return self._piece()
        elif message["event"] == "suspended":
            return frames.message({"op": "signal", "number": signal.SIGCONT})
        elif message["event"] == "listed":
            self._on_entries(message["entries"])
        else:
            self.done, self._last = True, payload
        return b""

    def result(self) -> _T:
        value = checked(self._last)["value"]
        if number := value.get("errno"):
            reasons = {errno.EFBIG: _TOO_LARGE, errno.EINVAL: "Not a regular file"}
            path = self._request.get("path", self._request.get("directory"))
            raise OSError(number, reasons.get(number) or os.strerror(number), path)
        return self._result(value)

    def _on_data(self, kind: int, payload: bytes) -> None:
        pass

    def _on_entries(self, entries: list[Any]) -> None:
        pass

    def _result(self, value: dict[str, Any]) -> _T:
        raise NotImplementedError


class PrintingCall(Call[_T]):
    """A call that collects output."""

    def _listen(self, most: int, on_stdout: Listener, on_stderr: Listener) -> None:
        self._stdout, self._stderr = _Output(most, on_stdout), _Output(most, on_stderr)

    def _on_data(self, kind: int, payload: bytes) -> None:
        (self._stdout if kind == frames.STDOUT else self._stderr).add(payload)

    def _printed(self) -> dict[str, Any]:
        texts = {"stdout": self._stdout.text(), "stderr": self._stderr.text()}
        return {**texts, "truncated": bool(self._stdout.left_out or self._stderr.left_out)}


class ExecCall(PrintingCall[ExecResult]):
    """Runs a command."""

    def __init__(
        self,
        command: Command,
        timeout: float | str | None,
        input: str | bytes,
        env: Mapping[str, str] | None,
        cwd: StrPath,
        output: tuple[int, Listener, Listener],
    ) -> None:
        argv = list(map(as_word, ["/bin/sh", "-c", command] if isinstance(command, str) else command))
        if not argv or not argv[0]:
            raise ValueError('there is no command: give a list such as ["ls", "-l"], or a line for the shell')
        env = checked_env(env)
        request = {"op": "exec", "argv": argv, "env": env, "directory": as_word(cwd), "timeout": as_seconds(timeout)}
        super().__init__(request, as_bytes(input))
        self._listen(*output)

    def _result(self, value: dict[str, Any]) -> ExecResult:
        if "unrunnable" in value:
            self._stderr.add(as_bytes(f"agentguard: {value['unrunnable'][0]}\n"))
        return ExecResult(value["exit_code"], timed_out=value["timed_out"], **self._printed())


class CodeCall(PrintingCall[CodeResult]):
    """Runs code in one of the sandbox's interpreters. `interpreter` is the part of the request that says which."""

    def __init__(
        self,
        code: str,
        timeout: float | str | None,
        interpreter: Mapping[str, object],
        warn: Callable[[str], list[CodeWarning]],
        output: tuple[int, Listener, Listener],
    ) -> None:
        if (size := len(as_bytes(code))) > frames.MAX_CODE_BYTES:
            raise ValueError(
                f"the code has {size} bytes, over the limit of {frames.MAX_CODE_BYTES}: write its data to a file"
            )
        self._warnings = warn(code)
        request = {**interpreter, "code": code, "timeout": as_seconds(timeout)}
        super().__init__({**request, "warnings": list(map(asdict, self._warnings))})
        self._listen(*output)

    def _result(self, value: dict[str, Any]) -> CodeResult:
        raised, ended = value.get("error") or {}, "exit_code" in value
        error = CodeError(**raised) if raised else None
        timed_out = value["timed_out"] and bool(ended or raised)  # else it finished as its time ran out
        if timed_out:
            fate = "was killed, and its variables are lost" if ended else "was interrupted"
            message = f"after {self._request['timeout']:g} s the code {fate}"
            error = CodeError("Timeout", message, raised.get("traceback", ""), raised.get("line"))
        elif ended:
            message = f"the interpreter ended with status {value['exit_code']}, and its variables are lost"
            error = CodeError("InterpreterExit", message, "", None)
        results, dropped = rich_results.decode(value.get("results", []))
        self._stderr.add(as_bytes("".join(dropped)))
        printed = self._printed()
        printed["truncated"] |= bool(dropped or value.get("truncated"))
        return CodeResult(
            value=value.get("value"),
            error=error,
            variables={name: Variable(*rest) for name, *rest in value.get("variables", ())},
            warnings=self._warnings,
            timed_out=timed_out,
            fresh=value["fresh"],
            results=results,
            **printed,
        )


class ReadCall(Call[bytes]):
    """Reads a file."""

    def __init__(self, path: StrPath) -> None:
        super().__init__({"op": "read", "path": as_word(path)})
        self._pieces: list[bytes] = []

    def _on_data(self, kind: int, payload: bytes) -> None:
        self._pieces.append(payload)

    def _result(self, value: dict[str, Any]) -> bytes:
        return b"".join(self._pieces)


class WriteCall(Call[None]):
    """Writes a file."""

    def __init__(self, path: StrPath, data: str | bytes, mode: int | None) -> None:
        if len(data := as_bytes(data)) > frames.MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, _TOO_LARGE, as_word(path))
        if mode is not None and not 0 <= mode <= 0o777:
            raise ValueError(f"mode is {mode:#o}: give one from 0 to 0o777")
        super().__init__({"op": "write", "path": as_word(path), "mode": mode}, data)

    def _result(self, value: dict[str, Any]) -> None:
        pass


class ListCall(Call[list[Entry]]):
    """Lists a directory."""

    def __init__(self, path: StrPath) -> None:
        super().__init__({"op": "list", "path": as_word(path)})
        self._entries: list[Entry] = []

    def _on_entries(self, entries: list[Any]) -> None:
        self._entries += (Entry(*one) for one in entries)

    def _result(self, value: dict[str, Any]) -> list[Entry]:
        return self._entries
