"""What the task client gives back. Any text in them may come from a task."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from agentguard.errors import AgentGuardError


class TaskError(AgentGuardError):
    """The daemon has refused a request, or could not carry it out. `fix` says what to try."""

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".rstrip()


class DaemonLostError(TaskError):
    """The daemon ended before it answered, so the request may have been carried out or not."""


@dataclass(frozen=True)
class TaskInfo:
    """A task's record at one moment. `record` has every key of `agentguard show --json`."""

    name: str
    title: str | None
    state: Literal["starting", "running", "exporting", "finished", "failed"]
    activity: Literal["working", "idle", "asking"] | None
    question: str | None
    last_message: str | None
    exit_code: int | None
    ended_by: Literal["exit", "stop", "timeout", "limit", "crash"] | None
    ended: str | None  # when its last run did, in ISO 8601
    error: str | None  # why its export failed
    repository: str
    group: str | None
    base: str | None
    branch: str | None  # None until it has changed something
    tip: str | None
    files_changed: int
    insertions: int
    deletions: int
    held: list[str]
    flagged: dict[str, str]
    unfinished: str | None
    merged: bool
    conflicts: dict[str, list[str]]
    cost: float | None  # dollars; None if a model has no price
    notices: list[str]  # from `start`, those that `agentguard run` would print
    reason: Literal["idle", "asking", "approval", "ended"] | None  # from `wait`
    record: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        known: dict[str, Any] = {one.name: record.get(one.name) for one in dataclasses.fields(cls)}
        known["record"] = record
        return cls(**known)

    @property
    def succeeded(self) -> bool:
        """Tell whether its command has exited with 0, and its work is exported."""
        return (self.state, self.ended_by, self.exit_code) == ("finished", "exit", 0)


@dataclass(frozen=True)
class TaskEvent:
    """A change to a task, or to a question or an alert of one."""

    kind: Literal["task", "removed", "approval", "resolved", "alert"]
    name: str  # the task's
    task: TaskInfo | None = None  # for `task`
    approval: dict[str, Any] | None = None  # for `approval` and `resolved`, as `agentguard approvals --json` has it
    allowed: bool | None = None  # for `resolved`; None if the question was withdrawn
    alert: dict[str, Any] | None = None


@dataclass(frozen=True)
class Diff:
    """All that a task has changed, held files too."""

    text: str
    truncated: bool
    held: dict[str, str]  # path -> why
    flagged: dict[str, str]


@dataclass(frozen=True)
class ChangedFile:
    """A file that differs on a task's branch."""

    path: str
    insertions: int | None  # None for a binary or large file
    deletions: int | None
    new: bool


@dataclass(frozen=True)
class CheckOutcome:
    """Whether a task merges cleanly, and whether the result passes the check."""

    passed: bool
    summary: str
    prompt: str | None  # what would have its agent mend a failure
    conflicts: list[str]
    commit: str  # the tip that was checked
    head: str | None  # the commit that it was merged into
    tree: str | None  # for `merge(checked=...)`
    command: str | None
    status: int | None  # None if the check did not run, or ended at a limit
    output: str  # its end

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        known: dict[str, Any] = {one.name: fields.get(one.name) for one in dataclasses.fields(cls)}
        known.update(passed=not fields["prompt"], output=fields.get("output", ""))
        return cls(**known)


@dataclass(frozen=True)
class MergeOutcome:
    """What a merge has changed."""

    into: str | None  # the ref; None if HEAD is detached
    head: str | None  # the new commit; None if the work was there already
    files: int
    notices: list[str]


@dataclass(frozen=True)
class Cost:
    """What a task or a group has used of models."""

    dollars: float  # of the models that have a price
    unpriced: bool  # some model has none
    budget: float | None
    tokens: dict[str, int]  # input, output, cache_read and cache_write
