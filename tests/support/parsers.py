"""What must hold of our parsers for any bytes at all. The property tests and `tests/fuzz.py` both use it.

Each check compares with another implementation: OpenSSL, dnspython, the C library, or a plain rereading.
"""

import contextlib
import io
import ipaddress
import re
import socket
import ssl

import dns.exception
import dns.message
import dns.name

from agentguard.policy.hosts import HostPattern, Target, is_address, parse_target
from agentguard.proxy import dns as stub
from agentguard.proxy import limits, pktline, tunnel
from agentguard.proxy.tls.client_hello import IncompleteHelloError

ALLOWED = "allowed.test"
OID = "1234567890" * 4


def client_hello(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


_SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def _names_for_openssl(data):
    names, received = [], ssl.MemoryBIO()
    _SERVER.sni_callback = lambda _, name, __: names.append(name)
    received.write(data)
    with contextlib.suppress(ssl.SSLError):
        _SERVER.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names


def check_hello(data):
    """Returns whether the bytes pass."""
    try:
        if not data or tunnel.objection(Target(ALLOWED, 443), data):
            return False
    except IncompleteHelloError as needed:
        assert len(data) < needed.size <= limits.HELLO_BYTES + 5
        return False
    assert data.startswith(b"SSH-") or ALLOWED.encode() in data.lower() or data[3:5] != (len(data) - 5).to_bytes(2)
    assert all(name and name.lower().removesuffix(".") == ALLOWED for name in _names_for_openssl(data)[:1])
    return True


def check_dns(data):
    if not (query := stub.parse(data)):
        return False
    answer = stub.answer(query, stub.Code.NOERROR, "127.64.0.1")
    assert len(answer) <= len(data) + 16
    assert stub.parse(answer) is None  # so two resolvers never answer each other
    if query.host:
        assert dns.name.from_wire(data, 12)[0] == dns.name.from_text(query.host)
        read = dns.message.from_wire(answer)
        assert read.id == int.from_bytes(data[:2])
        assert [str(one[0]) for one in read.answer] == ["127.64.0.1"] * query.wants_address
    return bool(query.host)


def check_pktline(data):
    with contextlib.suppress(pktline.PktLineError):
        pktline.read_tips(io.BytesIO(data))
    try:
        push = pktline.read_commands(file := io.BytesIO(data))
    except pktline.PktLineError:
        return False
    # As receive-pack reads it: every line up to the flush that is no `shallow` is a command, cut at a NUL.
    lines, rest = [], data
    while length := int(rest[:4], 16):
        lines.append(rest[4:length].removesuffix(b"\n").partition(b"\0")[0])
        rest = rest[length:]
    updates = [line.decode().split(" ") for line in lines if not line.startswith(b"shallow ")]
    assert updates == [[one.old, one.new, one.ref] for one in push.commands]
    assert push.options or b"push-options" in push.capabilities or file.read() == rest[4:]
    return bool(push.commands)


def check_host(data):
    try:
        target = parse_target(text := data.decode("latin-1"), 443)
    except ValueError:
        return False
    assert parse_target(str(target)) == target
    assert re.fullmatch(r"[a-z0-9_.:-]{1,253}", target.host)
    try:
        numeric = socket.getaddrinfo(target.host.encode(), None, flags=socket.AI_NUMERICHOST)[0][4][0]
    except socket.gaierror:
        numeric = None
    # The matcher and the resolver agree on whether it is an address, and on which.
    assert (numeric and ipaddress.ip_address(numeric)) == (ipaddress.ip_address(target.host) if numeric else None)
    assert bool(numeric) == is_address(target.host)
    if HostPattern.parse(f"*.{ALLOWED}").matches(target, None):
        assert re.fullmatch(r"[\w.-]+\.allowed\.test\.?(:[0-9]+)?", text, re.ASCII | re.IGNORECASE)
    return True


def _in_records(data, size):
    pieces = (data[at : at + size] for at in range(5, len(data), size))
    return b"".join(data[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


def _push(*lines, after=b""):
    return b"".join(pktline.line(one.encode()) for one in lines) + pktline.FLUSH + after


# Each parser's check, and inputs that pass it.
PARSERS = {
    "hello": (check_hello, [client_hello(ALLOWED), _in_records(client_hello("Allowed.Test."), 50)]),
    "dns": (
        check_dns,
        [dns.message.make_query(name, kind, id=1).to_wire() for name, kind in ((ALLOWED, "A"), ("a-b.C", "AAAA"))],
    ),
    "pktline": (
        check_pktline,
        [
            _push(f"{OID} {OID} refs/heads/a\0 report-status", f"{OID} {pktline.ZERO} refs/tags/é\n", after=b"PACK"),
            _push(f"shallow {OID}", f"{OID} {OID} refs/heads/b\0push-options", after=_push("option")),
        ],
    ),
    "host": (check_host, [b"a.allowed.test", b"A.Allowed.Test.:8443", b"10.0.0.1:80", b"[::ffff:1.2.3.4]:1"]),
}
