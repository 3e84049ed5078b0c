"""Finding a task's layers and merging them: level, agent profile, user config, repository, flags."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.policy import layer, locked_keys, repo_trust
from agentguard.policy.agent import REPEATED
from agentguard.policy.devcontainer import discovery
from agentguard.policy.layer import Layer
from agentguard.policy.schema import CLEARABLE, LATER_KEYS, PREPENDED, REPLACED, Credential, Policy
from agentguard.policy.values import as_table, machine_memory
from agentguard.util import installation

DEFAULT_LEVEL = "standard"

_PROFILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


@dataclass(frozen=True)
class Loaded:
    """A merged policy, with the layers that it came from."""

    policy: Policy
    profile: str
    layers: tuple[Layer, ...]
    untrusted: repo_trust.Untrusted | None  # the settings of the repository's file that are ignored
    overruled: tuple[str, ...] = ()
    devcontainer: discovery.Found = field(default_factory=discovery.Found)

    @property
    def notices(self) -> list[str]:
        return [*([self.untrusted.notice] if self.untrusted else []), *self.overruled]

    def origins(self) -> Iterator[tuple[str, Any, str]]:
        """Yield each value in force, with its key and the layer that gave it. A list yields one for each item."""
        given = [(one.origin, dict(layer.leaves(one.values))) for one in self.layers]
        for key, value in layer.leaves(as_table(self.policy)):
            setters = [(origin, values[key]) for origin, values in given if key in values]
            if isinstance(value, list) and value:
                for item in value:
                    having = (origin for origin, items in reversed(setters) if _has(items, item))
                    yield key, item, next(having, "the default")
            elif setters or value not in (None, []):
                yield key, value, setters[-1][0] if setters else "the default"

    def origin_of(self, setting: tuple[str, object] | None) -> str | None:
        """Return the origin of the layer that gave this key this value."""
        return next((origin for key, value, origin in self.origins() if (key, value) == setting), None)


def _has(items: list[Any], item: Any) -> bool:
    """Tell whether a layer's list has an item. A merged rule lacks the keys that only repeat their defaults."""
    if isinstance(item, dict):
        return any(item.items() <= written.items() for written in items)
    return item in items


def load(
    env: Mapping[str, str],
    repo: str | None,
    command: str,
    profile: str | None,
    flags: dict[str, Any],
    trusted: Collection[tuple[str, str]] = (),
) -> Loaded:
    """Read and merge a task's layers.

    `trusted` has the hash of each file that the user accepted: with its repository, or a devcontainer.json's own path.
    """
    config_dir = paths.config_dir(env)
    layers = _profile(config_dir, DEFAULT_LEVEL)
    after_level = len(layers)
    name = DEFAULT_LEVEL
    chosen = _named_profile(env, profile) if profile and profile != DEFAULT_LEVEL else []
    if not _agent_command(chosen):
        program = os.path.basename(command)
        if _agent_command(agent := _profile(config_dir, program)) == program:
            name = program
            layers += agent
    layers += chosen
    if user := layer.read(os.path.join(config_dir, "config.toml")):
        layers.append(user)
    untrusted, wants_gpu = None, list[str]()
    if repo and (wanted := layer.read(os.path.join(repo, repo_trust.FILE))):
        wanted, wants_gpu = repo_trust.without_gpu(wanted)
        if (repo, wanted.digest) not in trusted:
            wanted, untrusted = repo_trust.admit(wanted, merge(layers))
        layers.append(wanted)
    layers.append(layer.checked(layer.FLAGS, flags))
    for preset in merge(locked_keys.applied(layers)[0]).network.presets:
        if found := _preset(preset):
            layers.insert(after_level, found)
    layers, overruled = locked_keys.applied(layers)
    policy = merge(layers)
    _check_credentials(policy, layers)
    overruled += [] if policy.gpu else wants_gpu
    of_devcontainer = discovery.find(repo, policy, layers, env, trusted) if repo else discovery.Found()
    if repo and (settings := of_devcontainer.settings):
        layers.insert(0, Layer(os.path.join(repo, settings.file), {"image": settings.image} if settings.image else {}))
        policy = merge(layers)
    name = profile if profile and chosen else name
    return Loaded(policy, name, tuple(layers), untrusted, tuple(overruled), of_devcontainer)


def _preset(name: str) -> Layer | None:
    return layer.read(os.path.join(paths.shipped("profiles"), "presets", f"{name}.toml"))


def _profile_dirs(config_dir: str) -> tuple[str, str]:
    return paths.shipped("profiles"), os.path.join(config_dir, "profiles")


def _profile(config_dir: str, name: str) -> list[Layer]:
    """Return the layers of a profile: the shipped one, then the user's, which adds to it."""
    if not _PROFILE_NAME.fullmatch(name):
        return []
    found = (layer.read(os.path.join(folder, f"{name}.toml")) for folder in _profile_dirs(config_dir))
    return [one for one in found if one]


def profile_names(env: Mapping[str, str]) -> list[str]:
    files = (file for folder in _profile_dirs(paths.config_dir(env)) for file in installation.list_files(folder))
    return sorted({file.removesuffix(".toml") for file in files if file.endswith(".toml")})


def agent_commands(env: Mapping[str, str]) -> dict[str, str]:
    """Return the command of each profile that describes an agent, by the profile's name."""
    commands = {name: _agent_command(_profile(paths.config_dir(env), name)) for name in profile_names(env)}
    return {name: command for name, command in commands.items() if command}


def _named_profile(env: Mapping[str, str], name: str) -> list[Layer]:
    if layers := _profile(paths.config_dir(env), name):
        return layers
    raise AgentGuardError(
        f"there is no profile named {name!r}.",
        f"Use one of {', '.join(profile_names(env))}, or add one in {paths.config_dir(env)}/profiles.",
    )


def _agent_command(layers: list[Layer]) -> str | None:
    return merge(layers).agent.command


def merge(layers: list[Layer]) -> Policy:
    values: dict[str, Any] = {}
    for one in layers:
        values = _merged(values, one.values, "")
    if values.get("backend") == "microvm" and machine_memory() >= 6 << 30:
        # A VM fills what it is given with its own cache, so the usual share of the machine is too much.
        values["limits"] = {"memory": "4G", **values.get("limits", {})}
    return msgspec.convert(values, Policy)


def digest(policy: Policy) -> str:
    """Hash a policy. A key that a later release has added counts only once it is set, so that old hashes hold."""
    table, defaults = as_table(policy), as_table(Policy()) | {"credentials": as_table(Credential())}
    for section, names in LATER_KEYS.items():
        own, default = (table[section], defaults[section]) if section else (table, defaults)
        for values in own.values() if section == "credentials" else [own]:
            for name in names:
                if values[name] == default[name]:
                    del values[name]
    for rules in table["agent"]["settings"].values():
        for name in (name for name in ("paths", "names", "memory") if not rules[name]):
            del rules[name]
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()


def upgraded(policy: Policy) -> Policy:
    """Upgrade a policy that was frozen before profiles had `agent.sources`.

    Add what the built-in profile now knows of its agent's options and providers, and the limits on its login.
    """
    path = os.path.join(paths.shipped("profiles"), f"{policy.agent.command}.toml")
    if policy.agent.sources or not _PROFILE_NAME.fullmatch(policy.agent.command or "") or not (new := layer.read(path)):
        return policy
    old, agent = as_table(policy), new.values.get("agent", {})
    added: dict[str, Any] = {name: agent[name] for name in (*LATER_KEYS["agent"], "repeat", "unless") if name in agent}
    if [word for word in agent.get("resume_unattended", ()) if word != REPEATED] == old["agent"]["resume_unattended"]:
        added["resume_unattended"] = agent.get("resume_unattended", [])
    limits = {
        name: {key: one[key] for key in ("only", "guarded_hosts") if key in one and not old["credentials"][name][key]}
        for name, one in new.values.get("credentials", {}).items()
        if name in old["credentials"] and "guarded_hosts" in one
    }
    return merge([Layer("", old), Layer("", {"agent": added, "credentials": limits})])


def granted(policy: Policy, grant: dict[str, Any], table: str = "network") -> Policy:
    """Return the policy with an approved grant added."""
    return merge([Layer("", as_table(policy)), Layer("", {table: grant})])


def with_resume_flags(policy: Policy, flags: dict[str, Any], profile: str) -> Policy:
    """Return a frozen policy with the hosts, presets and budget of a resume. A preset goes beneath it."""
    given = {key: value for key, value in layer.leaves(layer.checked(layer.FLAGS, flags).values) if value}
    for key in given:
        if key not in ("network.allow", "network.presets", "limits.budget"):
            raise AgentGuardError(f"a resume cannot change {key}.", "Start a new task with it.")
        if key in policy.fixed:
            raise AgentGuardError(f"the profile {profile} fixes {key}.", "Leave the flag out, or start a new task.")
    if budget := given.pop("limits.budget", None):
        policy = granted(policy, {"budget": budget}, "limits")
    if not given:
        return policy
    presets = (_preset(name) for name in given.get("network.presets", ()) if name not in policy.network.presets)
    added = {key.removeprefix("network."): value for key, value in given.items()}
    return granted(merge([*filter(None, presets), Layer("", as_table(policy))]), added)


def added_flags(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Merge two layers of flags."""
    return _merged(earlier, later, "")


def _merged(below: dict[str, Any], above: dict[str, Any], prefix: str) -> dict[str, Any]:
    result = dict(below)
    for name, value in above.items():
        rule = layer.join(prefix, "*" if prefix == "credentials" else name)
        if isinstance(value, dict):
            result[name] = _merged(below.get(name, {}), value, rule)
        elif isinstance(value, list) and rule not in REPLACED and (value or rule not in CLEARABLE):
            both = [*value, *below.get(name, ())] if rule in PREPENDED else [*below.get(name, ()), *value]
            result[name] = list({repr(item): item for item in both}.values())
        else:
            result[name] = value
    return result


def _check_credentials(policy: Policy, layers: list[Layer]) -> None:
    """Require hosts and a source for each merged credential, though a single layer may give only one."""
    for name, credential in policy.credentials.items():
        origin = next(one.origin for one in reversed(layers) if name in one.values.get("credentials", ()))
        if not credential.hosts:
            raise AgentGuardError(f"{origin}: credentials.{name} has no hosts.", 'Add hosts = ["api.example.com"].')
        if credential.signs and not all(text.startswith("aws:") for text in credential.sources):
            raise AgentGuardError(f"{origin}: credentials.{name} mixes aws: with another source.", "Make two of it.")
        if not credential.sources and credential.required is not False:
            raise AgentGuardError(f"{origin}: credentials.{name} has no source.", f'Add source = "env:{name}".')
