"""Records exchanges as they pass, without delaying responses: a stream still flows piece by piece."""

import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator

from wsproto.frame_protocol import Opcode, ParseFailed

from agentguard.credentials.injection import asking_for_plain
from agentguard.policy.hosts import Target
from agentguard.proxy.context import ProxySettings
from agentguard.proxy.http import messages
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.messages import Client, UpstreamError, header
from agentguard.proxy.http.request_validation import RequestHead
from agentguard.proxy.recording.format import Data, End, Ending, Gap, Request, Response
from agentguard.proxy.recording.normalized_request import Messages, NormalizedRequest
from agentguard.proxy.recording.writer import RecordingWriter
from agentguard.proxy.streams import Stream

_SHORT_BYTES = 64 * 1024  # of an answer that is searched whole for tokens


class Recorder:
    """Forwards a task's requests, and writes each exchange to a recording."""

    offline = False

    def __init__(
        self, writer: RecordingWriter, settings: ProxySettings, directory: str, warn: Callable[[str, str], object]
    ) -> None:
        """`warn` is called with what is missing from the file, and why."""
        self._writer = writer
        self._numbers = itertools.count(1)
        self._settings, self._directory, self._warn = settings, directory, warn
        self._gaps: set[Target] = set()

    @property
    def exchanges(self) -> int:
        return self._writer.exchanges

    def close(self) -> None:
        self._writer.close()

    def unread(self, target: Target) -> None:
        if target not in self._gaps:
            self._gaps.add(target)
            self._writer.write(Gap(str(target)))
        self._warn(str(target), "it is not in the recording, since the connection was not HTTP")

    async def answer(
        self, head: RequestHead, body: Body, client: Client, forward: Callable[[RequestHead], Awaitable[None]]
    ) -> None:
        # In another protocol, as when compressed, an answer could not be searched for secrets.
        dropped = (b"http2-settings", *[b"upgrade"] * (header(head.headers, b"upgrade") != b"websocket"))
        headers = asking_for_plain([one for one in head.headers if one[0].lower() not in dropped])
        await self._writer.caught_up()
        tap = _Tap(self._writer, NormalizedRequest(head, self._settings, self._directory), self._numbers, self._warn)
        client.taps.append(tap)
        how: Ending = "left"
        try:
            await forward(head._replace(headers=headers))
        except UpstreamError:
            how = "broken"
            raise
        finally:
            client.taps.remove(tap)
            tap.close(how)


class _Tap:
    """Records one request and its response. If the proxy itself refuses the request, nothing is written."""

    def __init__(
        self,
        writer: RecordingWriter,
        sent: NormalizedRequest,
        numbers: Iterator[int],
        warn: Callable[[str, str], object],
    ) -> None:
        self._writer, self._sent, self._redactor = writer, sent, sent.redactor
        self._numbers, self._warn = numbers, warn
        self._id = next(numbers)
        self._heard_all = self._written = self._open = False
        self._stream = self._redactor.stream()
        self._short: bytearray | None = None
        self._kind = b""
        self._came = self._kept = 0
        self._redacted = False

    def heard(self, event: bytes | messages.End) -> None:
        if isinstance(event, bytes) and not self._written:
            self._sent.add(event)
        self._heard_all |= isinstance(event, messages.End)

    def said(self, event: messages.ResponseEvent) -> None:
        if isinstance(event, messages.Response):
            if event.status >= 200 or event.status == 101:
                self._begin(event)
        elif isinstance(event, bytes):
            self._came += len(event)
            if self._short is not None and self._came <= _SHORT_BYTES:
                self._short += event
            else:
                held, self._short = bytes(self._short or b""), None
                self._piece(self._stream.feed(held + event))
        else:
            self._finish("whole", list(event.trailers))

    def _begin(self, event: messages.Response) -> None:
        if self._heard_all or event.status == 101:
            self._write_request(whole=True)
        headers = event.headers
        if event.status != 101:  # a replay could not hide the same in the client's messages
            self._redactor = self._redactor.for_answer(headers)
        self._stream, self._kind = self._redactor.stream(), header(headers, b"content-type")
        if self._kind.partition(b";")[0].strip().endswith((b"/json", b"+json", b"/x-www-form-urlencoded")):
            self._short = bytearray()
        self._writer.write(Response(self._id, event.status, self._redactor.headers(headers)))
        self._open = True

    def _write_request(self, *, whole: bool) -> None:
        number, sent = self._id, self._sent

        def redacted() -> Request:
            with contextlib.closing(sent):
                return sent.request(number, whole=whole)

        if not self._written:
            self._written = True
            self._writer.write_request(redacted, sent.size)

    def _piece(self, content: bytes) -> None:
        if content:
            self._kept += len(content)
            self._redacted |= b"~agentguard" in content
            self._writer.write(Data.of(self._id, content))

    def _finish(self, how: Ending, trailers: messages.Headers | None = None) -> None:
        if self._open:
            self._open = False
            self._write_request(whole=self._heard_all)
            # What was held back of an answer that is cut may be most of a secret.
            rest = self._stream.flush() * (how == "whole")
            self._piece(self._redactor.issued(bytes(self._short), self._kind) if self._short else rest)
            resized = self._redacted or (how == "whole" and self._came != self._kept)
            self._writer.write(End(self._id, how, resized, self._redactor.headers(trailers or [])))

    def close(self, how: Ending) -> None:
        self._finish(how)
        if not self._written:
            self._sent.close()

    def upgraded(self, stream: Stream) -> Stream:
        return _Tapped(stream, self, self._writer)

    def message(self, opcode: Opcode, content: bytes, code: int | None, *, from_client: bool) -> None:
        if not self._open or opcode in (Opcode.PING, Opcode.PONG):
            return
        if from_client:
            self._finish("whole")
            if opcode != Opcode.CLOSE:
                self._id, self._open = next(self._numbers), True
                self._writer.write_request(functools.partial(self._sent.message, self._id, content), len(content))
        else:
            piece = Data.of(self._id, self._redactor.issued(content, b""), binary=opcode == Opcode.BINARY)
            piece.close = code
            self._writer.write(piece)

    def lose_track(self, why: str) -> None:
        if self._open:
            self._finish("broken")
            self._warn("a WebSocket", f"the rest of it is not in the recording: {why}")


class _Tapped(Stream):
    """Wraps the client's end of a WebSocket, and records the messages in both directions."""

    def __init__(self, inner: Stream, tap: _Tap, writer: RecordingWriter) -> None:
        super().__init__(inner.turns)
        self._inner, self._tap, self._writer = inner, tap, writer
        self._messages = {side: Messages(from_client=side) for side in (True, False)}

    def _see(self, data: bytes, *, from_client: bool) -> bytes:
        try:
            for frame, content in self._messages[from_client].feed(data) if self._messages else ():
                code = int(frame.payload[0]) if isinstance(frame.payload, tuple) else None
                self._tap.message(frame.opcode, content, code, from_client=from_client)
        except ParseFailed as error:
            self._messages = {}
            self._tap.lose_track(str(error))
        return data

    async def _read(self) -> bytes:
        await self._writer.caught_up()
        return self._see(await self._inner.read(), from_client=True)

    async def write(self, data: bytes) -> None:
        await self._inner.write(self._see(data, from_client=False))

    async def end(self) -> None:
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()
