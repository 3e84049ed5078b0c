"""Sets the command line that ps shows. The setproctitle package cannot in a process with an empty environment."""

import ctypes

_START = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name")  # argv[0], of which Python has a copy

with open("/proc/self/cmdline", "rb") as _file:
    _ROOM = len(_file.read())


def set_title(title: str) -> None:
    ctypes.memmove(_START, title.encode()[: _ROOM - 1].ljust(_ROOM, b"\0"), _ROOM)
