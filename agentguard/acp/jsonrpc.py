"""JSON-RPC 2.0 with one message a line: bounded framing, parsing, and the editor's end."""

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import msgspec

from agentguard.errors import AgentGuardError

MAX_AGENT_BYTES = 8 * 1024 * 1024
MAX_EDITOR_BYTES = 32 * 1024 * 1024  # a prompt may have images

PARSE_ERROR = -32700
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
AUTH_REQUIRED = -32000
RESOURCE_NOT_FOUND = -32002

Json = dict[str, Any]
Id = int | Annotated[str, msgspec.Meta(max_length=256)]

# JavaScript writes half of a surrogate pair when it has cut a string there.
_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


class RpcError(AgentGuardError):
    """An error with a code of JSON-RPC's or ACP's."""

    def __init__(self, code: int, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.code = code


class RpcMessage(msgspec.Struct):
    """A request, a notification (no `id`) or a response (no `method`). Only these keys are read."""

    id: Id | None = None
    method: str | None = None
    params: Any = None
    result: Any = None
    error: Any = None


class LineSplitter:
    """Splits a byte stream into lines, and keeps no more than `limit` bytes. It does no I/O."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line: bytearray | None = bytearray()  # None while the rest of a long line is skipped

    def feed(self, data: bytes) -> Iterator[bytes | None]:
        """Yield each line that is not blank, and None as soon as one is over the limit."""
        for index, piece in enumerate(data.split(b"\n")):
            if index:
                line, self._line = self._line, bytearray()
                if line and not line.isspace():
                    yield bytes(line)
            if self._line is not None and len(self._line) + len(piece) > self._limit:
                self._line = None
                yield None
            elif self._line is not None:
                self._line += piece


def parse(line: bytes) -> RpcMessage:
    """Parse a line, or raise RpcError."""
    whole = _SURROGATE.sub(lambda found: found[1] or rb"\ufffd", line.removeprefix(b"\xef\xbb\xbf"))
    try:
        return msgspec.json.decode(whole, type=RpcMessage)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RpcError(PARSE_ERROR, f"a line is no JSON-RPC message: {str(error)[:200]}.") from None


def encode(**fields: object) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", **fields}) + b"\n"


def error_of(failure: AgentGuardError) -> Json:
    """Return the error object for a failure. Editors show its message alone, so that has the fix too."""
    text = f"agentguard: {failure.message}" + (f" Fix: {failure.fix}" if failure.fix else "")
    code = failure.code if isinstance(failure, RpcError) else INTERNAL_ERROR
    return {"code": code, "message": text.encode(errors="replace").decode()}


class Editor:
    """Writes to the editor, from any thread. Every id in a request to it is the bridge's own."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._waiting: dict[Id, Callable[[RpcMessage], None]] = {}

    def _send(self, **fields: object) -> None:
        line = encode(**fields)
        with self._lock, contextlib.suppress(OSError):  # an editor that has gone has closed our input too
            self._write(line)

    def update(self, session: str, update: Json) -> None:
        self._send(method="session/update", params={"sessionId": session, "update": update})

    def answer(self, id: Id, result: Json) -> None:
        self._send(id=id, result=result)

    def fail(self, id: Id | None, failure: AgentGuardError) -> None:
        self._send(id=id, error=error_of(failure))

    def request(self, method: str, params: Json, on_response: Callable[[RpcMessage], None]) -> None:
        self._waiting[id := next(self._ids)] = on_response
        self._send(id=id, method=method, params=params)

    def take_response(self, response: RpcMessage) -> None:
        if response.id is not None and (on_response := self._waiting.pop(response.id, None)):
            on_response(response)
