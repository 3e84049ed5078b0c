"""The SDK's sandbox for asyncio."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Generator, Mapping
from typing import Any, Self, TypeVar, Unpack

from agentguard.sdk import calls
from agentguard.sdk.connection_pool import MAX_CALLS, ConnectionPool, Options, PooledConnection, gone, request_for
from agentguard.sdk.results import Entry, ExecResult, Outcome, PythonResult, SandboxError

_T = TypeVar("_T")


async def _ready(line: PooledConnection, watch: Callable[..., object], forget: Callable[[int], object]) -> None:
    watch(line.fd, (event := asyncio.Event()).set)
    try:
        await event.wait()
    finally:
        forget(line.fd)


async def _receive(line: PooledConnection) -> tuple[int, bytes]:
    loop = asyncio.get_running_loop()
    while not (frame := next(line.buffered(), None)):
        await _ready(line, loop.add_reader, loop.remove_reader)
        try:
            line.fill()
        except BlockingIOError:
            pass
        except EOFError:
            raise gone() from None
    return frame


async def _send(line: PooledConnection, data: bytes) -> None:
    loop, rest = asyncio.get_running_loop(), memoryview(data)
    with contextlib.suppress(ConnectionError):  # noticed by reading
        while rest:
            try:
                rest = rest[line.socket.send(rest, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await _ready(line, loop.add_writer, loop.remove_writer)


class AsyncSandbox:
    """The asyncio form of `Sandbox`. Start it with `async with` or `await`. Cancelling a call ends what it runs."""

    def __init__(self, repo: calls.StrPath | None = None, **options: Unpack[Options]) -> None:
        self._wanted = request_for(repo, options), options.get("python", "python3")
        self._turns = asyncio.Semaphore(MAX_CALLS)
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
                await self._start(
                    await asyncio.to_thread(ConnectionPool, *self._wanted)
                )  # it may have to start the daemon
        return self

    async def _start(self, pool: ConnectionPool) -> None:
        try:
            setup = pool.begin((await _receive(pool.owner))[1])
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
                pool.end((await _receive(pool.owner))[1])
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
    ) -> PythonResult:
        """Run code in the sandbox's interpreter, whose variables live on between calls."""
        pool, output = self._pool, (max_output, on_stdout, on_stderr)
        return await self._call(calls.PythonCall(code, timeout, pool.python, pool.reader.warnings, output))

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
        async with self._turns:
            line = self._pool.borrow()
            try:
                await _send(line, call.opening())
                while not call.done:
                    if reply := call.on_frame(*await _receive(line)):
                        await _send(line, reply)
            except BaseException:
                line.hang_up()  # which ends the command
                raise
            self._pool.give_back(line)
        return call.result()
