"""Makes a response's body searchable for secrets, and redacts it: undoes compression, and follows gRPC's messages."""

from collections.abc import Iterator

from agentguard.credentials.redaction import ResponseRedactor
from agentguard.proxy import limits
from agentguard.proxy.http.compression import CODINGS, Decompressor
from agentguard.proxy.http.messages import RequestRejectedError, Response, UpstreamError, header

_PLAIN = (b"", b"identity")
# gRPC, gRPC-Web and Connect put a byte of flags and four of length before each message.
_ENVELOPED = (b"application/grpc", b"application/connect+")
_MESSAGE_ENCODINGS = (b"grpc-encoding", b"connect-content-encoding")
_PREFIX_BYTES = 5
_COMPRESSED, _KNOWN_FLAGS = 0x01, 0x83


class _Messages:
    """Follows length-prefixed messages, and decompresses those that are compressed."""

    def __init__(self, coding: bytes) -> None:
        self._decompressor = CODINGS[coding]
        self._prefix = b""
        self._left = 0
        self._inflater: Decompressor | None = None
        self._inflated = bytearray()

    @property
    def at_boundary(self) -> bool:
        return not self._prefix

    def feed(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data):
            if missing := _PREFIX_BYTES - len(self._prefix):
                self._prefix += data[at : at + missing]
                at += missing
                if self._prefix[0] & ~_KNOWN_FLAGS:
                    raise UpstreamError
                if len(self._prefix) < _PREFIX_BYTES:
                    return
                self._left = int.from_bytes(self._prefix[1:])
                is_compressed = self._prefix[0] & _COMPRESSED
                self._inflater = self._decompressor(limits.DECODED_MESSAGE_BYTES) if is_compressed else None
                yield b"" if self._inflater else self._prefix
            piece = data[at : at + self._left]
            at, self._left = at + len(piece), self._left - len(piece)
            if self._inflater:
                self._inflated += b"".join(self._inflater.feed(piece))
            else:
                yield piece
            if not self._left:
                if self._inflater:
                    yield bytes([self._prefix[0] ^ _COMPRESSED]) + len(self._inflated).to_bytes(4) + self._inflated
                self._prefix, self._inflated = b"", bytearray()


class RedactedResponse:
    """One response as the client is to get it: `head`, then what `feed` and `flush` give."""

    def __init__(self, response: Response, redactor: ResponseRedactor) -> None:
        """Raises RequestRejectedError if the response cannot be searched for secrets."""
        self._redactor = redactor
        self._inflater: Decompressor | None = None
        self._messages: _Messages | None = None
        self.head = self._redacted(self._decoded(response)) if redactor.active else response

    def _decoded(self, response: Response) -> Response:
        found: dict[bytes, bytes] = {}
        for name, value in response.headers:
            found[name.lower()] = header(response.headers, name.lower()) if name.lower() in found else value.lower()
        encoding, kind = found.get(b"content-encoding", b""), found.get(b"content-type", b"")
        of_messages = {found.get(name, b"") for name in _MESSAGE_ENCODINGS}.difference(_PLAIN)
        if kind.startswith(_ENVELOPED) and not kind.startswith(b"application/grpc-web-text") and response.status == 200:
            self._messages = _Messages(next((one for one in of_messages if one in CODINGS), b"gzip"))
        if (
            (encoding not in _PLAIN and (encoding not in CODINGS or response.status == 206))
            or (of_messages and not (self._messages and of_messages.issubset(CODINGS)))
            or (response.status == 101 and found.get(b"upgrade") != b"websocket")
            or found.get(b"sec-websocket-extensions")
        ):
            raise RequestRejectedError(
                502, "the server's answer is encoded, though we asked for it plain, and may hold a secret."
            )
        if encoding in _PLAIN and not of_messages:
            return response
        self._inflater = CODINGS[encoding](limits.DECODED_BYTES) if encoding in CODINGS else None
        stale = (b"content-encoding", b"content-length", *_MESSAGE_ENCODINGS)
        return response._replace(headers=[one for one in response.headers if one[0].lower() not in stale])

    def _redacted(self, response: Response) -> Response:
        whole = self._redactor.whole
        text = b"\n".join((response.reason, *map(b"\n".join, response.headers)))
        if whole(text) == text:
            return response
        headers = [(whole(name), whole(value)) for name, value in response.headers]
        return response._replace(headers=headers, reason=whole(response.reason))

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield what the next bytes of the body become. Some pieces may be empty."""
        for piece in self._inflater.feed(data) if self._inflater else (data,):
            if not self._messages:
                yield self._redactor.feed(piece)
                continue
            gathered = bytearray()
            for part in self._messages.feed(piece):
                gathered += part
                if len(gathered) >= limits.READ_BYTES:
                    yield self._redactor.feed(bytes(gathered))
                    gathered.clear()
            # The client may wait for a message's last byte before it says more, and no secret has a byte of flags.
            yield self._redactor.feed(bytes(gathered)) + (self._redactor.flush() if self._messages.at_boundary else b"")

    def flush(self) -> bytes:
        """Return the end of the body. Raises UpstreamError if that is cut short."""
        if (self._inflater and not self._inflater.is_whole) or (self._messages and not self._messages.at_boundary):
            raise UpstreamError
        return self._redactor.flush()
