"""Deciding where an agent's settings send its key and its prompts. Nothing here does I/O."""

import fnmatch
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from agentguard.agents import provider_apis, provider_keys
from agentguard.agents.effective_settings import ENVIRONMENT, AgentSetting, EffectiveSettings
from agentguard.policy.hosts import HostPattern, Target, canonical_host
from agentguard.policy.network import NetworkRules
from agentguard.policy.providers import Provider
from agentguard.policy.schema import Policy

_OFF = ("", "0", "false", "no", "off")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Endpoint(NamedTuple):
    """A provider that the settings select, and its URL."""

    provider: Provider
    causes: list[AgentSetting]  # the settings that select it, then those that make up its URL
    url: str  # empty if the settings do not tell
    region: str = ""

    @property
    def tls(self) -> bool:
        return self.url.lower().startswith("https://")

    @property
    def target(self) -> Target | None:
        try:
            parts = urlsplit(self.url)
            port = parts.port or {"https": 443, "http": 80}[parts.scheme]
            return Target(canonical_host(parts.hostname or ""), port)
        except (ValueError, KeyError):
            return None

    def is_at(self, hosts: tuple[str, ...]) -> bool:
        target = self.target
        return self.tls and target is not None and any(HostPattern.parse(one).matches(target, (443,)) for one in hosts)

    @property
    def is_usual(self) -> bool:
        return self.is_at(self.provider.usual)

    @property
    def group(self) -> str:
        return self.provider.group or self.provider.name


def endpoints(providers: tuple[Provider, ...], settings: EffectiveSettings) -> dict[str, Endpoint]:
    """Return the endpoint that the settings select in each group, if they select any."""
    found: dict[str, Endpoint] = {}
    for provider in providers:
        causes = _fitting(provider.when, settings)
        if (provider.when and not causes) or _fitting(provider.unless, settings):
            continue
        if provider.also and not _fitting(provider.also, settings):
            continue
        causes += _fitting(provider.also, settings) if causes else ()
        url, region = _first(provider.url, settings, causes), _first(provider.region, settings, [])
        if provider.cloud and region and not url:
            url = provider_apis.cloud_url(provider.cloud, region)
        if not causes and url:  # the usual URL, with a key that the profile's credential would not find
            causes = _stored_keys(provider, settings)
        if causes:
            endpoint = Endpoint(provider, causes, url, region)
            found.setdefault(endpoint.group, endpoint)
    return found


def _first(templates: tuple[str, ...], settings: EffectiveSettings, causes: list[AgentSetting]) -> str:
    """Return the first template's value that has one, and add the settings that it uses to `causes`."""
    for template in templates:
        used: list[AgentSetting] = []
        if text := settings.expand(settings.fill(template, used) or ""):
            causes += used
            return text
    return ""


def _stored_keys(provider: Provider, settings: EffectiveSettings) -> list[AgentSetting]:
    return [key.setting for key in provider_keys.find(provider, settings)]


def lacks_key(endpoint: Endpoint, settings: EffectiveSettings, policy: Policy, env: Mapping[str, str]) -> bool:
    """Tell whether the settings have a key for a usual endpoint, and the policy's own credentials would give none."""
    sources = (text for one in policy.credentials.values() if endpoint.is_at(one.hosts) for text in one.sources)
    if any(env.get(text[4:]) if text.startswith("env:") else not text.startswith("login:") for text in sources):
        return False
    keys = _stored_keys(endpoint.provider, settings)
    return any(key.origin != ENVIRONMENT or key.written not in policy.credentials for key in keys)


def _fitting(conditions: Mapping[str, tuple[str, ...]], settings: EffectiveSettings) -> list[AgentSetting]:
    found = ((setting, patterns) for name, patterns in conditions.items() for setting in settings.under(name))
    return [setting for setting, patterns in found if _fits(setting.text.lower(), patterns)]


def _fits(text: str, patterns: tuple[str, ...]) -> bool:
    """Match any of the globs and none of those that start with `!`. A word such as `false` matches nothing."""
    matching = [one for one in patterns if fnmatch.fnmatchcase(text, one.removeprefix("!").lower())]
    return text not in _OFF and bool(matching) and not any(one.startswith("!") for one in matching)


def describe(endpoint: Endpoint, policy: Policy) -> str:
    """Name the setting and the host. The rest of a URL may hold a secret."""
    cause, target = endpoint.causes[0], endpoint.target
    place = f" at {target.as_allowed}" if target else ""
    return f"{cause.written} in {cause.origin} makes {policy.agent.command} use {endpoint.provider.name}{place}"


def is_followed(wanted: Endpoint, inside: Endpoint | None, policy: Policy) -> bool:
    """Tell whether a task that would use `inside` does what the user's set-up, or their config for agentguard, says."""
    if inside is None:
        return False
    if any(one.path[0] == "env" and policy.env.set.get(one.path[-1]) == one.text for one in inside.causes):
        return inside.is_usual or is_reachable(inside, policy)
    if inside.is_usual or not is_reachable(inside, policy):
        return False
    if inside.target != wanted.target:
        return inside.target is not None and inside.target.host in msgspec.json.encode(policy.agent).decode()
    return inside.target is not None or inside.causes[0].text == wanted.causes[0].text


def is_reachable(endpoint: Endpoint, policy: Policy) -> bool:
    """Tell whether the policy allows the endpoint, or where the URL is not known, a host that may be it."""
    hosts = {name: credential.hosts for name, credential in policy.credentials.items()}
    rules, target = NetworkRules(policy.network, hosts), endpoint.target
    if target:
        spellings = _LOOPBACK if target.host in _LOOPBACK else (target.host,)
        return any(rules.connection(Target(host, target.port)).action == "allow" for host in spellings)
    usual = {host for provider in policy.agent.providers for host in provider.usual}
    allowed = [HostPattern.parse(text) for text in set(policy.network.allow).union(*hosts.values()) - usual]
    own = [HostPattern.parse(text) for text in endpoint.provider.hosts or ("*",)]
    return not endpoint.url and any(a.covers(b.host) or b.covers(a.host) for a in allowed for b in own)
