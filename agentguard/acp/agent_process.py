"""One run of an agent in a task: JSON-RPC on its standard input and output, over the connection to its runner."""

import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from agentguard.acp import jsonrpc
from agentguard.acp.jsonrpc import Id, Json, RpcError, RpcMessage
from agentguard.client import connection, daemon_control
from agentguard.protocol import frames

_MAX_UNREAD_BYTES = 2 * jsonrpc.MAX_EDITOR_BYTES
_STDERR_BYTES = 1000


class AgentProcess:
    """Talks to the agent. Any thread may send, and never waits for it; one thread reads `messages`."""

    def __init__(self, link: connection.Connection, name: str) -> None:
        self._link, self._name = link, name
        self._lock = threading.Lock()
        self._unsent = bytearray()
        self._unacknowledged = 0
        self._ids = itertools.count(1)
        self._waiting: dict[Id, Callable[[RpcMessage], None]] = {}
        self.stderr = b""  # its end
        self.result: dict[str, Any] | None = None  # the task's record, once `messages` has ended

    def request(self, method: str, params: Json, on_response: Callable[[RpcMessage], None]) -> None:
        self._waiting[id := next(self._ids)] = on_response
        self.send(id=id, method=method, params=params)

    def send(self, **fields: object) -> None:
        line = jsonrpc.encode(**fields)
        with self._lock:
            if len(self._unsent) > _MAX_UNREAD_BYTES:
                self._link.write(frames.message({"op": "signal", "number": signal.SIGKILL}))
                return
            self._unsent += line
            self._send_within_window()

    def _send_within_window(self) -> None:
        while self._unsent and self._unacknowledged < frames.INPUT_WINDOW:
            self._link.write(frames.frame(frames.STDIN, bytes(self._unsent[: frames.CHUNK])))
            del self._unsent[: frames.CHUNK]
            self._unacknowledged += 1

    def tell_runner(self, **fields: object) -> None:
        with self._lock:
            self._link.write(frames.message(fields))

    def messages(self, on_question: Callable[[], None]) -> Iterator[RpcMessage | RpcError]:
        """Yield the agent's requests and notifications, and an error for each bad line, until the task has ended.

        Call the function that waits for each response, and `on_question` when the task needs an approval.
        """
        lines = jsonrpc.LineSplitter(jsonrpc.MAX_AGENT_BYTES)
        while self.result is None:
            try:
                kind, payload = self._link.receive()
            except EOFError:
                self.result = daemon_control.run_result(self._name)
                return
            if kind == frames.STDOUT:
                yield from filter(None, map(self._take_line, lines.feed(payload)))
            elif kind == frames.STDERR:
                self.stderr = (self.stderr + payload)[-_STDERR_BYTES:]
            elif kind == frames.MESSAGE:
                self._take_event(connection.checked(payload), on_question)

    def _take_line(self, line: bytes | None) -> RpcMessage | RpcError | None:
        if line is None:
            return RpcError(jsonrpc.PARSE_ERROR, f"a message is over {jsonrpc.MAX_AGENT_BYTES // 2**20} MiB.")
        try:
            message = jsonrpc.parse(line)
        except RpcError:
            return RpcError(jsonrpc.PARSE_ERROR, "a line of output is no JSON-RPC message.")
        if message.method is not None:
            return message
        if message.id is not None and (on_response := self._waiting.pop(message.id, None)):
            on_response(message)
        return None

    def _take_event(self, event: Json, on_question: Callable[[], None]) -> None:
        if event["event"] == "consumed":
            with self._lock:
                self._unacknowledged -= 1
                self._send_within_window()
        elif event["event"] == "waiting" and event["ring"]:
            on_question()
        elif event["event"] == "result":
            self.result = event["value"]

    def close(self) -> None:
        with self._lock:
            self._link.close()
