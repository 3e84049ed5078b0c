"""The requests that start, list, follow, stop and remove tasks."""

from typing import Annotated

import msgspec

from agentguard.errors import InvalidArgumentError
from agentguard.protocol.control import Caller, Detached, Length, Request, StartRequest, TaskRequest


def _require_command(request: StartRequest) -> None:
    if not request.argv or not request.argv[0]:
        raise InvalidArgumentError("there is no command to run.", "Name one in argv.")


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


# Subscriptions


class Watch(Request, tag="watch"):
    """Follow all tasks and approvals."""


class WatchTask(TaskRequest, tag="watch-task"):
    """Follow a task's network activity and changed files."""


class WatchScreen(TaskRequest, tag="watch-screen"):
    """Follow the screen of a task's last run. With `rows`, its terminal has that size while nobody is attached."""

    columns: Annotated[int, msgspec.Meta(le=65535)]
    rows: Length | None = None
