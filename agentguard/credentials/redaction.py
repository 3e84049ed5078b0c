"""Redacts secrets from servers' responses."""

from collections.abc import Mapping

_PRINTABLE = bytes(range(0x20, 0x7F))


class StreamReplacer:
    """Replaces byte strings in a stream, even where one is split across chunks."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._pairs = sorted(replacements.items(), key=lambda pair: -len(pair[0]))
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        """Replace in one complete text."""
        for old, new in self._pairs:
            data = data.replace(old, new)
        return data

    def feed(self, data: bytes) -> bytes:
        """Replace in the next chunk, holding back a tail that may be the start of a match."""
        data = self.whole(self._held + data)
        cut = self._undecided_from(data)
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held

    def _undecided_from(self, data: bytes) -> int:
        return min((start_of_prefix(data, old) for old, _ in self._pairs), default=len(data))


def start_of_prefix(data: bytes, text: bytes) -> int:
    """Return where the end of `data` begins that may be the start of `text`."""
    at = data.find(text[:1], max(0, len(data) - len(text) + 1))
    while at >= 0 and not text.startswith(data[at:]):
        at = data.find(text[:1], at + 1)
    return len(data) if at < 0 else at


class ResponseRedactor(StreamReplacer):
    """Redacts secrets on their way to a sandbox. The length never changes, so neither does any framing."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        super().__init__({secret: new.ljust(len(secret), b"*")[: len(secret)] for secret, new in replacements.items()})
        self._longest = max(map(len, replacements), default=1)
        self._alphabet = _PRINTABLE if b" " in b"".join(replacements) else _PRINTABLE[1:]
        self.active = bool(replacements)

    def _undecided_from(self, data: bytes) -> int:
        """Return where the tail to hold back begins.

        Only the class of its characters counts, or chunk boundaries would reveal whether a guess at a secret is right.
        A server-sent event is never delayed: it ends in a line break, which no secret has.
        """
        end = data[max(0, len(data) - self._longest + 1) :]
        return len(data) - len(end) + len(end.rstrip(self._alphabet))
