"""The schema of the messages that a guest may send. Anything else closes the channel."""

from typing import Annotated, Literal, TypeVar

import msgspec

from agentguard.protocol import channel, frames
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
    """The guest has finished preparing the worktree or HOME."""

    failed_filters: _Words = []  # git filters that could not smudge a new worktree


class Started(_Report):
    """The command or the interpreter has started."""


class Unrunnable(_Report):
    """The command could not be executed."""

    errno: _Errno


class Consumed(_Report):
    """One piece of input has been written to the command."""


class Suspended(_Report):
    """A signal has stopped the command."""


class Exited(_Report):
    """The command has exited."""

    status: Annotated[int, msgspec.Meta(ge=0, le=255)]
    leftover_count: Annotated[int, msgspec.Meta(ge=0, le=1 << 22)] = 0  # the processes that the command left


class Changed(_Report):
    """The export has found work, so the gate will be needed. It is only a hint."""


class Pack(_Report):
    """The export's pack follows. It replaces any pack that was begun earlier."""


class LargeFile(_Report):
    """The content of one Git LFS file follows."""


class Synced(_Report):
    """The refs are updated, except for those in `kept`."""

    kept: _Words


class Rebased(_Report):
    """The rebase is done, or else has been undone because of `conflicts`."""

    conflicts: _Words


class Exported(_Report):
    """The export is complete. `left` describes the work that it could not include."""

    tip: str | None
    left: _Words
    unfinished: Annotated[str, msgspec.Meta(pattern=r"\A[a-z-]{1,20}\Z")] | None = None  # the operation's name


class MemoryFile(_Report):
    """A file of the agent's memory or instructions has this new content, or has been deleted."""

    name: Annotated[str, msgspec.Meta(max_length=1000)]
    text: Annotated[str, msgspec.Meta(max_length=frames.MAX_MEMORY_BYTES, pattern=r"\A[^\x00]*\Z")] | None


class MemoryListed(_Report):
    """That was all of the agent's memory, except the files in `left`. `conversations` has their files' names."""

    left: _Words
    conversations: _Words


class Failed(_Report):
    """The request failed."""

    reason: Annotated[str, msgspec.Meta(max_length=4000)]
    unchanged: bool = False  # it refused before it touched anything


class Done(_Report):
    """A file operation has succeeded."""


class Refused(_Report):
    """An operation on a path failed in an exec stream."""

    errno: _Errno


class Listed(_Report):
    """A batch of directory entries: name, kind, size, mode and mtime."""

    entries: Annotated[
        list[tuple[_Word, Literal["file", "directory", "link", "other"], _Count, _Count, float]],
        msgspec.Meta(max_length=200),
    ]


class Raised(msgspec.Struct, forbid_unknown_fields=True):
    """An exception that a call's code raised."""

    type: _Word
    message: _Text
    traceback: _Text
    line: _Count | None


class Displayed(_Report):
    """A piece of one format of a rich result. An image is in base64."""

    index: Annotated[int, msgspec.Meta(ge=0, lt=frames.MAX_RESULTS)]
    format: Literal["text", "png", "jpeg", "svg", "html", "markdown", "latex", "json"]
    data: Annotated[str, msgspec.Meta(min_length=1, max_length=frames.CHUNK)]


class Evaluated(_Report):
    """The result of running Python or JavaScript code."""

    value: _Text | None
    error: Raised | None
    variables: Annotated[list[tuple[_Word, _Word, _Word]], msgspec.Meta(max_length=100)]  # name, type and summary
    truncated: bool = False  # some of its rich results were left out


Report = (
    Prepared
    | Started
    | Unrunnable
    | Consumed
    | Suspended
    | Exited
    | Changed
    | Pack
    | LargeFile
    | Synced
    | Rebased
    | Exported
    | MemoryFile
    | MemoryListed
    | Failed
)
ExecReport = Started | Unrunnable | Consumed | Suspended | Exited | Done | Refused | Listed | Displayed | Evaluated


class GuestRefusedError(ChannelClosedError):
    """The guest has refused a request, and changed nothing."""


def parse(payload: bytes) -> Report:
    """Parse a guest's message. Raise ChannelClosedError if it is invalid, or if it reports a failure."""
    report: Report = channel.decode(payload, Report)
    if isinstance(report, Failed):
        # On one line, so that no part of it can pass for a line of our own, such as a fix.
        reason = " ".join(report.reason.split())
        raise (GuestRefusedError if report.unchanged else ChannelClosedError)(reason)
    return report


def parse_from_exec_stream(payload: bytes) -> ExecReport:
    report: ExecReport = channel.decode(payload, ExecReport)
    return report


async def expect(guest: Frames, *kinds: type[_T]) -> _T:
    """Receive the guest's next message, and raise ChannelClosedError unless it is one of `kinds`."""
    _, payload = await guest.receive()
    if not isinstance(report := parse(payload), kinds):
        raise ChannelClosedError(f"the guest sent {type(report).__name__} out of turn")
    return report
