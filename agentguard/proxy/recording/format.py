"""The recording's file format: JSON Lines, a header first. Exchanges overlap, so each line has its exchange's id."""

import base64
import codecs
import datetime
import os
from dataclasses import dataclass, field
from typing import Literal

import h11
import msgspec

from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import Target, parse_target

NAME = "agentguard recording"
VERSION = 1
MESSAGE = "MESSAGE"  # in place of a method
_MAX_HEADER = 16 * 1024 * 1024
_MAX_LINE = 256 * 1024 * 1024

Ending = Literal["whole", "left", "broken"]  # `left` by the client, `broken` by the server


class _Versioned(msgspec.Struct):
    format: str
    version: int


class Header(_Versioned):
    """The first line of a recording: what was recorded, and when."""

    release: str
    created: datetime.datetime
    program: str
    repository: str
    base: str | None
    policy_hash: str
    credentials: dict[str, str]  # each name, and the public start of its kind of key


class _Line(msgspec.Struct, tag_field="is", tag=str.lower, omit_defaults=True):
    pass


class Request(_Line):
    """A recorded request or client WebSocket message, redacted."""

    id: int
    method: str
    url: str
    headers: dict[str, str] = {}
    credentials: list[str] = []
    text: str = ""
    sha256: str = ""  # of a body that is not text
    unread: bool = False  # its body could not be compared, so any will do

    @property
    def target(self) -> Target:
        scheme, _, rest = self.url.partition("://")
        return parse_target(rest.partition("/")[0], 443 if scheme == "https" else 80)


class Response(_Line):
    """A recorded response's status and headers."""

    id: int
    status: int
    headers: list[tuple[str, str]]

    def validate(self) -> None:
        """Raise h11.LocalProtocolError unless this could be sent."""
        kind = h11.InformationalResponse if self.status == 101 else h11.Response
        kind(status_code=self.status, headers=self.raw_headers)

    @property
    def raw_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in self.headers]


class Data(_Line):
    """A piece of an answer's body, as it arrived, or one message from a WebSocket's server."""

    id: int
    text: str = ""
    base64: str | None = None
    close: int | None = None  # a WebSocket's code

    @classmethod
    def of(cls, number: int, content: bytes, *, binary: bool = False) -> "Data":
        try:
            if not binary:
                return cls(number, content.decode())
        except UnicodeDecodeError:
            pass
        return cls(number, base64=base64.b64encode(content).decode())

    @property
    def content(self) -> bytes:
        return self.text.encode() if self.base64 is None else base64.b64decode(self.base64, validate=True)


class End(_Line):
    """The line that ends an exchange."""

    id: int
    how: Ending
    veiled: bool = False  # redacted, so the body's length is not what the server said
    trailers: list[tuple[str, str]] = []


class Gap(_Line):
    """A connection that was not HTTP, and passed unread."""

    to: str


class Last(_Line):
    """The last line of a recording. A file without it is truncated."""


Line = Request | Response | Data | End | Gap | Last
_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)

Place = tuple[int, int]  # of a line: its offset and its length


def encode(line: Header | Line) -> bytes:
    return msgspec.json.encode(line) + b"\n"


@dataclass
class Exchange:
    """One exchange's response head and end, and the positions of its other lines in the file."""

    request: Place | None = None
    response: Response | None = None
    pieces: list[Place] = field(default_factory=list)
    end: End | None = None


class Recording:
    """An open, validated recording. Bodies stay on the disk until they are wanted."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        """Scan the file, which is open as `fd` if that is given. Blocks, and raises AgentGuardError."""
        self.path = path
        self.gaps: list[str] = []
        self.is_cut = True
        self._header_line = 1
        try:
            if fd is None and not os.path.isfile(path):
                raise AgentGuardError(f"there is no recording at {path}.", "Make one: agentguard run --record FILE ...")
            self._file = open(path if fd is None else fd, "rb")  # noqa: SIM115  closed with us
            self._file.seek(0)
            self.header = self._header()
            found = self._scan()
        except OSError as error:
            raise AgentGuardError(f"cannot read {path}: {error.strerror}.") from None
        self.exchanges = [one for _, one in sorted(found.items()) if one.request and one.end]

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()

    def _header(self) -> Header:
        line = self._file.readline(_MAX_HEADER).removeprefix(codecs.BOM_UTF8)
        while line.isspace():
            line = self._file.readline(_MAX_HEADER)
            self._header_line += 1
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise AgentGuardError(f"{self.path} has been saved as UTF-16.", "Save it as UTF-8.")
        try:
            if (found := msgspec.json.decode(line, type=_Versioned)).format == NAME:
                if found.version > VERSION:
                    why = f"{self.path} has format {found.version}; this release reads {VERSION}."
                    raise AgentGuardError(why, "Upgrade agentguard.")
                return msgspec.json.decode(line, type=Header)
            cause = "it names another format"
        except (ValueError, RecursionError) as error:
            cause = str(error)[:200] if line else "it is empty"
        message = f"{self.path} is not a recording, or is cut within its first line: {cause}."
        raise AgentGuardError(message, "Record the task again.")

    def _scan(self) -> dict[int, Exchange]:
        found: dict[int, Exchange] = {}
        offset, number = self._file.tell(), self._header_line
        while text := self._file.readline(_MAX_LINE):
            number += 1
            try:
                if not text.isspace():
                    self._take(_decoder.decode(text), (offset, len(text)), found)
            except (ValueError, RecursionError, h11.LocalProtocolError) as error:
                if not text.endswith(b"\n"):
                    break  # the file was cut within this line
                fix = "Record the task again, or cut the file before that line."
                raise AgentGuardError(f"line {number} of {self.path} is damaged: {str(error)[:200]}.", fix) from None
            offset += len(text)
        return found

    def _take(self, line: Line, place: Place, found: dict[int, Exchange]) -> None:
        self.is_cut = not isinstance(line, Last)
        if isinstance(line, Gap):
            self.gaps.append(line.to)
        elif not isinstance(line, Last):
            exchange = found.setdefault(line.id, Exchange())
            if isinstance(line, Request):
                exchange.request, _ = place, line.target
            elif isinstance(line, Response):
                line.validate()
                exchange.response = line
            elif isinstance(line, Data):
                _ = line.content
                exchange.pieces.append(place)
            else:
                exchange.end = line

    def _at(self, place: Place) -> bytes:
        return os.pread(self._file.fileno(), place[1], place[0])

    def request(self, exchange: Exchange) -> Request:
        assert exchange.request is not None
        return msgspec.json.decode(self._at(exchange.request), type=Request)

    def piece(self, place: Place) -> Data:
        return msgspec.json.decode(self._at(place), type=Data)
