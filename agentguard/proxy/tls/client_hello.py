"""The server name in a TLS ClientHello (RFC 8446, 4.1.2 and 5.1; RFC 6066, 3).

Anything that a server might read as another name than we do is malformed.
"""

from agentguard.policy.hosts import canonical_host
from agentguard.proxy import limits

ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])  # a fatal alert

_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0
_MAX_RECORD = 1 << 14
_MAX_RECORDS = 64


class ClientHelloError(ValueError):
    """The ClientHello is malformed or ambiguous."""


class IncompleteHelloError(Exception):
    """More bytes are needed to parse the ClientHello."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size  # the fewest bytes with which to try again


def is_tls(start: bytes) -> bool:
    """Tell whether a stream's first two bytes begin a TLS record of any type."""
    return len(start) > 1 and 20 <= start[0] <= 24 and start[1] == 3


class _Fields:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            raise ClientHelloError("a field runs past its end")
        self._at += size
        return self._data[self._at - size : self._at]

    def vector(self, length_bytes: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_bytes)))

    def last_vector(self, length_bytes: int) -> bytes:
        found = self.vector(length_bytes)
        if self:
            raise ClientHelloError("bytes follow the last field")
        return found


def _message(data: bytes) -> bytes:
    """Return the first handshake message, which may be spread over records."""
    message, at = b"", 0
    for _ in range(_MAX_RECORDS):
        if len(data) < at + 5:
            raise IncompleteHelloError(at + 5)
        length = int.from_bytes(data[at + 3 : at + 5])
        if data[at] != _HANDSHAKE or data[at + 1] != 3 or not 0 < length <= _MAX_RECORD:
            raise ClientHelloError("it is not a handshake record")
        at += 5 + length
        if at > limits.HELLO_BYTES:
            break
        if len(data) < at:
            raise IncompleteHelloError(at)
        message += data[at - length : at]
        if message[0] != _CLIENT_HELLO:
            raise ClientHelloError("it is not a ClientHello")
        if len(message) >= 4 + int.from_bytes(message[1:4].ljust(3)):
            return _Fields(message[1:]).last_vector(3)
    raise ClientHelloError("it is too long")


def server_name(data: bytes) -> str | None:
    """Return the canonical server name (SNI), or None. Raises IncompleteHelloError or ClientHelloError."""
    hello = _Fields(_message(data))
    hello.take(2 + 32)  # the version and the random bytes
    for length_bytes in (1, 2, 1):  # the session, the ciphers and the compressions
        hello.vector(length_bytes)
    extensions = _Fields(hello.last_vector(2) if hello else b"")
    found = []
    while extensions:
        kind, content = int.from_bytes(extensions.take(2)), extensions.vector(2)
        if kind == _SERVER_NAME:
            found.append(content)
    if not found:
        return None
    names = _Fields(_Fields(found[0]).last_vector(2))
    if len(found) > 1 or names.take(1) != b"\0":
        raise ClientHelloError("it does not name just one host")
    name = names.last_vector(2)
    try:
        return canonical_host(name.decode("latin-1"))
    except ValueError:
        raise ClientHelloError("its server name is not a host name") from None
