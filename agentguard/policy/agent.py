"""The `[agent]` section of a profile."""

import re
from collections.abc import Callable

from msgspec import field

from agentguard.policy import values
from agentguard.policy.values import Section

SETTINGS_FORMATS = {".json": "JSON", ".jsonc": "JSON", ".toml": "TOML", ".yml": "YAML", ".yaml": "YAML"}


class Settings(Section, frozen=True):
    """What is taken of one settings file. Each is a dotted key, in which `*` stands for any name."""

    keep: tuple[str, ...] = ()  # if there are any, nothing else is
    drop: tuple[str, ...] = ()
    private: tuple[str, ...] = ()  # records of the user's other work, dropped without a notice
    servers: tuple[str, ...] = ()  # tables of MCP servers


class Agent(Section, frozen=True):
    command: str | None = None
    keys: tuple[str, ...] = ()  # credentials of which any one is enough, so that none is missed aloud
    args: tuple[tuple[str, ...], ...] = ()
    unless: dict[str, tuple[str, ...]] = field(default_factory=dict)  # options that clash with a group of `args`
    exclude: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    unattended: tuple[str, ...] = ()
    resume_unattended: tuple[str, ...] = ()
    repeat: tuple[str, ...] = ()  # options with a value, which a resume is given again
    home: dict[str, str] = field(default_factory=dict)
    home_with: dict[str, dict[str, str]] = field(default_factory=dict)  # by credential: merged over `home`
    copy: tuple[str, ...] = ()
    moved: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Settings] = field(default_factory=dict)
    harmless: tuple[str, ...] = ()  # variables whose values in settings are no secret


def _settings_file(text: str) -> None:
    values.relative_path(text)
    if not text.endswith(tuple(SETTINGS_FORMATS)):
        raise ValueError(f"name a file that ends in one of {', '.join(SETTINGS_FORMATS)}")


def _moved(text: str) -> None:
    if not re.fullmatch(r"\$[A-Za-z_]\w*(/.+)?", text):
        raise ValueError("write $VARIABLE or $VARIABLE/PATH")


CHECKS: dict[str, Callable[[str], object]] = {
    "agent.keys": values.variable,
    "agent.home.<key>": values.relative_path,
    "agent.home_with.<key>": values.variable,
    "agent.home_with.*.<key>": _settings_file,
    "agent.copy": values.relative_path,
    "agent.moved.<key>": values.relative_path,
    "agent.moved.*": _moved,
    "agent.settings.<key>": _settings_file,
    "agent.harmless": values.variable_pattern,
}

REPLACED = frozenset({"agent.args", "agent.resume", "agent.resume_unattended"})
CLEARABLE = frozenset({"agent.copy", "agent.keys"})
