"""Finds the keys that an agent's settings give for a provider. Nothing here does I/O."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from agentguard.agents import effective_settings, redaction
from agentguard.agents.effective_settings import AgentSetting, EffectiveSettings
from agentguard.policy.providers import Provider

_VARIABLE = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_FILE_REFERENCE = re.compile(r"\{file:([^}]+)\}")
_BETWEEN_HEADERS = re.compile(r"(\s*\n\s*|,(?=\s*[\w-]+:))")


class ProviderKey(NamedTuple):
    """A key, and where the bare agent would get it."""

    variable: str  # for its placeholder
    source: str  # as a credential's; empty if there is a `value`
    setting: AgentSetting
    value: str = ""
    header: str | None = None

    def __repr__(self) -> str:
        return f"<ProviderKey {self.variable}>"


class ExtraHeaders(NamedTuple):
    """A setting with headers. Its `parts` are texts and the keys between them."""

    setting: AgentSetting
    parts: list[str | ProviderKey]


def variables(provider: Provider, settings: EffectiveSettings) -> list[str]:
    """Return the variables that may hold the key. A setting that should name one may hold the key itself."""
    filled = (settings.fill(template) or "" for template in provider.keys)
    return [text for text in filled if _VARIABLE.fullmatch(text) and (text.isupper() or settings.get(f"env.{text}"))]


def find(provider: Provider, settings: EffectiveSettings) -> list[ProviderKey]:
    names = variables(provider, settings)
    own = provider.key_variable or next(iter(names), "GATEWAY_API_KEY")
    for setting in filter(None, map(settings.get, provider.key_settings)):
        if file := _FILE_REFERENCE.fullmatch(setting.text):
            path = file[1] if file[1].startswith("~/") else os.path.join(os.path.dirname(setting.origin), file[1])
            return [ProviderKey(own, f"file:{path}", setting)]
        if value := settings.expand(setting.text):
            return [ProviderKey(own, "", setting, value)]
    if found := [(name, one) for name in names if (one := settings.get(f"env.{name}"))]:
        return [ProviderKey(name, "", setting, setting.text) for name, setting in found]
    if provider.key_command and (program := settings.get(provider.key_command[0])):
        return [ProviderKey(own, f"command:{_command(program, provider, settings)}", program)]
    stored = settings.get(provider.stored_key)
    return [ProviderKey(own, "", stored, stored.text)] if stored else []


def _command(program: AgentSetting, provider: Provider, settings: EffectiveSettings) -> str:
    if len(provider.key_command) == 1:
        return program.text
    arguments, cwd, *_ = (*map(settings.get, provider.key_command[1:]), None)
    words = arguments.value if arguments and isinstance(arguments.value, list) else []
    start = f"cd {_quoted(cwd.text)} && " if cwd else ""
    return f"{start}exec {_quoted(program.text)} {shlex.join(map(str, words))}"


def _quoted(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def extra_headers(provider: Provider, settings: EffectiveSettings) -> Iterator[ExtraHeaders]:
    for setting in (one for name in provider.headers for one in settings.under(name) if isinstance(one.value, str)):
        if setting.path[0] != "env":
            yield ExtraHeaders(setting, _header(setting.path[-1], settings.expand(setting.text), setting))
            continue
        parts: list[str | ProviderKey] = []
        for name, colon, value in (entry.partition(":") for entry in _BETWEEN_HEADERS.split(setting.text)):
            parts += [f"{name}: ", *_header(name.strip(), value.strip(), setting)] if colon else [name]
        yield ExtraHeaders(setting, parts)
    for naming in (one for name in provider.header_variables for one in settings.under(name)):
        if variable := settings.get(f"env.{naming.text}"):
            yield ExtraHeaders(variable, _header(naming.path[-1], variable.text, variable))


def _header(name: str, value: str, setting: AgentSetting) -> list[str | ProviderKey]:
    """Make a key of a header's value if it looks like one. Any other would be replaced in the model's replies too."""
    if not value or not (may_be_secret(name, value) or effective_settings.referenced_variable(setting.text)):
        return [value]
    scheme = value[:7] if value.lower().startswith("bearer ") else ""
    variable = "HEADER_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    return [scheme, ProviderKey(variable, "", setting, value[len(scheme) :].strip(), name)]


def may_be_secret(name: str, value: object) -> bool:
    """Tell whether a setting would be redacted in a copy of the user's file."""
    return redaction.SettingsRedactor({}, ()).table({name: value}) != {name: value}
