"""Taking secrets out of what a server sends back."""

from collections.abc import Mapping

from wsproto.frame_protocol import FrameProtocol, Opcode


class Scrubber:
    """Replaces secrets in a stream, also across its pieces. The length never changes, so neither
    does any framing around the stream."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        longest_first = sorted(replacements, key=len, reverse=True)
        self._pairs = [
            (secret, replacements[secret].ljust(len(secret), b"*")[: len(secret)]) for secret in longest_first
        ]
        self._longest = max(map(len, replacements), default=1)
        self._alphabet = bytes(range(0x20 if any(b" " in secret for secret in replacements) else 0x21, 0x7F))
        self._held = b""
        self.active = bool(replacements)

    def whole(self, data: bytes) -> bytes:
        for secret, stand_in in self._pairs:
            data = data.replace(secret, stand_in)
        return data

    def feed(self, data: bytes) -> bytes:
        """All but an end that could be the start of a secret. That is judged by its kind of characters alone,
        or where a piece ends would tell whether a guess is right. An event is never kept waiting: it ends in
        a line break, which no secret has."""
        data = self.whole(self._held + data)
        end = data[max(0, len(data) - self._longest + 1) :]
        cut = len(data) - len(end) + len(end.rstrip(self._alphabet))
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


class WebSocketScrubber:
    """The same for a server's WebSocket frames, where a secret could straddle two of them."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._from_server = FrameProtocol(client=True, extensions=[])
        self._to_client = FrameProtocol(client=False, extensions=[])

    def feed(self, data: bytes) -> bytes:
        scrubber, out = self._scrubber, bytearray()
        self._from_server.receive_bytes(data)
        for frame in self._from_server.received_frames():
            if isinstance(frame.payload, tuple):
                code, reason = frame.payload
                out += self._to_client.close(code, scrubber.whole(reason.encode()).decode())
                continue
            payload = frame.payload.encode() if isinstance(frame.payload, str) else bytes(frame.payload)
            if frame.opcode == Opcode.PING:
                out += self._to_client.ping(scrubber.whole(payload))
            elif frame.opcode == Opcode.PONG:
                out += self._to_client.pong(scrubber.whole(payload))
            else:
                clean = scrubber.feed(payload) + (scrubber.flush() if frame.message_finished else b"")
                # Secrets are ASCII, so text is never cut inside a character.
                text = isinstance(frame.payload, str)
                out += self._to_client.send_data(clean.decode() if text else clean, frame.message_finished)
        return bytes(out)
