"""The requests that the daemon takes. On the control socket each is a JSON object, whose key `op` holds its tag.

To add one, define its struct here and name its handler in `daemon/api/dispatch.py`. Unknown keys are ignored, and a new
field needs a default, so that clients and daemons of different releases understand each other.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from agentguard.errors import AgentGuardError, InvalidArgumentError

_T = TypeVar("_T")
Length = Annotated[int, msgspec.Meta(ge=1, le=65535)]  # of a terminal, in cells
_MAX_CONTEXT = 100_000_000  # lines; git adds them up in an int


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


def _require_command(request: StartRequest) -> None:
    if not request.argv or not request.argv[0]:
        raise InvalidArgumentError("there is no command to run.", "Name one in argv.")


# The daemon


class Status(Request, tag="status"):
    """Describe the daemon."""


class Shutdown(Request, tag="shutdown"):
    """End the daemon. With `keep_tasks` its tasks go on, for the next daemon to adopt."""

    if_idle: bool = False
    keep_tasks: bool = False


class Doctor(Request, tag="doctor"):
    """Check the host, the daemon's state and the user's config."""

    env: dict[str, str]


class DoctorProject(Request, tag="doctor-project"):
    """Compare what a task would get in the caller's checkout with what the caller has."""

    caller: Caller
    profile: str | None = None
    backend: str | None = None


# Starting tasks, and their input and output


class Run(Request, tag="run"):
    """Start a task. The daemon says `ready`, and the client answers `go`."""

    request: StartRequest

    def __post_init__(self) -> None:
        _require_command(self.request)


class RunDetached(Run, tag="run-detached"):
    """Start a task in the background, with no further exchange."""

    how: Detached = msgspec.field(default_factory=Detached)


class Resume(TaskRequest, tag="resume"):
    """Run a task again, as `run` does."""

    request: StartRequest


class ResumeDetached(Resume, tag="resume-detached"):
    """Run a task again in the background, with no further exchange."""

    how: Detached = msgspec.field(default_factory=Detached)


class Fork(TaskRequest, tag="fork"):
    """Start a task from a checkpoint of another, as `run` does."""

    request: StartRequest
    number: int | None = None


class Attach(TaskRequest, tag="attach"):
    """Connect the client to a running task's terminal."""


class Sandbox(Request, tag="sandbox"):
    """Run a task with no command for as long as the client lives."""

    request: StartRequest
    process: int = 0


class ExecSession(TaskRequest, tag="errands"):
    """Serve one exec request after another. With `watching`, also report whether an approval is waiting."""

    watching: bool = False


class RunResult(Request, tag="result"):
    """Return the last record of a task's run, once its work is exported. The task may have been removed since."""

    name: str


class Logs(TaskRequest, tag="logs"):
    """Send a task's output. With a `position`, start there ("" is the start), and say where each frame ends."""

    follow: bool = False
    position: str | None = None


class Transcript(TaskRequest, tag="transcript"):
    """Return a task's latest output as the text that its terminal showed."""


class ReadOutput(TaskRequest, tag="read-output"):
    """Return the next piece of a task's output, waiting a while if there is none yet."""

    position: str = ""


# Tasks


class ListTasks(Request, tag="list"):
    """Return all tasks' records."""


class ListNames(Request, tag="names"):
    """Return all tasks' names."""


class Show(TaskRequest, tag="show"):
    """Return a task's record."""


class Stop(TaskRequest, tag="stop"):
    """End a task and export its work."""


class Send(TaskRequest, tag="send"):
    """Give a task's agent a prompt. If it has ended, it is resumed for `caller`, on a terminal of the size in `how`."""

    text: str
    caller: Caller
    how: Detached = msgspec.field(default_factory=Detached)


class ClearPrompts(TaskRequest, tag="clear-prompts"):
    """Drop a task's queued prompts."""


class SetTitle(TaskRequest, tag="set-title"):
    """Make the first line of `text` a task's title."""

    text: str


class Wait(Request, tag="wait"):
    """Return when each task, or `any`, is idle, asks, waits for an approval or has ended; with `end`, only then."""

    names: Annotated[list[str], msgspec.Meta(min_length=1)]
    any: bool = False
    end: bool = False
    timeout: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None  # seconds


class Remove(TaskRequest, tag="remove"):
    """Remove a task. With `force` and `branch`, its unmerged branch goes too, unless the user has moved that."""

    force: bool = False
    branch: bool = False


class Collect(Request, tag="gc"):
    """Remove the tasks that are merged or empty."""

    dry_run: bool


class Publish(TaskRequest, tag="publish"):
    """Add or remove a running task's port forward."""

    ports: str
    remove: bool = False


class ListActivity(TaskRequest, tag="activity"):
    """Return the latest decisions of a running task's proxy."""


# Review


class Diff(TaskRequest, tag="diff"):
    """Send the diff of all that a task has changed. With `commits`, the notes list the newest on its branch."""

    stat: bool = False
    commits: bool = False
    context: int = 3  # unchanged lines around each change

    def __post_init__(self) -> None:
        if not 0 <= self.context <= _MAX_CONTEXT:
            raise InvalidArgumentError(f"the context cannot be {self.context} lines.", f"Give 0 to {_MAX_CONTEXT}.")


class ShowRelease(TaskRequest, tag="show-release"):
    """Send the held changes at or below `paths`."""

    paths: list[str]
    caller: Caller

    def __post_init__(self) -> None:
        if not self.paths:
            raise InvalidArgumentError("there is no path to show.", "Name a held file, or . for all.")


class Release(TaskRequest, tag="release"):
    """Let through the gate what `show-release` showed of the export `exported`."""

    paths: list[str]
    exported: str


class Merge(TaskRequest, tag="merge"):
    """Bring a task's work into the user's checkout. With `checked`, the `tree` of a check that passed, only that."""

    caller: Caller
    how: str
    message: str | None = None
    checked: str | None = None

    def __post_init__(self) -> None:
        if self.how not in ("merge", "squash", "apply"):
            raise InvalidArgumentError(f"a task cannot be taken by {self.how!r}.", "Use merge, squash or apply.")
        if self.message is not None and (not self.message.strip() or "\0" in self.message or self.how == "apply"):
            raise InvalidArgumentError("the message cannot be used.", "Give some text, for a merge or a squash.")


class PreviewMerge(TaskRequest, tag="preview-merge"):
    """Say whether a task's branch would conflict with the user's checkout, or with the revision `onto`."""

    caller: Caller
    onto: str | None = None


class Check(TaskRequest, tag="check"):
    """Run `argv`, or else the policy's `check`, on the result of merging a task. Its output comes as data frames."""

    caller: Caller
    argv: list[str] = []
    onto: str | None = None  # the revision to merge into, if not the checkout's HEAD

    def __post_init__(self) -> None:
        if self.argv and not self.argv[0]:
            raise InvalidArgumentError("the command is empty.", "Name one, or leave it out.")


class Rebase(TaskRequest, tag="rebase"):
    """Rebase a task onto the branch that it began on. On a conflict nothing changes, and the result has the paths."""

    caller: Caller


class Compare(Request, tag="compare"):
    """Return the records of tasks, each with the files that it has changed."""

    names: list[str]


class ShowPullRequest(TaskRequest, tag="show-pull-request"):
    """Say what `pull-request` would push and open. A field that is left out gets its default."""

    caller: Caller
    branch: str | None = None
    base: str | None = None
    remote: str | None = None
    title: str | None = None
    body: str | None = None
    draft: bool = False
    program: Literal["gh", "glab"] | None = None


class OpenPullRequest(ShowPullRequest, tag="pull-request", kw_only=True):
    """Push a task's branch and open a pull request, if that is still what `show-pull-request` gave `token` for."""

    token: str


class UpdateBranch(TaskRequest, tag="update-branch"):
    """Take a running task's commits through the gate now. Return its record, with `uncommitted` (null if not known)."""


class Open(TaskRequest, tag="open"):
    """Check a task's branch out for the user."""


class Sync(TaskRequest, tag="sync"):
    """Give a task the user's newer commits, and the branches of the tasks `others` as `user/agentguard/TASK`."""

    caller: Caller
    others: list[str] = []


# Checkpoints


class ListCheckpoints(TaskRequest, tag="checkpoints"):
    """Return a task's checkpoints."""


class TakeCheckpoint(TaskRequest, tag="checkpoint"):
    """Take a checkpoint now."""

    label: str = ""


class CheckpointDiff(TaskRequest, tag="checkpoint-diff"):
    """Send the diff of a checkpoint against `since`, or else against its parent."""

    number: int
    since: int | None = None
    stat: bool = False


class Rewind(TaskRequest, tag="rewind"):
    """Go back to a checkpoint. A `number` of null undoes the last rewind."""

    number: int | None


# Policy and approvals


class ShowPolicy(Request, tag="policy"):
    """Return the policy that a task started by this caller would get."""

    caller: Caller
    profile: str | None = None


class ListAgents(Request, tag="list-agents"):
    """List the agents that have a profile and are on the caller's PATH."""

    caller: Caller


class CheckPolicy(Request, tag="check-policy"):
    """Check the caller's policy files."""

    caller: Caller


class TaskPolicy(TaskRequest, tag="task-policy"):
    """Return a task's frozen policy and its protected paths."""


class ShowUntrusted(Request, tag="untrusted"):
    """Return what the repository's policy file asks for that needs the user's trust."""

    caller: Caller


class Trust(Request, tag="trust"):
    """Trust a repository's policy file that has this digest."""

    repository: str
    digest: str


class ExplainUrl(Request, tag="explain"):
    """Say what the policy decides on an HTTP request."""

    caller: Caller
    url: str
    method: str = "GET"
    profile: str | None = None


class ExplainPath(Request, tag="explain-path"):
    """Say whether a task would see a path, and whether the gate would hold it."""

    caller: Caller
    path: str
    profile: str | None = None


class ListApprovals(Request, tag="approvals"):
    """Return the open questions."""


class Resolve(Request, tag="resolve"):
    """Answer a question. `by` and `process` go into the audit log."""

    id: str
    allow: bool
    scope: str = "once"
    by: str = "a client"
    process: int | None = None


# Subscriptions


class Watch(Request, tag="watch"):
    """Follow all tasks and approvals."""


class WatchTask(TaskRequest, tag="watch-task"):
    """Follow a task's network activity and changed files."""


class WatchScreen(TaskRequest, tag="watch-screen"):
    """Follow the screen of a task's last run. With `rows`, its terminal has that size while nobody is attached."""

    columns: Annotated[int, msgspec.Meta(le=65535)]
    rows: Length | None = None


# Audit logs and alerts. A log outlives its task.


class AuditFiles(Request, tag="audit-files"):
    """List the logs of all tasks that have had this name."""

    name: str


class AuditVerify(Request, tag="audit-verify"):
    """Verify one name's logs, or all logs."""

    name: str | None = None


class AuditRemove(Request, tag="audit-remove"):
    """Delete the logs of the removed tasks that had this name."""

    name: str


class ListAlerts(Request, tag="alerts"):
    """Return the alerts of one task, or of all."""

    name: str | None = None


class FollowAlerts(Request, tag="follow-alerts"):
    """Send the past and the new alerts of one task, or of all."""

    name: str | None = None


# Logins and images


class Login(Request, tag="login"):
    """Sign an agent in, on the client's terminal."""

    agent: str
    caller: Caller


class Logout(Request, tag="logout"):
    """Delete an agent's login."""

    agent: str
    caller: Caller


class Image(Request, tag="image"):
    """Build, list or remove the images of microVMs."""

    action: Literal["build", "ls", "rm"]
    caller: Caller
    name: str | None = None
    source: str | None = None
    kernel: str | None = None
    without: list[str] = []
