"""The parts of git's protocol that a push is judged by (gitprotocol-pack and gitprotocol-http)."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from agentguard.proxy import limits

FLUSH = b"0000"
ZERO = "0" * 40

_MAX_LINE = 65520
_COMMAND = re.compile(rb"([0-9a-f]{40}) ([0-9a-f]{40}) (refs/[^\0]{1,1000})")
_ADVERTISED = re.compile(rb"([0-9a-f]{40}) (HEAD|refs/heads/[^\0]+)")
# What git-check-ref-format forbids.
_BAD_REF = re.compile(r"[\0- ~^:?*\[\\\x7f]|\.\.|//|/\.|@\{|\.lock(/|$)|[./]$")


class PktLineError(ValueError):
    """The data is not valid pkt-line, or not a supported push."""


class RefCommand(NamedTuple):
    """One ref update of a push, with its old and new object ids."""

    ref: str
    old: str
    new: str


class PushCommands(NamedTuple):
    """All that precedes the pack in a push."""

    commands: list[RefCommand]
    capabilities: frozenset[bytes]
    options: list[str]


def line(data: bytes) -> bytes:
    """Encode data as a pkt-line."""
    return b"%04x%s" % (len(data) + 4, data)


def length(digits: bytes) -> int:
    """Return the size of the pkt-line or flush-pkt that starts with these four bytes."""
    if digits == FLUSH:
        return 4
    if not re.fullmatch(rb"[0-9a-f]{4}", digits) or not 4 < (size := int(digits, 16)) <= _MAX_LINE:
        raise PktLineError("a line has no valid length")
    return size


def read_line(file: IO[bytes]) -> bytes | None:
    """Read a pkt-line, without its line break. Return None for a flush-pkt."""
    if not (size := length(file.read(4)) - 4):
        return None
    if len(data := file.read(size)) != size:
        raise PktLineError("a line is cut short")
    return data.removesuffix(b"\n")


def _section(file: IO[bytes], most: int) -> Iterator[bytes]:
    for _ in range(most + 1):
        if (found := read_line(file)) is None:
            return
        yield found
    raise PktLineError(f"it has more than {most} lines")


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise PktLineError("it is not UTF-8") from None


def read_commands(file: IO[bytes]) -> PushCommands:
    """Read a push's commands and options, leaving the file where the pack begins."""
    commands: list[RefCommand] = []
    capabilities: frozenset[bytes] = frozenset()
    for found in _section(file, limits.PUSH_REFS):
        if not commands:
            if re.fullmatch(rb"shallow [0-9a-f]{40}", found):
                continue
            found, _, offered = found.partition(b"\0")  # noqa: PLW2901
            if not re.fullmatch(rb"[ -~]*", offered):
                raise PktLineError("its capabilities are not text")
            capabilities = frozenset(one.partition(b"=")[0] for one in offered.split())
        if not (match := _COMMAND.fullmatch(found)):
            raise PktLineError("a line is not a plain update of a ref; signed pushes and SHA-256 are not supported")
        old, new, ref = map(_text, match.groups())
        if _BAD_REF.search(ref) or any(ref == one.ref for one in commands):
            raise PktLineError("a ref's name is not valid, or comes twice")
        commands.append(RefCommand(ref, old, new))
    options = list(map(_text, _section(file, 100))) if b"push-options" in capabilities else []
    return PushCommands(commands, capabilities, options)


def read_tips(file: IO[bytes]) -> dict[str, str]:
    """Read the object ids of HEAD and the branches from the ref advertisement of an HTTP server."""
    for _ in _section(file, 1):
        pass  # the service's name
    return read_refs(file)


def read_refs(file: IO[bytes]) -> dict[str, str]:
    """Read the object ids of HEAD and the branches from a list of advertised refs."""
    found = (_ADVERTISED.fullmatch(one.partition(b"\0")[0]) for one in _section(file, 10_000_000))
    return {match[2].decode(errors="replace"): match[1].decode() for match in found if match}


def fetch_request(wants: Iterable[str], haves: Iterable[str]) -> bytes:
    def lines(word: str, oids: Iterable[str]) -> bytes:
        return b"".join(line(f"{word} {oid}\n".encode()) for oid in oids)

    return lines("want", wants) + FLUSH + lines("have", haves) + line(b"done\n")


def start_of_pack(answer: IO[bytes]) -> int:
    """Return the offset at which the pack begins in the answer to a `fetch_request`."""
    answer.seek(0)
    with contextlib.suppress(PktLineError):  # `PACK` is not a valid pkt-line length
        while True:
            start = answer.tell()
            read_line(answer)
    return start


def refusal(push: PushCommands, reason: str, details: Iterable[str]) -> bytes:
    """Build the report-status that rejects each ref. The texts must be printable."""
    rejected = (line(f"ng {one.ref} {reason[:1000]}\n".encode()) for one in push.commands)
    report = line(b"unpack ok\n") + b"".join(rejected) + FLUSH
    if b"side-band-64k" not in push.capabilities:
        return report
    said = (line(b"\2" + f"{one[:1000]}\n".encode()) for one in details)
    pieces = (line(b"\1" + report[at : at + 60000]) for at in range(0, len(report), 60000))
    return b"".join((*said, *pieces, FLUSH))
