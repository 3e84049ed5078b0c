"""Enforces the keys that a threat level locks with `fixed`, so that the user's config cannot quietly undo it."""

import copy

from agentguard.errors import AgentGuardError
from agentguard.policy.layer import FLAGS, Layer, leaves
from agentguard.policy.schema import RANKED_BACKENDS


def _without(layer: Layer, key: str) -> Layer:
    values = copy.deepcopy(layer.values)
    section, _, name = key.rpartition(".")
    (values.get(section, {}) if section else values).pop(name, None)
    return Layer(layer.origin, values, layer.digest)


def _is_stronger(backend: str, than: str) -> bool:
    return than in RANKED_BACKENDS and backend in RANKED_BACKENDS[RANKED_BACKENDS.index(than) + 1 :]


def applied(layers: list[Layer]) -> tuple[list[Layer], list[str]]:
    """Remove each fixed key from all layers but the first that fixes it; return the layers and notices.

    A stronger back end is still allowed. A flag that contradicts a fixed key is an error.
    """
    layers, notices = list(layers), []
    for place in range(len(layers)):
        for key in layers[place].values.get("fixed", ()):
            if any(key in earlier.values.get("fixed", ()) for earlier in layers[:place]):
                continue
            level, own = layers[place].name, dict(leaves(layers[place].values)).get(key)
            for index, other in enumerate(layers):
                value = dict(leaves(other.values)).get(key, own)
                if index == place or (key == "backend" and _is_stronger(value or "jail", own or "jail")):
                    continue
                layers[index] = _without(other, key)
                if index > place and value not in (own, []):
                    if other.origin == FLAGS:
                        raise AgentGuardError(
                            f"the profile {level} fixes {key}.", "Leave the flag out, or use another profile."
                        )
                    notices.append(f"The profile {level} fixes {key}, so that of {other.origin} is ignored.")
    return layers, notices
