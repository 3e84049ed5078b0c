"""The messages between the daemon and a runner.

A daemon adopts the runners of earlier releases, so these may only grow: a new field needs a default, unknown fields are
ignored, and an unknown call is answered with an error. Any other change needs a new VERSION.

A runner reads hostile input, so the daemon trusts it with nothing but its own task's live state.
"""

import datetime
from typing import Annotated, Any, Literal

import msgspec

from agentguard.policy.hosts import Target
from agentguard.policy.schema import Policy
from agentguard.policy.ssh import Service
from agentguard.policy.verdicts import Question
from agentguard.protocol.detached import DetachedSandbox
from agentguard.protocol.link import Message
from agentguard.protocol.run_state import Activity, AgentMode, Alert, AlertKind, EndedBy, RunState
from agentguard.protocol.usage import Dollars, ModelName

VERSION = 1

# In the runner's own directory.
AUDIT_SPOOL = "audit.jsonl"
ENDED_FILE = "ended.json"

ObjectId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]
_Length = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class TerminalInfo(msgspec.Struct):
    """A client's terminal: its size, whether it is in raw mode, and which standard streams are connected to it."""

    streams: list[int]  # which of the descriptors 0, 1 and 2 it is
    raw: bool
    rows: _Length
    columns: _Length


class SecretValue(msgspec.Struct):
    """A secret, without its source. After `lasts` seconds the daemon is asked for it again."""

    name: str
    value: str
    placeholder: str
    lasts: float | None  # None if it has no source
    exposed: bool


class UpstreamProxy(msgspec.Struct):
    """A proxy of the user's, through which ours connects."""

    address: Target
    tls: bool
    user: str | None
    password: SecretValue | None


class PackageIndexes(msgspec.Struct):
    """The indexes that the user's tools are set to use, and the tools that use their default one."""

    indexes: list[dict[str, Any]]
    at_defaults: list[str]
    secrets: list[SecretValue]
    secret_hosts: dict[str, list[str]]


class ProxyConfig(msgspec.Struct):
    """All that a task's proxy knows besides the policy. These are the only secrets that a runner gets."""

    secrets: list[SecretValue]
    roots: str
    authority: str | None  # the task's CA certificate and key, as PEM
    upstream_for_tls: UpstreamProxy | None
    upstream_for_plain: UpstreamProxy | None
    no_proxy: list[str]
    packages: PackageIndexes | None
    remotes: list[Target]


class RecordingFile(msgspec.Struct):
    """A recording to write, if it has a `header`, or else to replay. Its descriptor is `recording`."""

    path: str
    header: dict[str, Any] | None


# The steps of a run, in their order. The daemon and the runner take turns.


class Hello(Message):
    """The runner's first message on each connection."""

    version: int
    release: str
    pid: int
    activity: list[Activity] = msgspec.field(default_factory=list)
    sealed: str = ""


class Configure(Message):
    """Describe the task."""

    name: str
    policy: Policy
    proxy: ProxyConfig
    recording: RecordingFile | None
    state: RunState
    run: dict[str, Any]  # the guest's request
    own_commands: list[list[str]]  # those that the user gave, which need no approval
    program: str  # as the user named it
    sealed: str  # for a later daemon; the runner cannot read it
    directory: str  # the runner's own
    output: str
    storage: str
    agent_mode: AgentMode | None = None
    has_prompt: bool = False  # the agent's command line has one
    ssh_remotes: list[str] = msgspec.field(default_factory=list)
    budget: float | None = None
    shares_budget: bool = False  # with its group, so that the daemon admits each request to a model


class Prepare(Message):
    """Take the sandbox over, open its network, and send its guest `request`.

    Besides the sandbox's, the descriptors are `listener`, on which later daemons connect, and `lock`.
    """

    sandbox: DetachedSandbox
    request: dict[str, Any]
    readable: list[str]  # the directories that a `GuestRequest` may name as changed


class Prepared(Message):
    """The worktree is ready."""

    notices: list[str]
    failed_filters: tuple[str, ...] = ()


class Start(Message):
    """Run the command. The descriptors are the `client`'s socket and, for an owner, the pidfd of its `process`.

    A viewer gets the command's streams. For an owner no command runs, and the run ends when the owner does.
    """

    terminal: TerminalInfo | None
    joined: bool
    client: Literal["viewer", "owner"] | None
    unread: bytes  # what the client has sent already
    greeting: dict[str, Any] | None  # the client's first message
    home: dict[str, Any] | None  # a request that the guest gets first


class Started(Message):
    """The command runs."""


class Failed(Message):
    """A step before the command's start has failed, and the sandbox is gone."""

    message: str
    fix: str
    status: int


class Ended(Message):
    """The command has ended. The runner also stores this as ENDED_FILE, in case no daemon hears it."""

    state: RunState
    time: datetime.datetime
    ended_by: EndedBy
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)]
    sent: int
    received: int
    guest_answers: bool


class Export(Message):
    """Relay between the guest and the socket `stream`, and destroy the sandbox when that closes."""


class Destroyed(Message):
    """No process of the sandbox is left."""


class Finish(Message):
    """Send the attached client its result, and exit."""

    result: dict[str, Any]


# From the daemon, at any time


class Stop(Message):
    """End the task's processes."""

    why: EndedBy


class Grant(Message):
    """Add what the user has approved to a table of the policy."""

    table: str
    entries: dict[str, Any]


class RaiseAlert(Message):
    """Raise an alert about something that only the daemon sees."""

    kind: AlertKind
    subject: str
    detail: str


class Waiting(Message):
    """Tell the clients whether the task waits for an approval. `ring` is set if the question is new."""

    waiting: bool
    ring: bool


class Attach(Message):
    """Make the socket `client` the viewer."""

    terminal: TerminalInfo
    unread: bytes = b""


class ServeExec(Message):
    """Serve exec requests on the socket `client`."""

    watching: bool
    unread: bytes = b""


class WatchScreen(Message):
    """Stream the rendered screen to the socket `client`."""

    unread: bytes = b""
    size: tuple[int, int] | None = None  # rows and columns for the terminal, while it has no viewer


class GuestRequest(Message):
    """Send the guest a request while the command runs, and relay its response to the socket `stream`."""

    request: dict[str, Any]
    changed: str | None  # a host directory that the sandbox must see anew


class Publish(Message):
    """A call: add or remove a port forward."""

    ports: str
    remove: bool


class TypePrompt(Message):
    """A call: type a prompt if the agent is idle. It returns whether the prompt with this number has been typed."""

    number: int
    text: str


class TakeSample(Message):
    """A call that returns a `Sample`. With `fresh` the sandbox is measured anew."""

    fresh: bool


class Sample(msgspec.Struct):
    """A run's counters."""

    cpu_seconds: float = 0
    memory: int = 0
    processes: int = 0
    sent: int = 0
    received: int = 0
    output: int = 0  # frames
    has_ended: bool = False


class ListRemoteTips(Message):
    """A call that returns the tips of the repository to which a push under inspection goes, or null."""

    push: int


class FetchFromRemote(Message):
    """A call: fetch a pack from that repository into the file `out`. It returns the pack's offset, or null."""

    push: int
    wants: list[str]
    haves: list[str]


# From the runner, at any time


class Progress(Message):
    """The output log or the audit spool has grown, or the state has changed, in which case it comes along."""

    state: RunState | None
    alerts: list[Alert]  # those to announce
    activity: list[Activity] = msgspec.field(default_factory=list)  # the proxy's decisions since the last


class NetworkDecided(Message):
    """The proxy has allowed or denied something. Later runners put this in their `Progress`."""

    activity: Activity


class Ask(Message):
    """A call that asks the user. It returns null for a yes, or else the reason."""

    question: Question


class ReadSecret(Message):
    """A call that returns one of the task's secrets from its source, or null. A server has rejected `refused`."""

    name: str
    refused: str | None


class FindDefaultIndex(Message):
    """A call that returns the URL of a tool's default package index, or null."""

    tool: str


class LookUp(Message):
    """A call that returns a host's addresses, or else the error's text."""

    host: Annotated[str, msgspec.Meta(max_length=255)]


class InspectPush(Message):
    """A call that has the gate check the pack at the offset `start` of the file `body`. It returns its findings."""

    push: int
    start: Annotated[int, msgspec.Meta(ge=0)]
    commands: list[tuple[str, ObjectId, ObjectId]]


class RunSsh(Message):
    """A call that runs the user's ssh on the socket `stream`, for one fetch or push. It returns why ssh ended."""

    destination: str
    port: int | None
    path: str
    service: Service
    version: Annotated[int, msgspec.Meta(ge=0, le=2)]  # of git's protocol


class KeepReserve(Message):
    """A call that sets disk space aside for exports, and returns its size."""


class LookUpPrice(Message):
    """A call that returns a model's `ModelPrice` at the provider with this URL, or null."""

    origin: Annotated[str, msgspec.Meta(max_length=300)]
    model: ModelName


class RaiseBudget(Message):
    """A call that asks the user for more, unless the task has some left. It returns the budget, or fails."""


class Reserve(Message):
    """A call that returns when the group's budget has room for a request of at most this cost, or fails."""

    number: int
    dollars: Dollars


DaemonStep = Configure | Prepare | Start | Export | Finish
FromDaemon = (
    DaemonStep | Stop | Grant | RaiseAlert | Waiting | Attach | ServeExec | WatchScreen | GuestRequest | Publish
    | TakeSample | TypePrompt | ListRemoteTips | FetchFromRemote
)  # fmt: skip
RunnerStep = Hello | Prepared | Started | Failed | Ended | Destroyed
BudgetCall = LookUpPrice | RaiseBudget | Reserve
RunnerCall = Ask | ReadSecret | FindDefaultIndex | LookUp | InspectPush | RunSsh | KeepReserve | BudgetCall
FromRunner = RunnerStep | RunnerCall | Progress | NetworkDecided
