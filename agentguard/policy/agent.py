"""The `[agent]` section of a profile."""

from collections.abc import Callable

from msgspec import field

from agentguard.policy import values
from agentguard.policy.values import Section


class Agent(Section, frozen=True):
    command: str | None = None
    keys: tuple[str, ...] = ()  # credentials of which any one is enough, so that none is missed aloud
    args: tuple[tuple[str, ...], ...] = ()
    exclude: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    unattended: tuple[str, ...] = ()
    resume_unattended: tuple[str, ...] = ()
    home: dict[str, str] = field(default_factory=dict)


CHECKS: dict[str, Callable[[str], object]] = {"agent.home.<key>": values.relative_path}

REPLACED = frozenset({"agent.args", "agent.resume", "agent.resume_unattended"})
CLEARABLE: frozenset[str] = frozenset()
