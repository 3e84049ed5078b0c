"""A repository's own policy file. Whoever wrote the repository wrote it, so until the user has trusted
that very content, it may only tighten."""

from typing import Any, NamedTuple

from agentguard.policy.layer import Layer, join
from agentguard.policy.schema import Policy
from agentguard.policy.values import seconds

FILE = ".agentguard.toml"


class Untrusted(NamedTuple):
    path: str
    digest: str
    values: dict[str, Any]  # by key

    @property
    def notice(self) -> str:
        return f"{FILE} would widen the policy. Ignored: {', '.join(self.values)}. To review it: agentguard trust"


def _tightens(key: str, value: Any, current: Policy) -> bool:
    if key == "limits.timeout":
        return current.limits.timeout is None or seconds(value) <= seconds(current.limits.timeout)
    if key == "network.unknown":
        return value in ("deny", current.network.unknown)
    if key in ("network.rules", "network.push"):
        return all(rule["action"] == "deny" for rule in value)  # an `ask` could stand before the user's `deny`
    return key in ("network.deny", "filesystem.protect") or (key, value) == ("filesystem.carry", [])


def admit(wanted: Layer, current: Policy) -> tuple[Layer, Untrusted | None]:
    """The part of a repository's layer that applies at once, and the rest."""
    kept: dict[str, Any] = {}
    ignored = {}
    for section, table in wanted.values.items():
        if not isinstance(table, dict):
            if table != getattr(current, section):
                ignored[section] = table
            continue
        for name, value in table.items():
            if _tightens(join(section, name), value, current):
                kept.setdefault(section, {})[name] = value
            else:
                ignored[join(section, name)] = value
    return Layer(wanted.origin, kept), Untrusted(wanted.origin, wanted.digest, ignored) if ignored else None
