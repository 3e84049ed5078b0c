"""Meters the Responses API over WebSocket, where each `response.create` message is a request."""

import asyncio
import contextlib
import json
from collections import deque
from collections.abc import Callable
from typing import Any

from wsproto.frame_protocol import Frame, FrameProtocol, Opcode, ParseFailed

from agentguard.policy.requests import RequestFacts
from agentguard.proxy import limits
from agentguard.proxy.metering import requests, responses
from agentguard.proxy.metering.ledger import BudgetRefusedError, Entry, Ledger
from agentguard.proxy.recording.normalized_request import Messages
from agentguard.proxy.streams import Stream

_MAX_OPEN = 64  # requests without an answer; more end the connection


def _encoded(protocol: FrameProtocol, frame: Frame, content: bytes) -> bytes:
    if isinstance(frame.payload, tuple):
        return bytes(protocol.close(*frame.payload))
    if frame.opcode in (Opcode.PING, Opcode.PONG):
        return bytes((protocol.ping if frame.opcode == Opcode.PING else protocol.pong)(content))
    return bytes(protocol.send_data(content.decode() if frame.opcode == Opcode.TEXT else content))


class MeteredWebSocket(Stream):
    """Wraps the client's end. It passes whole messages, so that it can hold one back, or answer it itself."""

    def __init__(self, inner: Stream, request: RequestFacts, ledger: Ledger, on_request: Callable[[int], None]) -> None:
        super().__init__(inner.turns)
        self.subscription = False
        self._inner, self._request, self._ledger, self._on_request = inner, request, ledger, on_request
        self._from_client, self._from_server = Messages(from_client=True), Messages(from_client=False)
        self._to_server = FrameProtocol(client=True, extensions=[])
        self._to_client = FrameProtocol(client=False, extensions=[])
        self._received: deque[tuple[Frame, bytes]] = deque()
        self._open: list[Entry] = []
        self._ids: dict[str, Entry] = {}  # of those that the server has begun
        self._others = 0  # messages that are no requests, and which an error may be the answer to
        self._answered = asyncio.Event()
        self._writing = asyncio.Lock()
        self._has_left = False

    async def _read(self) -> bytes:
        while message := await self._next_message():
            frame, content = message
            if frame.opcode == Opcode.CLOSE:
                await self._outlast_client()
            if frame.opcode not in (Opcode.TEXT, Opcode.BINARY) or await self._admit(content):
                return _encoded(self._to_server, frame, content)
        await self._outlast_client()
        return b""

    async def _next_message(self) -> tuple[Frame, bytes] | None:
        with contextlib.suppress(OSError, ParseFailed):
            while not self._received and len(self._open) <= _MAX_OPEN and (data := await self._inner.read()):
                self._received += self._from_client.feed(data)
        return self._received.popleft() if self._received and len(self._open) <= _MAX_OPEN else None

    async def _admit(self, content: bytes) -> bool:
        entry = Entry(requests.read(self._request, content), self.subscription)
        if entry.request.is_readable and entry.request.event != "response.create":
            self._others += 1
            return True
        try:
            if self._ledger.has_budget:
                await self._ledger.admit(entry)
        except BudgetRefusedError as refusal:
            await self._write(bytes(self._to_client.send_data(json.dumps(refusal.body()))))
            return False
        entry.is_billable = True
        self._open.append(entry)
        self._on_request(0 if self._has_left else 1)
        return True

    async def _outlast_client(self) -> None:
        """Under a budget, keep the server's side open until the counts of all requests have come."""
        if self._open and self._ledger.has_budget:
            self._leave()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limits.DRAIN_SECONDS):
                    while self._open:
                        self._answered.clear()
                        await self._answered.wait()

    def _leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            self._on_request(-len(self._open))

    async def write(self, data: bytes) -> None:
        try:
            messages = list(self._from_server.feed(data))
        except ParseFailed:
            raise ConnectionAbortedError from None
        for frame, content in messages:
            for event in responses.parse(content) if frame.opcode in (Opcode.TEXT, Opcode.BINARY) else ():
                self._note(event)
        if messages:
            await self._write(b"".join(_encoded(self._to_client, *message) for message in messages))

    async def _write(self, data: bytes) -> None:
        try:
            async with self._writing:
                await self._inner.write(data)
        except OSError:
            if not self._ledger.has_budget:
                raise
            self._leave()

    def _note(self, event: dict[str, Any]) -> None:
        """Add a server's event to the request that it belongs to, and settle that at its last event."""
        kind, response = event.get("type"), event.get("response")
        name = str(response.get("id")) if isinstance(response, dict) else ""
        waiting = [one for one in self._open if one not in self._ids.values()]
        if kind == "error" and self._others:
            self._others -= 1
        elif kind == "error" and waiting:
            waiting[0].is_billable = False
            self._settle(waiting[0])
        elif self._open or kind in responses.LAST_EVENTS:
            if name and name not in self._ids and waiting:
                self._ids[name] = waiting[0]
            unasked = Entry(requests.read(self._request, None), self.subscription, is_billable=True)
            entry = self._ids.get(name) or (self._open[0] if self._open else unasked)
            entry.report.add(event)
            if kind == "error" or kind in responses.LAST_EVENTS:
                self._settle(entry)

    def _settle(self, entry: Entry) -> None:
        if entry in self._open:
            self._open.remove(entry)
            self._on_request(0 if self._has_left else -1)
        self._ids = {name: one for name, one in self._ids.items() if one is not entry}
        self._ledger.settle(entry)
        self._answered.set()

    def settle_all(self) -> None:
        """Charge the requests that will get no answer any more."""
        for entry in list(self._open):
            self._settle(entry)

    async def end(self) -> None:
        self.settle_all()
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()
