"""An agent's effective settings: its variables, files and options, laid over each other in the agent's own order."""

import configparser
import contextlib
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from agentguard.agents import config_formats
from agentguard.agents.options import Parser
from agentguard.policy.agent import SETTINGS_FORMATS, Agent

ENVIRONMENT = "the environment"
COMMAND_LINE = "the command line"

# From a path, which may start with ~ or have a * in its last name, to the files that it stands for and their content.
Files = Callable[[str], Iterable[tuple[str, bytes]]]

_FIELD = re.compile(r"\$\{([^${}]*?)(%%/\*)?(?::-([^${}]*))?\}")
_REFERENCE = re.compile(r"\{env:(\w+)\}|\$\{(\w+)(?::-([^}]*))?\}")
_DOTENV_LINE = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*[=:][ \t]*(?:"([^"]*)"|'([^']*)'|(.*?)(?:[ \t]+\#.*)?[ \t\r]*$)""",
    re.MULTILINE,
)


class AgentSetting(NamedTuple):
    """One setting's value, and where it was set."""

    path: tuple[str, ...]
    value: Any
    origin: str  # a file, ENVIRONMENT or COMMAND_LINE
    written: str  # its name there

    @property
    def text(self) -> str:
        return str(self.value).lower() if isinstance(self.value, bool) else str(self.value).strip()


class EffectiveSettings:
    """An agent's settings by dotted name, merged from the sources that its profile lists."""

    def __init__(
        self, agent: Agent, env: Mapping[str, str], words: Sequence[str], files: Files, *, repo: str, cwd: str
    ) -> None:
        """Read and merge the sources. `words` are the agent's arguments."""
        self._agent, self._files, self._repo, self._cwd = agent, files, repo, cwd
        self._read: dict[str, list[AgentSetting]] = {}
        self._given = {
            "env": list(self._flatten(("env",), dict(env), ENVIRONMENT)),
            "args": [
                setting
                for one in Parser(agent).parse(words)
                if one.option
                for setting in self._flatten((one.option,), one.values[-1] if one.values else True, COMMAND_LINE)
            ],
        }
        self._values = _by_name([*self._given["env"], *self._given["args"]])
        # A setting in one source may name another source, so the second pass finds what the first could not.
        for _ in range(2):
            self._values = _by_name([setting for source in agent.sources for setting in self._source(source)])

    def get(self, name: str) -> AgentSetting | None:
        """Return a setting, unless it is unset or empty. Its name may be a template."""
        found = self._values.get(self.fill(name) or "")
        return found if found and found.text else None

    def under(self, name: str) -> list[AgentSetting]:
        """Return a setting, or all those in the table of that name. A final `*` stands for the rest of a name."""
        prefix = f"{self.fill(name)}.".removesuffix("*." if name.endswith("*") else "")
        return [one for key, one in self._values.items() if f"{key}.".startswith(prefix)]

    def path(self, name: str) -> tuple[str, ...] | None:
        """Return the keys of a dotted name that is a template. A value that is put in may have dots of its own."""
        keys = [self.fill(part) or "" for part in re.findall(r"(?:\$\{[^}]*\}|[^.])+", name)]
        return tuple(keys) if all(keys) else None

    def fill(self, template: str, used: list[AgentSetting] | None = None, **more: str) -> str | None:
        """Put values into a template, from the inside out, and add their settings to `used`."""
        while field := _FIELD.search(template):
            setting = self._values.get(field[1])
            if not (text := more.get(field[1]) or (setting.text if setting else "") or field[3]):
                return None
            if setting and setting.text and used is not None:
                used.append(setting)
            text = text.partition("/")[0] if field[2] else text
            # A value is not a template. No NUL can be in one that an agent would accept.
            escaped = text.replace("$", "\0d").replace("{", "\0o").replace("}", "\0c")
            template = template[: field.start()] + escaped + template[field.end() :]
        return template.replace("\0d", "$").replace("\0o", "{").replace("\0c", "}")

    def expand(self, text: str) -> str:
        """Replace the references to variables that agents allow in a value: `{env:NAME}` and `${NAME}`."""

        def value(reference: re.Match[str]) -> str:
            found = self._values.get(f"env.{reference[1] or reference[2]}")
            return (found.text if found else "") or reference[3] or ""

        return _REFERENCE.sub(value, text)

    def _source(self, source: str) -> list[AgentSetting]:
        if source in self._given:
            return self._given[source]
        kind, _, template = source.partition(":")
        if not (place := self.fill(template, repo=self._repo, cwd=self._cwd)):
            return []
        if kind == "table":
            depth = len(place.split("."))
            return [one._replace(path=one.path[depth:]) for one in self.under(place)]
        if (key := f"{kind}:{place}") not in self._read:
            self._read[key] = [
                setting
                for origin, content in self._contents(place, template)
                for setting in self._flatten((), _document(kind, content), origin)
            ]
        return self._read[key]

    def _contents(self, place: str, template: str) -> Iterator[tuple[str, bytes]]:
        if place.startswith("{"):  # the document itself, where a file's name could be
            used: list[AgentSetting] = []
            self.fill(template, used)
            yield used[0].origin if used else template, os.fsencode(place)
        elif place.startswith(".../"):  # in the working directory and each one above it, the nearest last
            names = self._cwd.rstrip("/").split("/")
            for depth in range(1, len(names) + 1):
                yield from self._files("/".join([*names[:depth], place[4:]]))
        else:
            yield from self._files(place if place.startswith("~/") else os.path.join(self._cwd, place))

    def _flatten(self, path: tuple[str, ...], value: Any, origin: str, written: str = "") -> Iterator[AgentSetting]:
        name = ".".join(path)
        if not written and (alias := self._agent.aliases.get(name)):
            yield from self._aliased(alias, value, origin, name)
        elif value and isinstance(value, dict):  # an empty table is a value, such as a model with no options
            for key, item in value.items():
                yield from self._flatten((*path, str(key)), item, origin, written)
        elif value and isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
            yield from self._flatten(path, {item["name"]: item for item in value}, origin, written)
        elif path and value is not None:
            yield AgentSetting(path, value, origin, written or name.removeprefix("env."))

    def _aliased(self, alias: str, value: Any, origin: str, written: str) -> Iterator[AgentSetting]:
        """Yield the settings that an alias sets. If it ends in `*`, `NAME=VALUE` puts NAME in place of the `*`."""
        if not alias.endswith("*"):
            yield from self._flatten(tuple(alias.split(".")), value, origin, written)
            return
        for assignment in value if isinstance(value, list) else [value]:
            name, _, text = (part.strip() for part in str(assignment).partition("="))
            yield from self._flatten(tuple((alias[:-1] + name).split(".")), _toml_value(text), origin)


def referenced_variable(text: str) -> str | None:
    """Return the variable's name if the text is just a reference to one."""
    reference = _REFERENCE.fullmatch(text)
    return reference[1] or reference[2] if reference else None


def _by_name(settings: Iterable[AgentSetting]) -> dict[str, AgentSetting]:
    return {".".join(one.path): one for one in settings}


def _toml_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text.strip("\"'")


def _aws_regions(content: bytes) -> config_formats.Table:
    """Return the region of each profile in an AWS config file."""
    parser = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        parser.read_string(content.decode("utf-8-sig", "replace"))
    return {name.removeprefix("profile").strip(): {"region": parser[name].get("region")} for name in parser.sections()}


def _document(kind: str, content: bytes) -> config_formats.Table:
    """Parse a settings file. A malformed one sets nothing, as it does for the agent."""
    if kind == "dotenv":
        lines = _DOTENV_LINE.findall(content.decode("utf-8-sig", "replace"))
        return {"env": {name: "".join(spellings) for name, *spellings in lines}}
    if kind == "aws":
        return {"aws": _aws_regions(content)}
    with contextlib.suppress(config_formats.SettingsFormatError):
        if f".{kind}" in SETTINGS_FORMATS:
            return config_formats.parse(f"settings.{kind}", content)
    return {}
