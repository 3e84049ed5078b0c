"""The stub resolver's messages (RFC 1035, 4.1), and the addresses that it makes up. Nothing is ever forwarded."""

import ipaddress
import struct
from enum import IntEnum
from typing import NamedTuple

from agentguard.policy.hosts import canonical_host, is_address
from agentguard.proxy import limits

_HEADER = struct.Struct("!6H")
_IS_ANSWER, _OPCODE, _WANTS_RECURSION, _HAS_RECURSION, _AUTHORITATIVE = 0x8000, 0x7800, 0x100, 0x80, 0x400
_ADDRESS, _INTERNET = 1, 1
_SECONDS_VALID = 30
LOOPBACK_ADDRESSES = "127.64.0.0/16"


class Code(IntEnum):
    """A DNS response code (RCODE)."""

    NOERROR = 0
    FORMERR = 1
    SERVFAIL = 2
    NXDOMAIN = 3


class Query(NamedTuple):
    """A parsed DNS query."""

    identifier: int
    flags: int
    question: bytes  # as it came; empty if it is malformed
    host: str | None = None  # None if the name is no host's
    wants_address: bool = False


def parse(packet: bytes) -> Query | None:
    """Parse a query. Return None for a packet that gets no response at all."""
    if len(packet) < _HEADER.size:
        return None
    identifier, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & _IS_ANSWER:
        return None
    labels, at = [], _HEADER.size
    while at < min(len(packet), _HEADER.size + 255) and 0 < (length := packet[at]) < 64:
        labels.append(packet[at + 1 : at + 1 + length])
        at += 1 + length
    if flags & _OPCODE or questions != 1 or len(packet) < at + 5 or packet[at] or at >= _HEADER.size + 255:
        return Query(identifier, flags, b"")
    wants_address = struct.unpack_from("!HH", packet, at + 1) == (_ADDRESS, _INTERNET)
    return Query(identifier, flags, packet[_HEADER.size : at + 5], _host(labels), wants_address)


def _host(labels: list[bytes]) -> str | None:
    if any(b"." in label or b":" in label for label in labels):
        return None
    try:
        host = canonical_host(b".".join(labels).decode("latin-1"))
    except ValueError:
        return None
    return None if is_address(host) or host.endswith(".arpa") else host


def answer(query: Query, code: Code, address: str | None = None) -> bytes:
    flags = _IS_ANSWER | _AUTHORITATIVE | _HAS_RECURSION | query.flags & (_OPCODE | _WANTS_RECURSION) | code
    record = b""
    if address and query.wants_address:
        name = 0xC000 | _HEADER.size  # the question's
        packed = ipaddress.IPv4Address(address).packed
        record = struct.pack("!HHHIH4s", name, _ADDRESS, _INTERNET, _SECONDS_VALID, 4, packed)
    return _HEADER.pack(query.identifier, flags, bool(query.question), bool(record), 0, 0) + query.question + record


class Names:
    """Assigns each host name an address of a range, which is never reused for another."""

    def __init__(self, addresses: str = LOOPBACK_ADDRESSES) -> None:
        self._first = ipaddress.IPv4Network(addresses)[1]
        self._addresses: dict[str, str] = {}
        self.by_address: dict[str, str] = {}

    def address(self, host: str) -> str | None:
        if host not in self._addresses and len(self._addresses) < limits.NAMES:
            self._addresses[host] = address = str(self._first + len(self._addresses))
            self.by_address[address] = host
        return self._addresses.get(host)
