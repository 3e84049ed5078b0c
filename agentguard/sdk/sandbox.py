"""The SDK's blocking sandbox."""

import contextlib
import threading
from collections.abc import Iterable, Mapping
from typing import Self, TypeVar, Unpack

from agentguard.client.connection import Connection
from agentguard.sdk import calls, wasm
from agentguard.sdk.connection_pool import MAX_CALLS, ConnectionPool, gone
from agentguard.sdk.options import Options, refuse_unknown, request_for
from agentguard.sdk.results import CodeResult, Entry, ExecResult, Outcome, SandboxError, WasmResult

_T = TypeVar("_T")


def _receive(link: Connection) -> tuple[int, bytes]:
    try:
        return link.receive()
    except EOFError:
        raise gone() from None


class Sandbox:
    """A running sandbox, which threads may share. It ends when it is closed or dropped, or its process ends."""

    def __init__(self, repo: calls.StrPath | None = None, **options: Unpack[Options]) -> None:
        """Start a sandbox: a task on a copy of `repo`, or without one, in an empty directory that is not kept."""
        refuse_unknown("a sandbox", options, Options)
        self._call_slots = threading.Semaphore(MAX_CALLS)
        self._pool = pool = ConnectionPool(request_for(repo, options), options)
        try:
            if setup := pool.begin(_receive(pool.owner)[1]):
                pool.check_setup(self._call(setup))
        except BaseException:
            pool.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End all the sandbox's processes. If it has a repository, the branch is there when this returns."""
        if self._pool.ask_for_end():
            try:
                payload = None
                with contextlib.suppress(EOFError):
                    payload = self._pool.owner.receive()[1]
                self._pool.end(payload)
            finally:
                self._pool.release()

    @property
    def name(self) -> str:
        """The task's name, for `agentguard exec`, `approve`, `audit show` and the rest."""
        return self._pool.name

    @property
    def notices(self) -> list[str]:
        """The notices that `agentguard run` would print at the start, such as a protection that is unavailable."""
        return self._pool.notices

    @property
    def outcome(self) -> Outcome | None:
        """How the sandbox ended, or None until it has been closed."""
        return self._pool.outcome

    def exec(
        self,
        command: calls.Command,
        *,
        timeout: float | str | None = None,
        input: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: calls.StrPath = "",
        max_output: int = calls.MAX_OUTPUT,
        on_stdout: calls.Listener = None,
        on_stderr: calls.Listener = None,
    ) -> ExecResult:
        """Run a program with its arguments, or a line for `sh`. At the timeout, all that it has started is killed."""
        return self._call(calls.ExecCall(command, timeout, input, env, cwd, (max_output, on_stdout, on_stderr)))

    def run_python(
        self,
        code: str,
        *,
        timeout: float | str | None = None,
        max_output: int = calls.MAX_OUTPUT,
        on_stdout: calls.Listener = None,
        on_stderr: calls.Listener = None,
    ) -> CodeResult:
        """Run code in the sandbox's interpreter, whose variables live on between calls."""
        return self._call(self._pool.code_call(code, "python", timeout, (max_output, on_stdout, on_stderr)))

    def run_code(
        self,
        code: str,
        language: calls.Language = "python",
        *,
        timeout: float | str | None = None,
        max_output: int = calls.MAX_OUTPUT,
        on_stdout: calls.Listener = None,
        on_stderr: calls.Listener = None,
    ) -> CodeResult:
        """Run Python, or JavaScript on Node.js. Each language has one interpreter, whose variables live on."""
        return self._call(self._pool.code_call(code, language, timeout, (max_output, on_stdout, on_stderr)))

    def run_wasm(
        self, module: wasm.Module, args: Iterable[calls.StrPath] = (), **options: Unpack[wasm.WasmOptions]
    ) -> WasmResult:
        """Run a WASI module under Wasmtime: its binary, its text, or its path in the sandbox."""
        python = self._pool.python
        call = wasm.WasmCall(python, module, args, options)
        if isinstance(result := self._call(call), SandboxError):
            wasm.check_installed(self._call(wasm.install_call(python)))
            result = self._call(call.again())
        if isinstance(result, SandboxError):
            raise result
        return result

    def read(self, path: calls.StrPath) -> bytes:
        """Return a file's content. Raises OSError as `open` would inside."""
        return self._call(calls.ReadCall(path))

    def write(self, path: calls.StrPath, data: str | bytes, *, mode: int | None = None) -> None:
        """Replace a file whole, and make the directories above it."""
        self._call(calls.WriteCall(path, data, mode))

    def listdir(self, path: calls.StrPath = ".") -> list[Entry]:
        """Return a directory's entries, sorted by name. Links among them are not followed."""
        return self._call(calls.ListCall(path))

    def _call(self, call: calls.Call[_T]) -> _T:
        with self._call_slots:
            link = self._pool.borrow() or self._pool.reconnect()
            try:
                link.write(call.opening())
                while not call.done:
                    if reply := call.on_frame(*_receive(link)):
                        link.write(reply)
            except BaseException:
                link.hang_up()  # which ends the command
                raise
            self._pool.give_back(link)
        return call.result()
