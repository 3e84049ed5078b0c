"""The live state of a run. Its runner alone changes it, and the daemon copies it into the task's record."""

import datetime
from typing import Annotated, Any, Literal

import msgspec

from agentguard.protocol.usage import Spending

KEPT_ACTIVITY = 500
MAX_QUESTION = 1000  # characters
MAX_MESSAGE = 4000

AgentMode = Literal["interactive", "unattended", "acp"]
AgentActivity = Literal["working", "idle", "asking"]
EndedBy = Literal["exit", "stop", "timeout", "limit", "crash"]
AlertKind = Literal[
    "refused", "command", "syscall", "protected", "placeholder", "credential", "limit", "audit", "recording"
]


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


class NetworkRefusal(msgspec.Struct):
    """A connection or request that the proxy refused, with a count of repeats."""

    host: str
    port: int
    reason: str
    fix: str
    count: int = 1
    request: str = ""  # empty if the connection itself was refused


class Alert(msgspec.Struct):
    """Something that a task did which its user should know of. Any of its text may quote the sandbox."""

    id: int
    time: datetime.datetime  # of the latest repeat
    kind: AlertKind
    subject: str
    detail: str
    count: int = 1


class Limit(msgspec.Struct):
    """The value of a resource limit, and how it is enforced."""

    value: float
    hard: bool  # a kernel enforces it, and not the runner's sampling


class Used(msgspec.Struct):
    """The resources that the last run used. The peaks are those that a sample saw."""

    cpu_seconds: float = 0
    memory: int = 0
    pids: int = 0
    disk: int = 0  # until it has been measured


class Port(msgspec.Struct):
    """A port of the sandbox that is published on the host."""

    host_port: int
    port: int


class Activity(msgspec.Struct):
    """One connection or request that the proxy allowed or denied."""

    time: datetime.datetime
    host: str
    port: int
    action: Literal["allow", "deny"]
    request: str  # empty for a connection; never with a query
    reason: str


class AgentState(msgspec.Struct):
    """What a run's agent seems to be doing. The task can forge all of it."""

    activity: AgentActivity | None = None
    since: datetime.datetime | None = None
    question: Annotated[str, msgspec.Meta(max_length=MAX_QUESTION)] | None = None
    last_message: Annotated[str, msgspec.Meta(max_length=MAX_MESSAGE)] | None = None
    has_had_prompt: bool = False  # so that idleness is the end of a turn
    attached: bool = False  # the user was at its terminal when the activity began


class RunState(msgspec.Struct):
    """What a run has done so far."""

    alerts: list[Alert] = []
    refused: list[NetworkRefusal] = []
    suggested: dict[str, dict[str, list[Any]]] = {}
    published: list[Port] = []
    lost_records: int = 0  # of the audit log, on a full disk
    used: Used = msgspec.field(default_factory=Used)
    agent: AgentState = msgspec.field(default_factory=AgentState)
    spending: Spending | None = None  # of all the task's runs; None from a runner that counts no tokens
