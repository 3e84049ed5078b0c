"""Keeps a process that holds keys from dumping core, and leaves its children as they would have been.

PR_SET_DUMPABLE would hide the process's /proc from its own user, and a lower hard limit could never be raised again.
"""

import resource

_INHERITED = resource.getrlimit(resource.RLIMIT_CORE)
# The signals whose default action is Core in signal(7).
_SIGNALS = "SIGABRT SIGBUS SIGFPE SIGILL SIGQUIT SIGSEGV SIGSYS SIGTRAP SIGXCPU SIGXFSZ"


def disable() -> None:
    """Set the soft limit to 0. A child that is started later needs `restore_in`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, _INHERITED[1]))


def exit_on_fatal_signals() -> None:
    """Exit with the signal's number as the status, since the kernel ignores the limit when it pipes a core.

    The handler is the C library's `_exit`, which is safe in any state. No child has it: execve resets it.
    """
    import ctypes
    import signal

    libc = ctypes.CDLL(None)
    for number in (signal.Signals[name] for name in _SIGNALS.split()):
        if signal.getsignal(number) == signal.SIG_DFL:
            libc.signal(int(number), libc._exit)


def restore_in(child: int) -> None:
    """Give a child the limit that this process was started with."""
    if _INHERITED[0]:
        try:
            resource.prlimit(child, resource.RLIMIT_CORE, _INHERITED)
        except (ProcessLookupError, PermissionError):
            pass  # it has ended, or is a setuid program
