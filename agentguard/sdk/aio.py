"""The SDK's sandbox for asyncio."""

import asyncio
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self, TypeVar, Unpack

from agentguard.client.aio import AsyncConnection
from agentguard.sdk import calls, wasm
from agentguard.sdk.connection_pool import MAX_CALLS, ConnectionPool, gone
from agentguard.sdk.options import Options, refuse_unknown, request_for
from agentguard.sdk.results import CodeResult, Entry, ExecResult, Outcome, SandboxError, WasmResult

_T = TypeVar("_T")


async def _receive(link: AsyncConnection) -> tuple[int, bytes]:
    try:
        return await link.receive()
    except EOFError:
        raise gone() from None


class AsyncSandbox:
    """The asyncio form of `Sandbox`. Start it with `async with` or `await`. Cancelling a call ends what it runs."""

    def __init__(self, repo: calls.StrPath | None = None, **options: Unpack[Options]) -> None:
        refuse_unknown("a sandbox", options, Options)
        self._wanted = request_for(repo, options), options
        self._call_slots = asyncio.Semaphore(MAX_CALLS)
        self._starting = asyncio.Lock()
        self._started: ConnectionPool | None = None

    @property
    def _pool(self) -> ConnectionPool:
        if not self._started:
            raise SandboxError("the sandbox has not been started.", "Use `async with`, or await it.")
        return self._started

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        async with self._starting:
            if not self._started:
                pool = await asyncio.to_thread(ConnectionPool, *self._wanted)  # it may have to start the daemon
                await self._start(pool)
        return self

    async def _start(self, pool: ConnectionPool) -> None:
        try:
            setup = pool.begin((await _receive(AsyncConnection(pool.owner)))[1])
            self._started = pool
            if setup:
                pool.check_setup(await self._call(setup))
        except BaseException:
            pool.release()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End all the sandbox's processes. If it has a repository, the branch is there when this returns."""
        if (pool := self._started) and pool.ask_for_end():
            try:
                pool.end((await AsyncConnection(pool.owner).receive())[1])
            except EOFError:
                await asyncio.to_thread(pool.end, None)
            finally:
                pool.release()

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
        return self._started.outcome if self._started else None

    async def exec(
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
        return await self._call(calls.ExecCall(command, timeout, input, env, cwd, (max_output, on_stdout, on_stderr)))

    async def run_python(
        self,
        code: str,
        *,
        timeout: float | str | None = None,
        max_output: int = calls.MAX_OUTPUT,
        on_stdout: calls.Listener = None,
        on_stderr: calls.Listener = None,
    ) -> CodeResult:
        """Run code in the sandbox's interpreter, whose variables live on between calls."""
        return await self._call(self._pool.code_call(code, "python", timeout, (max_output, on_stdout, on_stderr)))

    async def run_code(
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
        return await self._call(self._pool.code_call(code, language, timeout, (max_output, on_stdout, on_stderr)))

    async def run_wasm(
        self, module: wasm.Module, args: Iterable[calls.StrPath] = (), **options: Unpack[wasm.WasmOptions]
    ) -> WasmResult:
        """Run a WASI module under Wasmtime: its binary, its text, or its path in the sandbox."""
        python = self._pool.python
        call = wasm.WasmCall(python, module, args, options)
        if isinstance(result := await self._call(call), SandboxError):
            wasm.check_installed(await self._call(await asyncio.to_thread(wasm.install_call, python)))
            result = await self._call(call.again())
        if isinstance(result, SandboxError):
            raise result
        return result

    async def read(self, path: calls.StrPath) -> bytes:
        """Return a file's content. Raises OSError as `open` would inside."""
        return await self._call(calls.ReadCall(path))

    async def write(self, path: calls.StrPath, data: str | bytes, *, mode: int | None = None) -> None:
        """Replace a file whole, and make the directories above it."""
        await self._call(calls.WriteCall(path, data, mode))

    async def listdir(self, path: calls.StrPath = ".") -> list[Entry]:
        """Return a directory's entries, sorted by name. Links among them are not followed."""
        return await self._call(calls.ListCall(path))

    async def _call(self, call: calls.Call[_T]) -> _T:
        async with self._call_slots:
            link = self._pool.borrow() or await asyncio.to_thread(self._pool.reconnect)
            stream = AsyncConnection(link)
            try:
                await stream.write(call.opening())
                while not call.done:
                    if reply := call.on_frame(*await _receive(stream)):
                        await stream.write(reply)
            except BaseException:
                link.hang_up()  # which ends the command
                raise
            self._pool.give_back(link)
        return call.result()
