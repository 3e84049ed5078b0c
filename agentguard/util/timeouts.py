"""Lengthens agentguard's own time limits on a slow machine, by the factor in AGENTGUARD_TIMEOUT_SCALE.

A process reads the variable once, and passes it to each of agentguard's that it starts, in a guest too. Times that the
user sets, such as `limits.timeout`, are never scaled.
"""

from __future__ import annotations

import os

from agentguard.errors import AgentGuardError
from agentguard.paths import TIMEOUT_SCALE_VARIABLE as VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_MAX_SCALE = 1000


def scale_in(env: Mapping[str, str]) -> float | None:
    """Return the factor that an environment asks for, or None if it is invalid."""
    try:
        scale = float(env.get(VARIABLE) or 1)
    except ValueError:
        return None
    return scale if 1 <= scale <= _MAX_SCALE else None


SCALE = scale_in(os.environ) or 1
# For the environment of a guest's process 1.
ASSIGNMENTS = (f"{VARIABLE}={SCALE:g}",) if SCALE != 1 else ()
FIX = f"On a slow machine, set {VARIABLE}={min(SCALE * 4, _MAX_SCALE):g} and run `agentguard daemon restart`."


def scaled(seconds: int) -> int:
    return round(seconds * SCALE)


def check(env: Mapping[str, str]) -> None:
    """Raise AgentGuardError if the environment's factor is invalid."""
    if not scale_in(env):
        raise AgentGuardError(
            f"{VARIABLE} is {env[VARIABLE][:40]!r}, which is not a number from 1 to {_MAX_SCALE}.",
            "Unset it, or give the factor by which to lengthen time limits, such as 4.",
        )


def notices(env: Mapping[str, str]) -> list[str]:
    """Say so if a caller asks for another factor than this daemon was started with."""
    check(env)
    if not env.get(VARIABLE) or scale_in(env) == SCALE:
        return []
    return [f"The daemon runs with {VARIABLE}={SCALE:g}, not with yours. To change that: agentguard daemon restart"]
