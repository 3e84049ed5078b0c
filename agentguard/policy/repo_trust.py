"""Limits a repository's own policy file to tightening the policy, until the user has trusted that exact content.

Whoever wrote the repository wrote the file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from agentguard.policy.layer import Layer, join
from agentguard.policy.schema import ACTIONS, Policy
from agentguard.policy.values import machine_memory, seconds, share, size

FILE = ".agentguard.toml"

_AMOUNTS: dict[str, Callable[[Any], float]] = {
    "timeout": seconds,
    "memory": lambda text: share(text, machine_memory()),
    "disk": size,
    "output": size,
}


class Untrusted(NamedTuple):
    """The settings of an untrusted policy file that are ignored."""

    path: str
    digest: str
    values: dict[str, Any]  # by key

    @property
    def notice(self) -> str:
        return f"{FILE} would widen the policy. Ignored: {', '.join(self.values)}. To review it: agentguard trust"


def _tightens(key: str, value: Any, current: Policy) -> bool:
    if (name := key.removeprefix("limits.")) != key:
        now, amount = getattr(current.limits, name), _AMOUNTS.get(name, float)
        return now is None or amount(value) <= amount(now)
    if key == "commands.unknown":
        return ACTIONS.index(value) >= ACTIONS.index(current.commands.unknown)
    if key == "commands.ask":
        return current.commands.unknown != "deny"  # under deny, asking would loosen the policy
    if key == "network.unknown":
        return value in ("deny", current.network.unknown)
    if key in ("network.rules", "network.push"):
        return all(rule["action"] == "deny" for rule in value)  # an `ask` could stand before the user's `deny`
    strictest: tuple[tuple[str, object], ...] = (
        ("devcontainer.enabled", False),
        ("filesystem.carry", []),
        ("filesystem.caches", False),
        ("filesystem.environments", False),
        ("network.ssh_remotes", False),
        ("commands.record", True),
        ("commands.record_at_exec", True),
        ("terminal.clipboard", False),
    )
    return (
        key in ("network.deny", "filesystem.protect", "commands.deny", "devcontainer.skip") or (key, value) in strictest
    )


def without_gpu(wanted: Layer) -> tuple[Layer, list[str]]:
    """Take `gpu = true` out of a repository's layer, trusted or not. Return the layer, and a notice if it had that."""
    if not wanted.values.get("gpu"):
        return wanted, []
    values = {key: value for key, value in wanted.values.items() if key != "gpu"}
    notice = f"{FILE} asks for a GPU, which only you can give. To give it: --gpu"
    return Layer(wanted.origin, values, wanted.digest), [notice]


def admit(wanted: Layer, current: Policy) -> tuple[Layer, Untrusted | None]:
    """Split a repository's layer into the part that only tightens, which applies at once, and the rest."""
    kept: dict[str, Any] = {}
    ignored = {}
    for section, table in wanted.values.items():
        if not isinstance(table, dict):
            if (section, table) == ("gpu", False):
                kept[section] = table
            elif table != getattr(current, section):
                ignored[section] = table
            continue
        for name, value in table.items():
            if _tightens(join(section, name), value, current):
                kept.setdefault(section, {})[name] = value
            else:
                ignored[join(section, name)] = value
    return Layer(wanted.origin, kept), Untrusted(wanted.origin, wanted.digest, ignored) if ignored else None
