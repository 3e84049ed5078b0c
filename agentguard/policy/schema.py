"""Every key that a policy file may hold, with its type and the check on its value."""

import re
from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field

from agentguard.policy.hosts import HostPattern, parse_target

FORMAT = 1


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Filesystem(Section, frozen=True):
    read: tuple[str, ...] = ()
    carry: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()


class Env(Section, frozen=True):
    passed: tuple[str, ...] = field(default=(), name="pass")
    set: dict[str, str] = field(default_factory=dict)


class Network(Section, frozen=True):
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    quiet: tuple[str, ...] = ()
    unknown: Literal["ask", "deny"] = "ask"
    extra_ca: tuple[str, ...] = ()
    resolve: dict[str, str] = field(default_factory=dict)


class Credential(Section, frozen=True):
    hosts: tuple[str, ...] = ()
    source: str | tuple[str, ...] = ()
    required: bool = False

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source


class Limits(Section, frozen=True):
    timeout: str | None = None


class Agent(Section, frozen=True):
    command: str | None = None
    args: tuple[tuple[str, ...], ...] = ()
    exclude: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    unattended: tuple[str, ...] = ()
    resume_unattended: tuple[str, ...] = ()
    home: dict[str, str] = field(default_factory=dict)


class Policy(Section, frozen=True):
    version: Literal[1] = 1
    backend: Literal["jail"] = "jail"
    setup: str | None = None
    filesystem: Filesystem = Filesystem()
    env: Env = field(default_factory=Env)
    network: Network = field(default_factory=Network)
    credentials: dict[str, Credential] = field(default_factory=dict)
    limits: Limits = Limits()
    agent: Agent = field(default_factory=Agent)


def seconds(duration: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd]?)", duration)
    if not match or not float(match[1]):
        raise ValueError("write a duration such as 90s, 10m or 2h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _host_path(text: str) -> None:
    if not (text.startswith(("/", "~/")) or text == "~"):
        raise ValueError("start it with / or ~/")


def _relative_path(text: str) -> None:
    if {"", ".", ".."} & set(text.split("/")):
        raise ValueError("write a relative path without . or .. in it")


def _tree_pattern(text: str) -> None:
    _relative_path(text.strip("/"))
    if re.search(r"(?<!\\)[\[{]|^!", text):
        raise ValueError(
            "only *, ** and ? are wildcards; list each form, or put a backslash before a literal [, { or !"
        )


def _variable(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError("a variable's name has letters, digits and underscores")


def _variable_pattern(text: str) -> None:
    _variable(text.removesuffix("*"))


def _credential_host(text: str) -> None:
    if HostPattern.parse(text).host == "*":
        raise ValueError("name the hosts that may receive this credential")


def _source(text: str) -> None:
    kind, _, rest = text.partition(":")
    if kind not in ("env", "file"):
        raise ValueError("write env:VARIABLE or file:PATH")
    (_variable if kind == "env" else _host_path)(rest)


# A check raises ValueError. `*` stands for any key of a table; a final `<key>` checks the keys.
CHECKS: dict[str, Callable[[str], object]] = {
    "filesystem.read": _host_path,
    "filesystem.carry": _tree_pattern,
    "filesystem.protect": _tree_pattern,
    "env.pass": _variable_pattern,
    "env.set.<key>": _variable,
    "network.allow": HostPattern.parse,
    "network.deny": HostPattern.parse,
    "network.quiet": HostPattern.parse,
    "network.extra_ca": _host_path,
    "network.resolve.<key>": parse_target,
    "network.resolve.*": parse_target,
    "credentials.<key>": _variable,
    "credentials.*.hosts": _credential_host,
    "credentials.*.source": _source,
    "limits.timeout": seconds,
    "agent.home.<key>": _relative_path,
}

# Lists add up across layers, except these, where the later layer's list stands alone.
REPLACED = frozenset(
    {"credentials.*.hosts", "credentials.*.source", "agent.args", "agent.resume", "agent.resume_unattended"}
)
# Here an empty list switches off what the earlier layers named.
CLEARABLE = frozenset({"filesystem.carry"})
# The file's value is never repeated in an error here: a mistaken user puts the secret itself there.
NEVER_QUOTED = frozenset({"credentials.*.source", "env.set.*"})
