"""The requests that show, release and merge a task's work, and those about its checkpoints."""

from typing import Literal

import msgspec

from agentguard.errors import InvalidArgumentError
from agentguard.protocol.control import Caller, Request, TaskRequest

_MAX_CONTEXT = 100_000_000  # lines; git adds them up in an int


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
    argv: list[str] = msgspec.field(default_factory=list)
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
    others: list[str] = msgspec.field(default_factory=list)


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
