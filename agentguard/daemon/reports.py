"""The messages that a guest may send. Anything else ends the conversation."""

from typing import Annotated, TypeVar

import msgspec

from agentguard import channel
from agentguard.channel import ChannelClosed, Frames

_T = TypeVar("_T")
_Words = Annotated[list[Annotated[str, msgspec.Meta(max_length=1000)]], msgspec.Meta(max_length=200)]


class _Report(msgspec.Struct, tag_field="event", tag=str.lower, forbid_unknown_fields=True):
    pass


class Prepared(_Report):
    pass


class Started(_Report):
    pass


class Unrunnable(_Report):
    errno: Annotated[int, msgspec.Meta(ge=0, le=4095)]


class Consumed(_Report):
    """One piece of input has been written to the command."""


class Suspended(_Report):
    pass


class Exited(_Report):
    status: Annotated[int, msgspec.Meta(ge=0, le=255)]
    crowd: Annotated[int, msgspec.Meta(ge=0, le=1 << 22)] = 0  # the processes that the command left


class Pack(_Report):
    """The export's pack follows. One that was begun earlier is void."""


class LargeFile(_Report):
    """The content of one Git LFS file follows."""


class Synced(_Report):
    kept: _Words


class Exported(_Report):
    tip: str | None
    left: _Words


class Failed(_Report):
    reason: Annotated[str, msgspec.Meta(max_length=4000)]


Report = Prepared | Started | Unrunnable | Consumed | Suspended | Exited | Pack | LargeFile | Synced | Exported | Failed


def parse(payload: bytes) -> Report:
    """Raises ChannelClosed for what is no report, and for a report of failure."""
    try:
        report: Report = msgspec.convert(channel.parse(payload), Report)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ChannelClosed(f"the guest sent a bad message: {str(error)[:200]}") from None
    if isinstance(report, Failed):
        raise ChannelClosed(report.reason)
    return report


async def expect(guest: Frames, *kinds: type[_T]) -> _T:
    _, payload = await guest.receive()
    if not isinstance(report := parse(payload), kinds):
        raise ChannelClosed(f"the guest sent {type(report).__name__} out of turn")
    return report
