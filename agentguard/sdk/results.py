"""What the SDK's calls give back. Any text in them may come from the sandbox."""

from dataclasses import dataclass, field
from typing import Any, Literal

from agentguard.errors import AgentGuardError


class SandboxError(AgentGuardError):
    """The sandbox could not be made, has ended, or could not do as it was asked. `fix` says what to try."""

    @classmethod
    def of(cls, failure: AgentGuardError) -> "SandboxError":
        return cls(failure.message, failure.fix, failure.status)

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".rstrip()


@dataclass(frozen=True)
class ExecResult:
    """The exit status and the output of a command."""

    exit_code: int  # 124 at the timeout, 126 not runnable, 127 not found, 128+N for signal N
    stdout: str
    stderr: str
    truncated: bool
    timed_out: bool


@dataclass(frozen=True)
class PythonError:
    """The exception, timeout or interpreter exit that ended a call's code."""

    type: str  # the exception's name; or Timeout, or InterpreterExit
    message: str
    traceback: str
    line: int | None  # in the code of this call


@dataclass(frozen=True)
class Variable:
    """A summary of one of the interpreter's variables."""

    type: str
    summary: str  # a small value itself, a length or a shape; else empty


@dataclass(frozen=True)
class CodeWarning:
    """A risky name that a line of code uses."""

    kind: str
    line: int
    message: str


@dataclass(frozen=True)
class RichResult:
    """A plot, a table or another displayed value, in each format that it has."""

    text: str = ""
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    svg: str | None = None
    html: str | None = None
    markdown: str | None = None
    latex: str | None = None
    json: Any = None


@dataclass(frozen=True)
class PythonResult:
    """The output, the value and the variables after a `run_code` or `run_python` call."""

    stdout: str
    stderr: str
    value: str | None  # the repr of the last expression, unless that is None or there is none
    error: PythonError | None
    variables: dict[str, Variable]
    warnings: list[CodeWarning]
    truncated: bool
    timed_out: bool
    fresh: bool  # it ran in a new interpreter, without the variables of any earlier call
    results: list[RichResult] = field(default_factory=list)


# Every language has the same results.
CodeError = PythonError
CodeResult = PythonResult


@dataclass(frozen=True)
class WasmResult:
    """The exit status, the output and the fuel of a WASI module."""

    exit_code: int  # 124 at the timeout, 126 if it could not be started, 134 for a trap
    stdout: str
    stderr: str
    error: CodeError | None
    fuel_used: int | None  # None if Wasmtime was killed
    truncated: bool
    timed_out: bool


@dataclass(frozen=True)
class Entry:
    """An entry of a directory."""

    name: str
    kind: Literal["file", "directory", "link", "other"]
    size: int
    mode: int
    modified: float  # seconds since the epoch


@dataclass(frozen=True)
class Outcome:
    """How a sandbox ended. `agentguard show` has the rest, if it had a repository."""

    branch: str | None  # None if nothing changed, or there is no repository
    held: list[str]
    ended_by: Literal["exit", "stop", "timeout", "limit", "crash"]
