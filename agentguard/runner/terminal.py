"""Tells which of a command's output goes to a caller's terminal."""

from agentguard.protocol import frames
from agentguard.protocol.runner import TerminalInfo


def frames_for(terminal: TerminalInfo | None) -> set[int]:
    """Return the kinds of frame that are written to the user's terminal."""
    streams = terminal.streams if terminal else ()
    return {frames.TERMINAL, *(kind for fd, kind in ((1, frames.STDOUT), (2, frames.STDERR)) if fd in streams)}
