"""What all requests to the daemon share. On the control socket each is a JSON object, whose key `op` holds its tag.

To add one, define its struct in `task_requests.py`, `review_requests.py`, `policy_requests.py` or `daemon_requests.py`,
and name its handler in `daemon/api/dispatch.py`. Unknown keys are ignored, and a new field needs a default, so that
clients and daemons of different releases understand each other.
"""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from agentguard.errors import AgentGuardError, InvalidArgumentError

_T = TypeVar("_T")
Length = Annotated[int, msgspec.Meta(ge=1, le=65535)]  # of a terminal, in cells


def convert(fields: Mapping[str, object], kind: type[_T]) -> _T:
    """Convert a parsed message to a struct, or raise InvalidArgumentError.

    The standard library parses the JSON, since msgspec's parser refuses the escapes of a path that is not UTF-8.
    """
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidArgumentError(
            f"the request is not valid: {str(error)[:200]}.", "Correct that field, and send it again."
        ) from None


class Envelope(msgspec.Struct):
    """The keys that any request may have."""

    op: str
    protocol: int | None = None
    bus: str | msgspec.UnsetType | None = msgspec.UNSET  # the client's session bus; unset if it only looks or stops


class Caller(msgspec.Struct, kw_only=True):
    """A client's directory, environment and umask. Each request brings them, since the daemon has no environment."""

    cwd: str
    env: dict[str, str]
    umask: int = 0o022


class StartRequest(Caller, kw_only=True):
    """What a caller asks for when it starts or resumes a task."""

    argv: list[str]  # for a resume, empty unless the user names a command
    name: str | None = None
    title: str | None = None
    profile: str | None = None
    start: str | None = None
    dirty: bool = False
    scratch: bool = False  # an empty directory in place of a repository
    acp: bool = False  # the command is to speak the Agent Client Protocol with the client
    policy: dict[str, Any] = {}  # the flags, as a layer
    record: str | None = None
    replay: str | None = None
    group: str | None = None
    group_budget: Annotated[float, msgspec.Meta(ge=0.000001, le=1_000_000)] | None = None  # dollars, for all its tasks

    def __post_init__(self) -> None:
        for field in ("title", "profile", "start", "record", "replay"):
            if (value := getattr(self, field)) is not None and not value.strip():
                option = "start (from)" if field == "start" else field
                raise AgentGuardError(f"the option {option} is empty.", "Give it a value, or leave it out.")
        if self.group_budget is not None and self.group is None:
            raise InvalidArgumentError("there is a budget for a group, and no group.", "Name one, as in --group api.")


class Detached(msgspec.Struct):
    """How a task runs that starts with no client attached."""

    rm: bool = False
    rows: Length = 24
    columns: Length = 80
    pipes: bool = False  # its stdout and stderr are two pipes, and only its stdin is a terminal


class Request(msgspec.Struct, tag_field="op"):
    """A request. A field named `process` is set by the daemon, to the client's process id."""


class TaskRequest(Request):
    """A request about one task, which must exist."""

    name: str
