"""Builds an agent's HOME for a task's first start: the user's own files, with the profile's merged over them."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from agentguard import paths
from agentguard.agents import config_formats, redaction, user_config
from agentguard.credentials.secrets import Secret, redact
from agentguard.errors import AgentGuardError
from agentguard.policy.agent import Agent
from agentguard.protocol.left_out import LeftOut

_FIELD = re.compile(r"\$\{([^}]*)\}")
_MAX_NAMED = 8  # in one notice


@dataclass
class Seed:
    """The initial files of an agent's HOME, and the host paths that they need."""

    files: dict[str, str] = field(default_factory=dict)  # by path in HOME; `os.fsdecode` of the content
    executable: list[str] = field(default_factory=list)  # which of the files are executable
    programs: list[str] = field(default_factory=list)  # host programs that the files name, to be mounted
    needed: dict[str, str] = field(default_factory=dict)  # other host paths that they name, and for which server
    notices: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def seed(agent: Agent, env: Mapping[str, str], secrets: Mapping[str, Secret], *, repo: str, cwd: str) -> Seed:
    """Compute the initial HOME. `env` is the caller's. Blocks on the disk, and changes nothing."""
    places = {"repo": repo, "cwd": cwd}
    result = Seed(_templates(agent, secrets, places))
    if agent.copy:
        _add_personal(result, agent, env, secrets, places)
    return result


def _templates(agent: Agent, secrets: Mapping[str, Secret], places: Mapping[str, str]) -> dict[str, str]:
    """Fill in the profile's templates, escaping each value for a JSON or TOML string."""
    values = dict(places)
    for name, secret in secrets.items():
        values |= {name: secret.placeholder, f"last20:{name}": secret.placeholder[-20:]}

    def fill(field: re.Match[str]) -> str:
        return json.dumps(values[field[1]], ensure_ascii=False)[1:-1] if field[1] in values else field[0]

    def filled(templates: Mapping[str, str]) -> dict[str, str]:
        return {path: redact(_FIELD.sub(fill, text), secrets.values()) for path, text in templates.items()}

    def merge(templates: Mapping[str, str]) -> None:
        for path, text in filled(templates).items():
            both = config_formats.merge(_parsed(path, files.get(path, "")), _parsed(path, text))
            files[path] = config_formats.render(path, both)

    files = filled(agent.home)
    for name, secret in secrets.items():
        merge(agent.home_with.get(name, {}))
        files |= secret.source.home(secret.placeholder) if secret.source else {}
    merge(agent.override)
    return files


def _parsed(path: str, template: str) -> config_formats.Table:
    try:
        return config_formats.parse(path, os.fsencode(template))
    except config_formats.SettingsFormatError as error:
        raise AgentGuardError(f'the profile\'s "{path}" cannot be merged: {error}.', "Correct the profile.") from None


def _add_personal(
    result: Seed, agent: Agent, env: Mapping[str, str], secrets: Mapping[str, Secret], places: Mapping[str, str]
) -> None:
    found = user_config.collect(agent, env)
    left_out = found.left_out
    servers: list[tuple[str, object]] = []
    for path, content in found.files.items():
        cleaner = redaction.SettingsRedactor(secrets, agent.harmless)
        if rules := agent.settings_of(path):
            try:
                document = config_formats.select(config_formats.parse(path, content), rules, places, cleaner.left_out)
                document = cleaner.table(document)
                servers += config_formats.servers(document, rules, places)
                document = config_formats.merge(document, _parsed(path, result.files.get(path, "")))
                result.files[path] = config_formats.render(path, document)
            except config_formats.SettingsFormatError as error:
                left_out.setdefault(str(error), []).append(f"~/{path}")
                continue
            if cleaner.left_out:
                names = _some(cleaner.left_out)
                result.notices.append(f"Left out of ~/{path}, as maybe secret or of no use inside: {names}.")
        elif path not in result.files:
            result.files[path] = cleaner.prose(os.fsdecode(content))
            if cleaner.left_out:
                result.notices.append(f"Left out of ~/{path}: what looks like a key or a token.")
            if path in found.executable:
                result.executable.append(path)
    result.notices += (f"Not copied, as {reason}: {_some(names)}." for reason, names in left_out.items())
    for name, server in servers:
        _add_server(result, name, server, env)


def _add_server(result: Seed, name: str, server: object, env: Mapping[str, str]) -> None:
    home = paths.home(env)
    for index, word in enumerate(config_formats.command_line(server)):
        path = paths.expand(word.replace("${HOME}", "~").replace("$HOME", "~"), env)
        if not os.path.isabs(path) or not os.path.exists(path) or os.path.relpath(path, home) in result.files:
            continue
        if index == 0:
            result.programs.append(path)
        else:
            result.needed[path] = name


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
