"""The signals of a terminal's keys, for a kernel that does not send them. Not every gVisor does."""

import contextlib
import os
import signal
import termios

_KEYS = {termios.VINTR: signal.SIGINT, termios.VQUIT: signal.SIGQUIT, termios.VSUSP: signal.SIGTSTP}


def without_signals(terminal: int, typed: bytes) -> bytes:
    """Send those that the keys stand for in the terminal's present mode, and give the other keys."""
    with contextlib.suppress(OSError, termios.error):
        _, _, _, local, _, _, characters = termios.tcgetattr(terminal)
        for index, number in _KEYS.items() if local & termios.ISIG else ():
            if (key := characters[index]) != b"\0" and key in typed:
                typed = typed.replace(key, b"")
                os.killpg(os.tcgetpgrp(terminal), number)
    return typed
