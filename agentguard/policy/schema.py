"""Every key that a policy file may hold, with its type and default, and how its layers merge."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from agentguard.policy import agent
from agentguard.policy.agent import Agent
from agentguard.policy.hosts import HostPattern
from agentguard.policy.values import Section

FORMAT = 1

Action = Literal["allow", "ask", "deny"]
Backend = Literal["jail", "gvisor", "microvm", "container"]
ACTIONS: tuple[str, ...] = get_args(Action)  # each stricter than the one before
# Each is a stronger boundary than the one before. A container has no rank: that depends on its engine and runtime.
RANKED_BACKENDS = ("jail", "gvisor", "microvm")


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


class DevcontainerPolicy(Section, frozen=True):
    """The `[devcontainer]` section."""

    enabled: bool = True
    folder: str = ""  # the one in .devcontainer whose file is used
    skip: tuple[str, ...] = ()  # properties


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
    presets: tuple[Literal["packages", "github", "registries"], ...] = ()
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
    record_at_exec: bool = False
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


class ImagesPolicy(Section, frozen=True):
    """The `[images]` section: the limits on pulling and building one."""

    max_size: str = "32G"
    max_files: Annotated[int, Meta(ge=1)] = 2_000_000
    max_ratio: Annotated[int, Meta(ge=1)] = 100
    timeout: str = "30m"
    build_allow: tuple[str, ...] = (
        *("deb.debian.org", "security.debian.org", "archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
        "dl-cdn.alpinelinux.org",
    )


class MicrovmPolicy(Section, frozen=True):
    """The `[microvm]` section."""

    image: str = "default"
    vmm: Literal["auto", "firecracker", "qemu"] = "auto"
    emulate: bool = False
    pool: Annotated[int, Meta(ge=0, le=16)] = 1
    pool_ttl: str = "10m"
    snapshot: bool = True


class ContainerPolicy(Section, frozen=True):
    """The `[container]` section."""

    engine: Literal["auto", "podman", "docker"] = "auto"
    runtime: str | None = None
    timeout: str = "60s"


class Policy(Section, frozen=True):
    """A task's whole policy, merged from its layers."""

    version: Literal[1] = 1
    backend: Backend = "jail"
    image: str | None = None
    gpu: bool = False
    docker: bool = False
    fixed: tuple[str, ...] = ()
    setup: str | None = None
    check: str | None = None
    pr_branch: str | None = None
    prices: tuple[Price, ...] = ()
    filesystem: FilesystemPolicy = FilesystemPolicy()
    git: GitPolicy = GitPolicy()
    devcontainer: DevcontainerPolicy = DevcontainerPolicy()
    env: EnvPolicy = field(default_factory=EnvPolicy)
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    credentials: dict[str, Credential] = field(default_factory=dict)
    approvals: ApprovalsPolicy = ApprovalsPolicy()
    limits: LimitsPolicy = LimitsPolicy()
    commands: CommandsPolicy = CommandsPolicy()
    checkpoints: CheckpointsPolicy = CheckpointsPolicy()
    audit: AuditPolicy = AuditPolicy()
    terminal: TerminalPolicy = TerminalPolicy()
    images: ImagesPolicy = ImagesPolicy()
    microvm: MicrovmPolicy = MicrovmPolicy()
    container: ContainerPolicy = ContainerPolicy()
    agent: Agent = field(default_factory=Agent)


# Lists add up across layers, except these, where the later layer's list stands alone.
REPLACED = frozenset({"credentials.*.hosts", "credentials.*.source", *agent.REPLACED})
# The first match wins in these, so a later layer's entries go first.
PREPENDED = frozenset({"network.rules", "network.push", "agent.providers", "prices"})
# Here an empty list switches off what the earlier layers named.
CLEARABLE = frozenset({"filesystem.carry", "network.presets", *agent.CLEARABLE})
# The keys that the first release lacked, by section.
LATER_KEYS = {
    "limits": ("budget",),
    "": ("container", "devcontainer", "docker", "gpu", "git", "image", "images", "check", "pr_branch", "prices"),
    "filesystem": ("environments", "caches", "protect_host_setup", "hold_unfiltered", "dotenv", "live_branch"),
    "network": (
        "quiet_requests",
        "http2",
        "public_ranges",
        "ssh",
        "ssh_remotes",
    ),
    "microvm": ("snapshot",),
    "commands": ("record_at_exec",),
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
