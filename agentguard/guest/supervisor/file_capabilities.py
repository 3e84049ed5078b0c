"""Lets the guest's init and its git use files of any owner, since containers write to the worktree as any user.

The command does not inherit these capabilities: `guest/spawn.py` drops them.
"""

from agentguard.sandbox import syscalls

_CAPABILITIES = (1, 3)  # CAP_DAC_OVERRIDE and CAP_FOWNER
_MASK = sum(1 << number for number in _CAPABILITIES)
_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 28, 1 << 2
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2


def keep() -> None:
    """Keep all capabilities through the coming change of user. Call it as root, with the bounding set still full."""
    syscalls.prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)
    syscalls.capset(0xFFFFFFFF, inheritable=_MASK)


def drop_the_rest() -> None:
    """Drop all other capabilities, and pass these on to the programs that this process runs."""
    syscalls.capset(_MASK, inheritable=_MASK)
    for number in _CAPABILITIES:
        syscalls.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number)
