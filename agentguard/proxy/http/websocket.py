"""Redacts secrets from a server's WebSocket frames, even a secret that is split across frames."""

from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed

from agentguard.credentials.redaction import ResponseRedactor


class WebSocketRedactor:
    """Parses a server's frames, and encodes them again with secrets redacted."""

    def __init__(self, redactor: ResponseRedactor) -> None:
        self._redactor = redactor
        self._from_server = FrameProtocol(client=True, extensions=[])
        self._to_client = FrameProtocol(client=False, extensions=[])

    def feed(self, data: bytes) -> bytes:
        try:
            return self._scrubbed(data)
        except ParseFailed:
            raise ConnectionAbortedError from None

    def _scrubbed(self, data: bytes) -> bytes:
        redactor, out = self._redactor, bytearray()
        self._from_server.receive_bytes(data)
        for frame in self._from_server.received_frames():
            if isinstance(frame.payload, tuple):
                code, reason = frame.payload
                out += self._to_client.close(code, redactor.whole(reason.encode()).decode())
                continue
            payload = frame.payload.encode() if isinstance(frame.payload, str) else bytes(frame.payload)
            if frame.opcode == Opcode.PING:
                out += self._to_client.ping(redactor.whole(payload))
            elif frame.opcode == Opcode.PONG:
                out += self._to_client.pong(redactor.whole(payload))
            else:
                clean = redactor.feed(payload) + (redactor.flush() if frame.message_finished else b"")
                # Secrets are ASCII, so text is never cut inside a character.
                text = isinstance(frame.payload, str)
                out += self._to_client.send_data(clean.decode() if text else clean, frame.message_finished)
        return bytes(out)
