"""Generates the signals for a terminal's control keys, where the kernel does not, as in some versions of gVisor."""

import contextlib
import os
import signal
import termios

_KEYS = {termios.VINTR: signal.SIGINT, termios.VQUIT: signal.SIGQUIT, termios.VSUSP: signal.SIGTSTP}


def without_signals(terminal: int, typed: bytes) -> bytes:
    """Send the signal for each control key in `typed`, if the terminal has ISIG set, and return the other bytes."""
    with contextlib.suppress(OSError, termios.error):
        _, _, _, local, _, _, characters = termios.tcgetattr(terminal)
        for index, number in _KEYS.items() if local & termios.ISIG else ():
            if (key := characters[index]) != b"\0" and key in typed:
                typed = typed.replace(key, b"")
                os.killpg(os.tcgetpgrp(terminal), number)
    return typed
