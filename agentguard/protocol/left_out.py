"""A part of the user's set-up that a task lacks."""

import msgspec


class LeftOut(msgspec.Struct, frozen=True):
    """One item of a task's `left_out`, which reads "Left out WHAT: WHY. Fix: FIX".

    For example `LeftOut(".env", "git ignores it, and it may hold secrets", "--carry .env")`. `why` has no final
    period. `fix` is a flag, a config line or a command, and empty if there is none. No field may hold a secret.
    """

    what: str
    why: str
    fix: str = ""
