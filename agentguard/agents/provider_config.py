"""Builds the error for a provider that a task is not set up for, with the config that would set it up."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import tomlkit

from agentguard.agents import config_formats, effective_settings, provider_keys, redaction
from agentguard.agents.config_formats import Table
from agentguard.agents.effective_settings import COMMAND_LINE, ENVIRONMENT, AgentSetting, EffectiveSettings
from agentguard.agents.providers import Endpoint, describe
from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import is_address
from agentguard.policy.network import LOCALHOST
from agentguard.policy.schema import Policy


def refusal(
    missed: Sequence[Endpoint], reasons: Sequence[str], settings: EffectiveSettings, policy: Policy, profile_path: str
) -> AgentGuardError:
    config = _Config(settings, policy)
    for endpoint in missed:
        config.add(endpoint)
    ignore = f"To ignore the setting, unset it, or put agent.providers = [] in {profile_path}."
    lines = [f"{describe(endpoint, policy)}, which the task is not set up for." for endpoint in missed]
    lines += filter(None, reasons)
    if not (toml := config.lines()):
        return AgentGuardError("\n".join([*lines, *config.notes]), ignore)
    fix = f"If you trust that service, put those lines at the top of {profile_path}. {ignore}"
    return AgentGuardError("\n".join([*lines, *config.notes, "This config sets it up:", "", *toml, ""]), fix)


class _Config:
    def __init__(self, settings: EffectiveSettings, policy: Policy) -> None:
        self.notes: list[str] = []
        self._settings, self._policy = settings, policy
        self._values: Table = {}
        self._files: dict[str, Table] = {}

    def add(self, endpoint: Endpoint) -> None:
        provider, settings = endpoint.provider, self._settings
        self.notes += filter(None, [provider.advice])
        if not provider.keys or any(map(settings.under, provider.unsupported)):
            return
        if not endpoint.target:
            invalid = "Its URL is not of the form https://HOST/PATH."
            self.notes.append(invalid if endpoint.url else "Set its URL, or give its key as a credential.")
            return
        brought = [*endpoint.causes, *(one for name in provider.bring for one in settings.under(name))]
        private = [one for name in (*provider.private, *provider.headers) for one in settings.under(name)]
        for setting in (one for one in brought if one not in private):
            self._bring(setting, provider.file)
        key, url = self._add_keys(endpoint), _without_secrets(endpoint.url)
        for name, template in (provider.set | (provider.set_with_key if key else {})).items():
            full, value = settings.fill(name), settings.fill(template, url=url, region=endpoint.region, key=key)
            if full and value:
                self._set(tuple(full.split(".")), value, provider.file)

    def _bring(self, setting: AgentSetting, file: str) -> None:
        if setting.origin == COMMAND_LINE:
            return
        is_variable = setting.path[0] == "env"
        if is_variable and setting.origin == ENVIRONMENT and setting.written == setting.path[1]:
            self._put(("env", "pass"), [setting.written])
            return
        value = self._settings.expand(setting.value) if isinstance(setting.value, str) else setting.value
        is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
        if is_url or is_variable:
            self._set(setting.path, _without_secrets(value) if is_url else setting.text, file)
        elif (raw := _nested(setting.path, setting.value)) == redaction.SettingsRedactor({}, ("api-version",)).table(
            raw
        ):
            self._set(setting.path, setting.value, file)

    def _add_keys(self, endpoint: Endpoint) -> str:
        """Return the variable that holds the key in a task, if there is a key."""
        assert endpoint.target is not None
        target, settings = endpoint.target, self._settings
        provider = endpoint.provider
        referenced = (
            effective_settings.referenced_variable(one.text) for one in map(settings.get, provider.key_settings) if one
        )
        names = [*filter(None, (*referenced, *provider_keys.variables(provider, settings), provider.key_variable))]
        found = [name for name in names if settings.get(f"env.{name}")]
        managed = self._policy.credentials
        if not endpoint.tls or not names:
            self._put(("network", "allow"), [target.as_allowed if target.port != 80 else str(target)])
            if names and not found:
                self.notes.append(f"If it needs a key, export {names[0]} and run this again for other lines.")
            for name in found:
                self._put(("env", "pass"), [name])
                self.notes.append(f"The proxy adds a key only over TLS, so the task can read {name}.")
            for name in (name for name in self._policy.agent.keys if name in managed):
                # With no key left the task must still start, and a login must not take the key's place.
                is_login = all(text.startswith("login:") for text in managed[name].sources)
                if name in found or is_login or name == self._policy.agent.keys[0]:
                    self._put(("credentials", name, "required"), False)
                if name in found or is_login:
                    self._put(("credentials", name, "source"), [])
        else:
            found = found or names[:1]
            for name in found:
                self._put(("credentials", name, "hosts"), [target.host if target.port == 443 else str(target)])
                if name not in managed:
                    self._put(("credentials", name, "source"), f"env:{name}")
                    self._put(("agent", "keys"), [name])
        for name in found:
            if not (given := settings.get(f"env.{name}")) or (given.origin, given.written) != (ENVIRONMENT, name):
                self.notes.append(f"Export its key as {name}.")
        if target.host != LOCALHOST and not is_address(target.host) and not endpoint.is_at(endpoint.provider.hosts):
            self._put(("network", "resolve", str(target)), str(target))  # a company's gateway has a private address
        return found[0] if found else ""

    def _set(self, path: tuple[str, ...], value: Any, file: str) -> None:
        if path[0] == "env":
            self._put(("env", "set", path[1]), value)
        elif file:
            self._files[file] = config_formats.merge(self._files.get(file, {}), _nested(path, value))

    def _put(self, path: tuple[str, ...], value: Any) -> None:
        self._values = _merged(self._values, _nested(path, value))

    def lines(self) -> list[str]:
        lines = list(_dotted((), self._values))
        for path, document in self._files.items():
            text = config_formats.render(path, document)
            quoted = tomlkit.string(text).as_string() if "'''" in text else f"'''\n{text}'''"
            lines += f"agent.override.{tomlkit.key(path).as_string()} = {quoted}".split("\n")
        return lines


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def _nested(path: tuple[str, ...], value: Any) -> Table:
    return {path[0]: _nested(path[1:], value) if path[1:] else value}


def _merged(below: Table, above: Table) -> Table:
    merged = dict(below)
    for name, value in above.items():
        if isinstance(value, dict):
            merged[name] = _merged(below.get(name, {}), value)
        elif isinstance(value, list):
            merged[name] = [*below.get(name, ()), *(item for item in value if item not in below.get(name, ()))]
        else:
            merged[name] = value
    return merged


def _dotted(path: tuple[str, ...], table: Table) -> Iterator[str]:
    """Write dotted keys, which can stand at the top of a file whatever follows."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _dotted((*path, name), value)
        else:
            yield f"{tomlkit.key([*path, name]).as_string()} = {tomlkit.item(value).as_string()}"
