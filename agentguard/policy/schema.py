"""Every key that a policy file may hold, with its type and the check on its value."""

from collections.abc import Callable
from typing import Literal

from msgspec import field

from agentguard.policy import agent, values
from agentguard.policy.agent import Agent
from agentguard.policy.hosts import HostPattern, parse_target
from agentguard.policy.values import Section

FORMAT = 1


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


def _credential_host(text: str) -> None:
    if HostPattern.parse(text).host == "*":
        raise ValueError("name the hosts that may receive this credential")


def _source(text: str) -> None:
    kind, _, rest = text.partition(":")
    if kind not in ("env", "file"):
        raise ValueError("write env:VARIABLE or file:PATH")
    (values.variable if kind == "env" else values.host_path)(rest)


# A check raises ValueError. `*` stands for any key of a table; a final `<key>` checks the keys.
CHECKS: dict[str, Callable[[str], object]] = {
    "filesystem.read": values.host_path,
    "filesystem.carry": values.tree_pattern,
    "filesystem.protect": values.tree_pattern,
    "env.pass": values.variable_pattern,
    "env.set.<key>": values.variable,
    "network.allow": HostPattern.parse,
    "network.deny": HostPattern.parse,
    "network.quiet": HostPattern.parse,
    "network.extra_ca": values.host_path,
    "network.resolve.<key>": parse_target,
    "network.resolve.*": parse_target,
    "credentials.<key>": values.variable,
    "credentials.*.hosts": _credential_host,
    "credentials.*.source": _source,
    "limits.timeout": values.seconds,
    **agent.CHECKS,
}

# Lists add up across layers, except these, where the later layer's list stands alone.
REPLACED = frozenset({"credentials.*.hosts", "credentials.*.source", *agent.REPLACED})
# Here an empty list switches off what the earlier layers named.
CLEARABLE = frozenset({"filesystem.carry", *agent.CLEARABLE})
# The file's value is never repeated in an error here: a mistaken user puts the secret itself there.
NEVER_QUOTED = frozenset({"credentials.*.source", "env.set.*"})
