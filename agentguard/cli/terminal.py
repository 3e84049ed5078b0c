"""Manages the user's terminal while a task is attached to it."""

from __future__ import annotations

import os
import termios

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from agentguard.cli.bell import Bell
    from agentguard.terminal.ansi import Modes

_LOCAL_MODES = 3


def spellings(character: str) -> tuple[bytes, ...]:
    """Return each encoding of Ctrl and `character`: the control byte, xterm's modifyOtherKeys and kitty's protocol."""
    code = ord(character)
    # kitty's protocol adds 64 for Caps Lock and 128 for Num Lock, and may mark a press with `:1`.
    kitty = (b"\x1b[%d;%d%su" % (code, 5 + locks, press) for locks in (0, 64, 128, 192) for press in (b"", b":1"))
    return bytes([code & 0x1F]), b"\x1b[27;5;%d~" % code, *kitty


class DetachKey:
    """The key that detaches from a task, as `--detach-key` names it."""

    def __init__(self, name: str) -> None:
        name = name.lower()
        if name != "none" and not (name[:-1] == "ctrl-" and name[-1] in "abcdefgknopqrstuvwxyz\\]^_"):
            raise AgentGuardError(
                f"--detach-key cannot be {name}.",
                "Write ctrl- and a letter that no other key sends, or none.",
            )
        self._spellings = () if name == "none" else spellings(name[-1])
        self.hint = f" To detach: {name}" if self._spellings else ""

    def position(self, typed: bytes) -> int | None:
        """Return the index of the first detach key in `typed`, or None."""
        return min((typed.index(one) for one in self._spellings if one in typed), default=None)


class UserTerminal:
    """The user's terminal. Each standard stream that is a terminal here is one in the sandbox too.

    It is *raw* when the task has it to itself: every key goes to the task. Otherwise, in a pipeline or in the
    background, its mode is left alone, and the task gets whole lines.
    """

    def __init__(self) -> None:
        self.streams = [fd for fd in (0, 1, 2) if os.isatty(fd)]
        self.raw = self.streams[:2] == [0, 1] and self._in_foreground()
        self._output = next((fd for fd in self.streams if fd), None)
        self._saved: list[Any] | None = None
        self._modes: Modes | None = None
        self._bell: Bell | None = None
        self._attached = False
        self._mid_line = False
        if self._output is not None:
            from agentguard.cli import bell
            from agentguard.terminal import ansi

            self._modes, self._bell = ansi.Modes(), bell.Bell()

    def _in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return True  # not our controlling terminal, so there is no job control

    def may_read(self) -> bool:
        """Tell whether stdin may be read: not from the background, nor while a pager in the pipeline wants the keys."""
        if self.raw or 0 not in self.streams:
            return True
        try:
            return self._in_foreground() and bool(termios.tcgetattr(0)[_LOCAL_MODES] & termios.ICANON)
        except termios.error:
            return True  # hung up; the read will tell

    def size(self) -> dict[str, int]:
        try:
            columns, rows = os.get_terminal_size(self.streams[0])
        except (IndexError, OSError):
            columns = rows = 0
        return {"rows": rows or 24, "columns": columns or 80}

    def describe(self) -> dict[str, object] | None:
        """Return the terminal's size, streams and mode for the daemon, or None if there is no terminal."""
        return {**self.size(), "streams": self.streams, "raw": self.raw} if self.streams else None

    def write(self, data: bytes) -> None:
        if self._output is None or self._modes is None:
            # The command wrote to /dev/tty, and only our stdin is a terminal.
            frames.write_all(0, data)
            return
        self._modes.feed(data)
        self._mid_line = not data.endswith(b"\n")
        frames.write_all(self._output, data)
        if self._bell:
            self._bell.feed(data)
            self._signal()

    def show_waiting(self, task: str | None, *, ring: bool) -> None:
        """Show by the bell and title that `task` waits for an approval, or, with None, that it no longer does."""
        if self._bell:
            self._bell.set(task, ring=ring)
            self._signal()

    def _signal(self) -> None:
        if self._bell and self._output is not None and self._attached:
            frames.write_all(self._output, self._bell.due())

    def attach(self) -> None:
        """Hand the terminal to the task: enter raw mode if it applies, and restore the modes that the task had set."""
        self._attached = True
        if self.raw:
            import tty

            saved = termios.tcgetattr(0)
            # If it is raw already, as under another agentguard, whoever made it so will restore it.
            if saved[_LOCAL_MODES] & (termios.ICANON | termios.ISIG):
                self._saved = saved
                tty.setraw(0, termios.TCSADRAIN)
        if self._modes and self._output is not None:
            frames.write_all(self._output, self._modes.redo())
        self._signal()

    def restore(self) -> None:
        """Restore the terminal to the state that the shell expects, whatever the task did to it."""
        if not self._attached:
            return
        self._attached = False
        try:
            if self._modes and self._output is not None:
                fresh_line = self._mid_line and not self._modes.alternate_screen
                title = self._bell.off() if self._bell else b""
                frames.write_all(self._output, title + self._modes.undo() + b"\r\n" * fresh_line)
            if self._saved:
                # Discard unread input too: the shell would run the terminal's answer to a query.
                termios.tcsetattr(0, termios.TCSAFLUSH, self._saved)
        except (OSError, termios.error):
            pass  # the terminal has gone
