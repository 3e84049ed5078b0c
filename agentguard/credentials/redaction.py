"""Taking secrets out of what a server sends back."""

from collections.abc import Mapping


class StreamReplacer:
    """Replaces texts in a stream, also across its pieces."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._pairs = sorted(replacements.items(), key=lambda pair: -len(pair[0]))
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        for old, new in self._pairs:
            data = data.replace(old, new)
        return data

    def feed(self, data: bytes) -> bytes:
        """All but an end that may turn out to be the start of one of them."""
        data = self.whole(self._held + data)
        cut = self._undecided_from(data)
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held

    def _undecided_from(self, data: bytes) -> int:
        return min((_start_of_prefix(data, old) for old, _ in self._pairs), default=len(data))


def _start_of_prefix(data: bytes, text: bytes) -> int:
    at = data.find(text[:1], max(0, len(data) - len(text) + 1))
    while at >= 0 and not text.startswith(data[at:]):
        at = data.find(text[:1], at + 1)
    return len(data) if at < 0 else at


class ResponseRedactor(StreamReplacer):
    """For secrets on their way to a sandbox. The length never changes, so neither does any framing around them."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        super().__init__({secret: new.ljust(len(secret), b"*")[: len(secret)] for secret, new in replacements.items()})
        self._longest = max(map(len, replacements), default=1)
        self._alphabet = bytes(range(0x20 if any(b" " in secret for secret in replacements) else 0x21, 0x7F))
        self.active = bool(replacements)

    def _undecided_from(self, data: bytes) -> int:
        """Judged by the kind of characters alone, or where a piece ends would tell whether a guess is right.
        An event is never kept waiting: it ends in a line break, which no secret has."""
        end = data[max(0, len(data) - self._longest + 1) :]
        return len(data) - len(end) + len(end.rstrip(self._alphabet))
