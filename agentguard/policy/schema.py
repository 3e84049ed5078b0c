"""Every key that a policy file may hold, with its type and the check on its value."""

import ipaddress
import re
from collections.abc import Callable
from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from agentguard.policy import agent, clouds, globs, ssh, values
from agentguard.policy.agent import Agent
from agentguard.policy.hosts import HostPattern, parse_ports, parse_target
from agentguard.policy.values import Section

FORMAT = 1

Action = Literal["allow", "ask", "deny"]
Backend = Literal["jail", "gvisor", "microvm"]
ACTIONS: tuple[str, ...] = get_args(Action)  # each stricter than the one before
BACKENDS: tuple[str, ...] = get_args(Backend)  # each a stronger boundary than the one before
SOURCE_KINDS = ("env", "file", "keyring", "command", "login", "aws", "google")


class FilesystemPolicy(Section, frozen=True):
    """The `[filesystem]` section."""

    read: tuple[str, ...] = ()
    carry: tuple[str, ...] = ()
    environments: bool = True
    caches: bool = True
    protect: tuple[str, ...] = ()
    protect_host_setup: bool = True
    hold_unfiltered: bool = True
    live_branch: bool = True
    dotenv: Literal["none", "redacted"] = "none"
    keep: bool = True


class GitPolicy(Section, frozen=True):
    """The `[git]` section."""

    hooks: bool = True
    filters: bool = True
    sparse: bool = True


class EnvPolicy(Section, frozen=True):
    """The `[env]` section."""

    passed: tuple[str, ...] = field(default=(), name="pass")
    set: dict[str, str] = field(default_factory=dict)


class RequestRule(Section, frozen=True, kw_only=True, omit_defaults=True):
    """An entry of `network.rules`."""

    host: str
    methods: tuple[str, ...] = ()
    path: str = "/**"
    graphql_query: bool = False
    action: Action


class PushRule(Section, frozen=True, kw_only=True, omit_defaults=True):
    """An entry of `network.push`."""

    repository: str
    refs: tuple[str, ...] = ()
    force: bool = False
    action: Action


class NetworkPolicy(Section, frozen=True):
    """The `[network]` section."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    quiet: tuple[str, ...] = ()
    quiet_requests: tuple[str, ...] = ()  # each HOST/PATH
    unknown: Literal["ask", "deny"] = "ask"
    extra_ca: tuple[str, ...] = ()
    resolve: dict[str, str] = field(default_factory=dict)
    presets: tuple[Literal["packages", "github"], ...] = ()
    rules: tuple[RequestRule, ...] = ()
    push: tuple[PushRule, ...] = ()
    publish: tuple[str, ...] = ()
    proxy: str | None = None
    proxy_password: str | None = None
    no_proxy: tuple[str, ...] = ()
    http2: bool = True
    public_ranges: tuple[str, ...] = ()
    ssh: tuple[str, ...] = ()
    ssh_remotes: bool = True


class Credential(Section, frozen=True):
    """A `[credentials.NAME]` section."""

    hosts: tuple[str, ...] = ()
    source: str | tuple[str, ...] = ()
    required: bool | None = None  # one of `agent.keys` is required, unless this is false
    header: str | None = None
    parameter: str | None = None
    other_keys: bool = False
    issued_keys: bool = True
    only: tuple[str, ...] = ()  # each HOST/PATH; if there are any, it goes with no other request
    guarded_hosts: tuple[str, ...] = ()  # others that would accept a secret which the task holds itself
    plain_http: bool = False  # it is sent without TLS too, to a port that `hosts` names

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source

    @property
    def signs(self) -> bool:
        """Tell whether requests are signed with it, by AWS Signature Version 4."""
        return any(text.removeprefix("agent:").startswith("aws:") for text in self.sources)

    @property
    def is_google(self) -> bool:
        return any(text.removeprefix("agent:").startswith("google:") for text in self.sources)

    def guards(self, host: str) -> bool:
        return any(HostPattern.parse(text).covers(host) for text in self.guarded_hosts)


class ApprovalsPolicy(Section, frozen=True):
    """The `[approvals]` section."""

    timeout: str = "60s"
    notify: bool = True
    notify_activity: bool = True  # when an agent asks a question, or finishes its turn


class LimitsPolicy(Section, frozen=True):
    """The `[limits]` section."""

    timeout: str | None = None
    memory: str = "75%"
    cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    pids: Annotated[int, Meta(ge=1, le=4_000_000)] = 8192
    open_files: Annotated[int, Meta(ge=16, le=2**30)] = 65536
    disk: str = "100G"
    output: str = "64M"
    budget: Annotated[float, Meta(ge=0.000001, le=1_000_000)] | None = None  # dollars


class Price(Section, frozen=True, kw_only=True, omit_defaults=True):
    """An entry of `prices`, in dollars for a million tokens."""

    model: str  # with the wildcards * and ?
    input: Annotated[float, Meta(ge=0, le=1_000_000)]
    output: Annotated[float, Meta(ge=0, le=1_000_000)]
    cache_read: Annotated[float, Meta(ge=0, le=1_000_000)] | None = None  # else as `input`
    cache_write: Annotated[float, Meta(ge=0, le=1_000_000)] | None = None


class CommandsPolicy(Section, frozen=True):
    """The `[commands]` section."""

    record: bool = True
    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    unknown: Action = "allow"


class CheckpointsPolicy(Section, frozen=True):
    """The `[checkpoints]` section."""

    auto: bool = True
    keep: Annotated[int, Meta(ge=4, le=1000)] = 50
    disk: str = "1G"


class AuditPolicy(Section, frozen=True):
    """The `[audit]` section."""

    copy: Literal["none", "journald", "syslog"] = "none"
    socket: str | None = None


class TerminalPolicy(Section, frozen=True):
    """The `[terminal]` section."""

    clipboard: bool = False


class MicrovmPolicy(Section, frozen=True):
    """The `[microvm]` section."""

    image: str = "default"
    vmm: Literal["auto", "firecracker", "qemu"] = "auto"
    emulate: bool = False
    pool: Annotated[int, Meta(ge=0, le=16)] = 1
    pool_ttl: str = "10m"


class Policy(Section, frozen=True):
    """A task's whole policy, merged from its layers."""

    version: Literal[1] = 1
    backend: Backend = "jail"
    fixed: tuple[str, ...] = ()
    setup: str | None = None
    check: str | None = None
    pr_branch: str | None = None
    prices: tuple[Price, ...] = ()
    filesystem: FilesystemPolicy = FilesystemPolicy()
    git: GitPolicy = GitPolicy()
    env: EnvPolicy = field(default_factory=EnvPolicy)
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    credentials: dict[str, Credential] = field(default_factory=dict)
    approvals: ApprovalsPolicy = ApprovalsPolicy()
    limits: LimitsPolicy = LimitsPolicy()
    commands: CommandsPolicy = CommandsPolicy()
    checkpoints: CheckpointsPolicy = CheckpointsPolicy()
    audit: AuditPolicy = AuditPolicy()
    terminal: TerminalPolicy = TerminalPolicy()
    microvm: MicrovmPolicy = MicrovmPolicy()
    agent: Agent = field(default_factory=Agent)


def _credential_host(text: str) -> None:
    if HostPattern.parse(text).host == "*":
        raise ValueError("name the hosts that may receive this credential")


def _source(text: str) -> None:
    kind, _, rest = text.partition(":")
    if kind not in SOURCE_KINDS or not rest.strip():
        raise ValueError("write env:VARIABLE, file:PATH, keyring:NAME or command:COMMAND")
    if kind in ("env", "file"):
        (values.variable if kind == "env" else values.host_path)(rest)
    if kind in ("aws", "google"):
        (clouds.AwsSource.parse if kind == "aws" else clouds.google_scopes)(rest)


def _header(text: str) -> None:
    framing = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", text) or text.lower() in framing:
        raise ValueError("name the header that carries the key, as in X-Service-Token")


def _parameter(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_.$-]+", text):
        raise ValueError("name the query parameter that carries the key, as in api_key")


def _address_range(text: str) -> None:
    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError("write an address or a range of them, as in 198.18.0.0/15") from None


def _method(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z_-]*", text):
        raise ValueError("write a method such as GET; leave `methods` out to mean all of them")


def _url_path(text: str) -> None:
    if not text.startswith("/") or re.search(r"[?#]|/\.\.?(/|$)|//", text):
        raise ValueError("write a path that starts with /, without a query, // or ..")
    globs.check(text)


def _repository(text: str) -> None:
    host, _, path = text.partition("/")
    if not path or "://" in text:
        raise ValueError("write HOST/PATH, as in github.com/me/project or github.com/me/*")
    HostPattern.parse(host)
    globs.check(path)


def _place(text: str) -> None:
    host, slash, path = text.partition("/")
    if not slash or "://" in text:
        raise ValueError("write HOST/PATH, as in api.example.com/v1/**")
    HostPattern.parse(host)
    _url_path(slash + path)


def _ref(text: str) -> None:
    if not text.startswith("refs/"):
        raise ValueError("write the whole name, as in refs/heads/main or refs/heads/agentguard/**")
    globs.check(text)


def _proxy(text: str) -> None:
    if not (match := re.fullmatch(r"|https?://(?:([^/]*)@)?([^/@]+)/?", text)):
        raise ValueError('write http://HOST:PORT or https://HOST:PORT, or "" for no proxy')
    if ":" in (match[1] or ""):
        raise ValueError('take the password out, and name its source: network.proxy_password = "keyring:proxy"')
    if text:
        parse_target(match[2], 80)


def image_name(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", text):
        raise ValueError("an image's name has up to 64 letters, digits, dots, dashes and underscores")


def _memory(text: str) -> None:
    if values.share(text, 1 << 40) < 16 << 20:
        raise ValueError("allow at least 16M, which a shell needs")


def _command(text: str) -> None:
    if not text or text != text.strip():
        raise ValueError("write a program's name and its arguments, as in terraform apply*")


def _fixable(text: str) -> None:
    section, _, name = text.partition(".")
    kinds: dict[str, type[Section]] = {"filesystem": FilesystemPolicy, "network": NetworkPolicy, "limits": LimitsPolicy}
    if text not in ("backend", "setup") and (section not in kinds or name not in kinds[section].__struct_fields__):
        raise ValueError("name backend, setup, or a key of filesystem, network or limits")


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
    "network.quiet_requests": _place,
    "network.extra_ca": values.host_path,
    "network.resolve.<key>": parse_target,
    "network.resolve.*": parse_target,
    "network.rules.host": HostPattern.parse,
    "network.rules.methods": _method,
    "network.rules.path": _url_path,
    "network.push.repository": _repository,
    "network.push.refs": _ref,
    "network.public_ranges": _address_range,
    "network.ssh": ssh.check_pattern,
    "network.publish": parse_ports,
    "network.proxy": _proxy,
    "network.proxy_password": _source,
    "credentials.*.only": _place,
    "credentials.*.header": _header,
    "credentials.*.parameter": _parameter,
    "approvals.timeout": values.seconds,
    "fixed": _fixable,
    "credentials.<key>": values.variable,
    "credentials.*.hosts": _credential_host,
    "credentials.*.guarded_hosts": _credential_host,
    "credentials.*.source": _source,
    "limits.timeout": values.seconds,
    "limits.memory": _memory,
    "limits.disk": values.size,
    "limits.output": values.size,
    "checkpoints.disk": values.size,
    **dict.fromkeys(("commands.allow", "commands.ask", "commands.deny"), _command),
    "audit.socket": values.host_path,
    "microvm.image": image_name,
    "microvm.pool_ttl": values.seconds,
    **agent.CHECKS,
}

# Lists add up across layers, except these, where the later layer's list stands alone.
REPLACED = frozenset({"credentials.*.hosts", "credentials.*.source", *agent.REPLACED})
# The first match wins in these, so a later layer's entries go first.
PREPENDED = frozenset({"network.rules", "network.push", "agent.providers", "prices"})
# Here an empty list switches off what the earlier layers named.
CLEARABLE = frozenset({"filesystem.carry", "network.presets", *agent.CLEARABLE})
# The file's value is never repeated in an error here: a mistaken user puts the secret itself there.
NEVER_QUOTED = frozenset({"credentials.*.source", "env.set.*", "network.proxy", "network.proxy_password"})
# The keys that the first release lacked, by section.
LATER_KEYS = {
    "limits": ("budget",),
    "": ("git", "check", "pr_branch", "prices"),
    "filesystem": ("environments", "caches", "protect_host_setup", "hold_unfiltered", "dotenv", "live_branch"),
    "network": (
        "quiet_requests",
        "http2",
        "public_ranges",
        "ssh",
        "ssh_remotes",
    ),
    "approvals": ("notify_activity",),
    "credentials": (
        "parameter",
        "issued_keys",
        "guarded_hosts",
        "plain_http",
    ),
    "agent": (
        "fallback",
        "options",
        "abbreviations",
        "override",
        "sources",
        "aliases",
        "providers",
        "several_providers",
        "set_up_providers",
        "activity",
        "acp",
        "keep_conversation",
        "commit_under_title",
        *("project", "above", "system", "reads", "private", "memory", "layout", "worktree", "note", "tell"),
        *("unprompt", "conversations", "downloads", "directories"),
    ),
}
