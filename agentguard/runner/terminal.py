"""A caller's terminal, as the caller describes it."""

from typing import Annotated

import msgspec

from agentguard.protocol import frames

_Length = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class TerminalInfo(msgspec.Struct):
    """A client's terminal: its size, whether it is in raw mode, and which standard streams are connected to it."""

    streams: list[int]  # which of the descriptors 0, 1 and 2 it is
    raw: bool
    rows: _Length
    columns: _Length


def frames_for(terminal: TerminalInfo | None) -> set[int]:
    """Return the kinds of frame that are written to the user's terminal."""
    streams = terminal.streams if terminal else ()
    return {frames.TERMINAL, *(kind for fd, kind in ((1, frames.STDOUT), (2, frames.STDERR)) if fd in streams)}
