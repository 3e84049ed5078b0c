"""The messages that a guest may send. Anything else ends the conversation."""

from typing import Annotated, Literal, TypeVar

import msgspec

from agentguard.protocol import channel
from agentguard.protocol.channel import ChannelClosedError, Frames

_T = TypeVar("_T")
_Words = Annotated[list[Annotated[str, msgspec.Meta(max_length=1000)]], msgspec.Meta(max_length=200)]
_Word = Annotated[str, msgspec.Meta(max_length=255)]
_Text = Annotated[str, msgspec.Meta(max_length=20_000)]
_Errno = Annotated[int, msgspec.Meta(ge=0, le=4095)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _Report(msgspec.Struct, tag_field="event", tag=str.lower, forbid_unknown_fields=True):
    pass


class Prepared(_Report):
    pass


class Started(_Report):
    pass


class Unrunnable(_Report):
    errno: _Errno


class Consumed(_Report):
    """One piece of input has been written to the command."""


class Suspended(_Report):
    pass


class Exited(_Report):
    status: Annotated[int, msgspec.Meta(ge=0, le=255)]
    leftover_count: Annotated[int, msgspec.Meta(ge=0, le=1 << 22)] = 0  # the processes that the command left


class Pack(_Report):
    """The export's pack follows. One that was begun earlier is void."""


class LargeFile(_Report):
    """The content of one Git LFS file follows."""


class Synced(_Report):
    kept: _Words


class Exported(_Report):
    tip: str | None
    left: _Words
    unfinished: Annotated[str, msgspec.Meta(pattern=r"\A[a-z-]{1,20}\Z")] | None = None  # the operation's name


class Failed(_Report):
    reason: Annotated[str, msgspec.Meta(max_length=4000)]
    unchanged: bool = False  # it refused before it touched anything


class Done(_Report):
    pass


class Refused(_Report):
    """A lane could not do as it was asked with a path."""

    errno: _Errno


class Listed(_Report):
    """Some of a directory's entries: name, kind, size, mode and time of change."""

    entries: Annotated[
        list[tuple[_Word, Literal["file", "directory", "link", "other"], _Count, _Count, float]],
        msgspec.Meta(max_length=200),
    ]


class Raised(msgspec.Struct, forbid_unknown_fields=True):
    type: _Word
    message: _Text
    traceback: _Text
    line: _Count | None


class Evaluated(_Report):
    value: _Text | None
    error: Raised | None
    variables: Annotated[list[tuple[_Word, _Word, _Word]], msgspec.Meta(max_length=100)]  # name, type and summary


Report = Prepared | Started | Unrunnable | Consumed | Suspended | Exited | Pack | LargeFile | Synced | Exported | Failed
ExecReport = Started | Unrunnable | Consumed | Suspended | Exited | Done | Refused | Listed | Evaluated


class GuestRefusedError(ChannelClosedError):
    """The guest has refused a request, and changed nothing."""


def parse(payload: bytes) -> Report:
    """Raises ChannelClosed for what is no report, and for a report of failure."""
    report: Report = channel.decode(payload, Report)
    if isinstance(report, Failed):
        raise (GuestRefusedError if report.unchanged else ChannelClosedError)(report.reason)
    return report


def parse_from_exec_stream(payload: bytes) -> ExecReport:
    report: ExecReport = channel.decode(payload, ExecReport)
    return report


async def expect(guest: Frames, *kinds: type[_T]) -> _T:
    _, payload = await guest.receive()
    if not isinstance(report := parse(payload), kinds):
        raise ChannelClosedError(f"the guest sent {type(report).__name__} out of turn")
    return report
