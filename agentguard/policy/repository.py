"""A repository's own policy file. Whoever wrote the repository wrote it, so it may only tighten."""

from typing import Any

from agentguard.policy.layer import Layer, join
from agentguard.policy.schema import Policy, seconds

FILE = ".agentguard.toml"


def _tightens(key: str, value: Any, current: Policy) -> bool:
    if key == "limits.timeout":
        return current.limits.timeout is None or seconds(value) <= seconds(current.limits.timeout)
    if key == "network.unknown":
        return value in ("deny", current.network.unknown)
    return key in ("network.deny", "filesystem.protect")


def admit(wanted: Layer, current: Policy) -> tuple[Layer, list[str]]:
    """The part of a repository's layer that applies, and a notice about the rest."""
    kept: dict[str, Any] = {}
    ignored = []
    for section, table in wanted.values.items():
        if not isinstance(table, dict):
            if table != getattr(current, section):
                ignored.append(section)
            continue
        for name, value in table.items():
            if _tightens(join(section, name), value, current):
                kept.setdefault(section, {})[name] = value
            else:
                ignored.append(join(section, name))
    notice = f"{FILE} may only tighten the policy. Ignored: {', '.join(ignored)}."
    return Layer(wanted.origin, kept), [notice] if ignored else []
