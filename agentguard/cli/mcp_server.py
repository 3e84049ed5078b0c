"""Serves the SDK as MCP tools over stdio. The policy comes from the user's config and flags; no tool can set it."""

import asyncio
import base64
import binascii
import contextlib
import inspect
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ToolAnnotations

from agentguard import __version__
from agentguard.cli import mcp_results, output
from agentguard.sdk import wasm
from agentguard.sdk.aio import AsyncSandbox
from agentguard.sdk.calls import Language
from agentguard.sdk.options import Options
from agentguard.sdk.results import Entry, ExecResult, Outcome, SandboxError, WasmResult

# What comes back goes into a model's context.
MAX_OUTPUT = 50_000
MAX_ENTRIES = 500
TIMEOUT = 120

_INSTRUCTIONS = """These tools work in one Linux sandbox, whose files, background processes and variables \
last from call to call. Paths are the sandbox's own. It reaches only the hosts that the user allows, and only the \
user can allow more."""

_Encoding = Literal["utf-8", "base64"]
_Evaluated = Annotated[CallToolResult, mcp_results.McpCodeResult]


@dataclass
class Content:
    content: str
    encoding: _Encoding
    size: int  # of the whole file
    next_offset: int | None


@dataclass
class Written:
    size: int


@dataclass
class Listing:
    entries: list[Entry]
    total: int


@dataclass
class Ended:
    ended: Outcome | None


def _as_text(piece: bytes, *, is_last: bool) -> str | None:
    """Decode `piece`, dropping a character that is cut off at its end. Return None if it is not text."""
    try:
        return None if b"\0" in piece else piece.decode()
    except UnicodeDecodeError as error:
        split = not is_last and error.start and error.reason == "unexpected end of data"
        return piece[: error.start].decode() if split else None


class _Tools:
    def __init__(self, repo: str | None, options: Options) -> None:
        self._repo, self._options = repo, options
        self._box = AsyncSandbox(repo, **options)
        self._announced = False

    @contextlib.asynccontextmanager
    async def _sandbox(self) -> AsyncIterator[AsyncSandbox]:
        """Yield the sandbox, starting it on first use. Turn errors into ToolError, which the model sees."""
        try:
            box = await self._box
            if not self._announced:
                self._announced = True
                output.note(*(f"agentguard: {line}" for line in (f"the sandbox is {box.name}.", *box.notices)))
            yield box
        except SandboxError as error:
            raise ToolError(f"{error} If the sandbox has ended, `reset` gives a new one.") from None
        except (OSError, ValueError) as error:
            raise ToolError(str(error)) from None

    async def exec(
        self, command: str, timeout: float = TIMEOUT, input: str = "", cwd: str = "", max_output: int = MAX_OUTPUT
    ) -> ExecResult:
        """Run a line of `sh` in the sandbox. After `timeout` seconds it is killed, with all that it started.
        What it leaves in the background with `&` lives on. Output past `max_output` bytes loses its middle."""
        async with self._sandbox() as box:
            most = min(max_output, 20 * MAX_OUTPUT)
            return await box.exec(command, timeout=timeout, input=input, cwd=cwd, max_output=most)

    async def run_python(self, code: str, timeout: float = TIMEOUT) -> _Evaluated:
        """Run Python in the sandbox. Variables live on between calls, as in a notebook.
        `value` is the repr of the last expression. `warnings` are advice: the code has run all the same.
        matplotlib's figures come back as images. Tables, and what is passed to `display()`, are in `results`."""
        return await self.run_code(code, "python", timeout)

    async def run_code(self, code: str, language: Language = "python", timeout: float = TIMEOUT) -> _Evaluated:
        """Run Python, as `run_python` does, or JavaScript on Node.js. Variables live on between calls.
        JavaScript has `await` at the top level, `import`, `require()` and `display()`."""
        async with self._sandbox() as box:
            return mcp_results.tool_result(await box.run_code(code, language, timeout=timeout, max_output=MAX_OUTPUT))

    async def run_wasm(
        self,
        module: str,
        args: tuple[str, ...] = (),
        input: str = "",
        read: tuple[str, ...] = (),
        write: tuple[str, ...] = (),
        fuel: int = wasm.FUEL,
        memory: int = wasm.MEMORY,
        timeout: float = TIMEOUT,
    ) -> WasmResult:
        """Run a WASI preview 1 module under Wasmtime. `module` is its path in the sandbox, or WebAssembly text.
        It sees only the sandbox's directories in `read` and `write`, and no network.
        `fuel` is about a number of instructions, and `memory` is in bytes."""
        async with self._sandbox() as box:
            return await box.run_wasm(
                module,
                args,
                input=input,
                read=read,
                write=write,
                fuel=fuel,
                memory=memory,
                timeout=timeout,
                max_output=MAX_OUTPUT,
            )

    async def read_file(self, path: str, offset: int = 0, length: int = MAX_OUTPUT) -> Content:
        """Read `length` bytes of a file in the sandbox, from `offset`. What is not text comes as base64.
        If there is more, `next_offset` says where to go on."""
        if offset < 0 or not 0 < length <= 20 * MAX_OUTPUT:
            raise ToolError(f"offset must be 0 or more, and length from 1 to {20 * MAX_OUTPUT}.")
        async with self._sandbox() as box:
            data = await box.read(path)
        piece = data[offset : offset + length]
        text = _as_text(piece, is_last=offset + length >= len(data))
        end = offset + len(piece if text is None else text.encode())
        rest = end if end < len(data) else None
        if text is None:
            return Content(base64.b64encode(piece).decode(), "base64", len(data), rest)
        return Content(text, "utf-8", len(data), rest)

    async def write_file(self, path: str, content: str, encoding: _Encoding = "utf-8") -> Written:
        """Create or replace a file in the sandbox, and the directories above it."""
        async with self._sandbox() as box:
            try:
                data = content.encode() if encoding == "utf-8" else base64.b64decode(content, validate=True)
            except binascii.Error as error:
                raise ToolError(f"content is not base64: {error}.") from None
            await box.write(path, data)
        return Written(len(data))

    async def list_files(self, path: str = ".", offset: int = 0) -> Listing:
        """List a directory in the sandbox by name, 500 entries at a time from `offset`."""
        async with self._sandbox() as box:
            entries = await box.listdir(path)
        # JSON that goes out as UTF-8 cannot carry a name that is not.
        shown = [
            Entry(**{**vars(one), "name": one.name.encode(errors="replace").decode()})
            for one in entries[max(offset, 0) :][:MAX_ENTRIES]
        ]
        return Listing(shown, len(entries))

    async def reset(self) -> Ended:
        """End the sandbox; the next call gets a new one under the same policy. Its processes and variables go.
        So do its files, unless it works on a repository: then its changes stay on a branch for the user to review."""
        try:
            old, self._box, self._announced = self._box, AsyncSandbox(self._repo, **self._options), False
            await old.close()
        except SandboxError as error:
            raise ToolError(str(error)) from None
        return Ended(old.outcome)

    async def close(self) -> None:
        await self._box.close()
        if (outcome := self._box.outcome) and outcome.branch:
            output.note(f"agentguard: the work is on {outcome.branch}. To review it: agentguard diff {self._box.name}")


def serve(repo: str | None, options: Options) -> None:
    tools = _Tools(repo, options)
    server = MCPServer("agentguard", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING")
    running = (tools.exec, tools.run_python, tools.run_code, tools.run_wasm)
    for tool in (*running, tools.read_file, tools.write_file, tools.list_files, tools.reset):
        hints = ToolAnnotations(read_only_hint=tool in (tools.read_file, tools.list_files))
        server.add_tool(tool, description=" ".join((inspect.getdoc(tool) or "").split()), annotations=hints)

    async def run() -> None:
        try:
            await server.run_stdio_async()
        finally:
            await tools.close()

    asyncio.run(run())
