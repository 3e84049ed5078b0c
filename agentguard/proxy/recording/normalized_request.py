"""What a client has sent, in the form in which it is recorded and matched."""

import hashlib
import re
import tempfile
import zlib
from collections.abc import Iterator

from wsproto.frame_protocol import Frame, FrameProtocol, Opcode, ParseFailed

from agentguard.proxy import git_push
from agentguard.proxy.context import ProxySettings
from agentguard.proxy.http.messages import header
from agentguard.proxy.http.request_validation import RequestHead
from agentguard.proxy.recording.format import MESSAGE, Request
from agentguard.proxy.recording.redaction import RecordingRedactor

MAX_BYTES = 32 * 1024 * 1024  # of a body or a message that is compared: Anthropic's limit on a request
_IN_MEMORY = 256 * 1024
# No other header of a request is kept. These choose among a URL's answers.
_KEPT_HEADERS = (b"accept", b"git-protocol", b"range", b"upgrade")


class NormalizedRequest:
    """Collects a request's body, and builds the redacted form of the request."""

    def __init__(self, head: RequestHead, settings: ProxySettings, directory: str) -> None:
        carriers = (one.header.lower().encode() for one in settings.policy.credentials.values() if one.header)
        self.redactor = RecordingRedactor(settings.every_secret, head.headers, carriers)
        self._head = head
        origin = head.request._replace(path="").url
        self._url = origin + self.redactor.url(head.path).decode("latin-1")
        self._body = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=directory)  # noqa: SIM115  closed with us

    def close(self) -> None:
        self._body.close()

    def add(self, data: bytes) -> None:
        if self._body.tell() <= MAX_BYTES:
            self._body.write(data)

    @property
    def size(self) -> int:
        """Return an upper bound on the bytes to redact."""
        return MAX_BYTES if header(self._head.headers, b"content-encoding") else self._body.tell()

    def _content(self) -> bytes | None:
        """Return the decompressed body, or None if it cannot be read or differs each time, as a push does."""
        if self._body.tell() > MAX_BYTES or git_push.is_push(self._head):
            return None
        self._body.seek(0)
        content, encoding = self._body.read(), header(self._head.headers, b"content-encoding")
        if encoding in (b"gzip", b"deflate"):
            unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                content = unpacker.decompress(content, MAX_BYTES)
            except zlib.error:
                return None
            return content if unpacker.eof else None
        return content if encoding in (b"", b"identity") else None

    def request(self, number: int, *, whole: bool = True) -> Request:
        head, redactor = self._head, self.redactor
        kept = {name: value for name in _KEPT_HEADERS if (value := redactor.plain(header(head.headers, name)))}
        headers = {name.decode(): value.decode("latin-1") for name, value in kept.items()}
        request = Request(number, head.method.decode(), self._url, headers, redactor.names)
        if not whole or (content := self._content()) is None:
            request.unread = True
            return request
        kind = next((value for name, value in head.headers if name.lower() == b"content-type"), b"")
        if boundary := re.search(rb'boundary="?([^";\s]+)', kind):
            content = content.replace(boundary[1], b"boundary")
        # In git's requests a hash is not a volatile id.
        return _with_body(request, redactor.sent(content, kind.lower()), binary=b"x-git-" in kind)

    def message(self, number: int, content: bytes) -> Request:
        return _with_body(Request(number, MESSAGE, self._url), self.redactor.sent(content, b""), binary=False)


def _with_body(request: Request, content: bytes, *, binary: bool) -> Request:
    try:
        if not binary:
            request.text = content.decode()
            return request
    except UnicodeDecodeError:
        pass
    request.sha256 = hashlib.sha256(content).hexdigest()
    return request


class Messages:
    """Reassembles one direction of a WebSocket into whole messages and control frames. Raises ParseFailed."""

    def __init__(self, *, from_client: bool) -> None:
        self._frames = FrameProtocol(client=not from_client, extensions=[])
        self._begun = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Frame, bytes]]:
        self._frames.receive_bytes(data)
        for frame in self._frames.received_frames():
            payload = frame.payload[1] if isinstance(frame.payload, tuple) else frame.payload
            content = payload.encode() if isinstance(payload, str) else bytes(payload)
            if frame.opcode not in (Opcode.TEXT, Opcode.BINARY):
                yield frame, content
                continue
            self._begun += content
            if len(self._begun) > MAX_BYTES:
                raise ParseFailed("a message is too long")
            if frame.message_finished:
                content, self._begun = bytes(self._begun), bytearray()
                yield frame, content
