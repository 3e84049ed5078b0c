"""What is known of a task, and where its files are."""

import datetime
import os
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from agentguard.daemon.state.lifecycle import State
from agentguard.errors import InvalidArgumentError
from agentguard.git.repository import BRANCH_PREFIX
from agentguard.protocol.left_out import LeftOut
from agentguard.protocol.run_state import AgentActivity, AgentMode, Alert, EndedBy, Limit, NetworkRefusal, Port, Used
from agentguard.protocol.run_state import now as now
from agentguard.protocol.usage import ModelUsage, Tokens, spent

NAME = re.compile(r"(?!.*(\.\.|\.$|\.lock$))[A-Za-z0-9][A-Za-z0-9._-]{0,63}", re.DOTALL)
HELD_MEMORY = "your agent would read it as memory or instructions"
SCRATCH_ROOT = "/run/agentguard/work"  # inside; the worktree of a task that has no repository


def check_group_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name!r} cannot be a group's name.", "Use up to 64 letters, digits, dots, dashes and underscores."
        )


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name!r} cannot be a task's name, since it also names a branch.",
            "Use up to 64 letters, digits, dots, dashes and underscores, as in fix-login.",
        )


class CheckResult(msgspec.Struct, frozen=True):
    """The outcome of a task's last check."""

    passed: bool
    commit: str  # the tip of its branch at that time
    command: str


class CheckedWork(msgspec.Struct, frozen=True):
    """A state of a task's branch, and the tree that merging it gives."""

    tip: str
    vetted: str
    start: str
    tree: str


class GateState(msgspec.Struct, kw_only=True):
    """What the gate remembers about a task: its trusted commits, releases, exports and merges."""

    trusted: list[str] = []  # the user's commits besides the base, from the start and from each `sync`
    unsynced: dict[str, str | None] = {}  # refs that `sync` could not move, and where it last put them
    released: dict[str, list[str]] = {}  # path -> content ids
    released_list: str | None = None  # the path list in the quarantine with the releases that have no room here
    released_selections: list[str] = []  # hold every path of that list
    held_list: str | None = None  # the path list with every held path, if `Task.held` is folded
    declined: list[str] = []  # hashes of held changes that the user does not want to be asked about again
    exported: str | None = None  # the tip as the task made it
    vetted: str | None = None  # the same, after the gate
    start: str = ""  # the tree that it builds on
    taken: str | None = None  # the branch's tip when it was last merged or applied
    taken_start: str | None = None  # `start` at that time
    received: str | None = None  # the tip of an export that could not be put on the branch
    user_commits: list[str] = []  # the user's commits on the branch that the task has been given
    synced: bool = False  # its history has later refs than those of its start
    needs_export: bool = False  # a rewind has changed the worktree since the last export
    removing: bool = False  # `rm` has begun
    worktree: str | None = None  # the worktree's path inside, once the repository has moved from there
    squashed: tuple[str, str] | None = None  # the branch's tip, and the commit that it was squashed into
    delivering: str | None = None  # a running task's tip that may be on the branch already, though not in this record
    checked: CheckedWork | None = None  # what the last check passed
    pushed: dict[str, str] = {}  # each remote-tracking ref that `pr` has pushed to, and the commit
    memory: list[str] = []  # the held files of the agent's memory and instructions, whose content is in memory.json
    conversations: list[str] = []  # the ids of the agent's, by the task's own word


class QueuedPrompt(msgspec.Struct):
    """A prompt that the task's agent has not been given yet."""

    number: int  # by which its runner knows one that it has typed already
    text: str


class Task(msgspec.Struct, kw_only=True):
    """A task's record. `show --json` prints all of it but `gate_state`, `prompts`, `run_notices` and `output_start`."""

    name: str
    title: str | None = None
    state: State = State.STARTING
    agent_mode: AgentMode | None = None  # of the last run; None if that was of no agent
    activity: AgentActivity | None = None  # this and the next three are the task's own word
    activity_since: datetime.datetime | None = None
    question: str | None = None
    last_message: str | None = None
    prompts: list[QueuedPrompt] = []
    exit_code: int | None = None
    ended_by: EndedBy | None = None
    command: list[str]
    repository: str
    profile: str
    backend: str
    image: str | None = None  # the name by which it was chosen
    image_digest: str | None = None
    devcontainer: str | None = None  # the file that has given it its environment, from the repository's root
    docker: bool = False  # it has an engine, and so is in effect root in its VM
    enforced: list[str] = []
    gpu: list[str] = []  # the device nodes of GPUs that its last run could open
    base: str | None
    from_edits: bool = False  # the base is a commit of the user's uncommitted changes
    branch: str | None = None
    tip: str | None = None
    commits: int = 0
    files_changed: int = 0
    insertions: int = 0
    deletions: int = 0
    held: list[str] = []  # if they are many, these lists have directories, which end with a slash
    held_reasons: dict[str, str] = {}
    held_count: int = 0  # of files
    flagged: dict[str, str] = {}
    flagged_count: int = 0
    left: list[str] = []  # work that an export cannot carry
    unfinished: str | None = None  # the git operation that the worktree is in the middle of
    your_commits: str | None = None  # the branch that keeps commits of the user's which the task has dropped
    merged: bool = False  # all its work is in a branch of the user's
    check: CheckResult | None = None
    conflicts: dict[str, list[str]] = {}  # by the name of another task, or of the branch that it began on
    pull_request: str | None = None  # its URL
    tokens: Tokens = msgspec.field(default_factory=Tokens)  # of all its runs
    cost: float | None = None  # dollars; None if a model has no price, or an earlier release ran the task
    budget: float | None = None  # dollars, with what approvals have added
    budget_step: float | None = None  # what each of them adds
    models: list[ModelUsage] = []
    group: str | None = None
    group_budget: float | None = None  # dollars, for all tasks of the group together
    group_budget_step: float | None = None
    cost_of_removed: float = 0.0  # what removed tasks of its group had spent; one of the others keeps that
    refused: list[NetworkRefusal] = []
    alerts: list[Alert] = []  # of the last run
    suggested: dict[str, dict[str, list[Any]]] = {}  # what the config would need for the refusals to be allowed
    limits: dict[str, Limit] = {}
    used: Used = msgspec.field(default_factory=Used)
    published: list[Port] = []
    sent: int = 0  # bytes, to and from servers, in the runs that have ended
    received: int = 0
    recorded_to: str | None = None  # the file, in the last run
    replayed_from: str | None = None
    checkpoint: int = 0  # the last that was taken, or rewound to
    forked_from: str | None = None  # TASK:CHECKPOINT
    keeps_work: bool = True
    notices: list[str] = []  # each is printed once for a repository, unless it is among `run_notices`
    run_notices: list[str] = []
    left_out: list[LeftOut] = []
    likely_cause: LeftOut | None = None  # the one of those that the last run seems to have failed for
    error: str | None = None
    terminal: bool = False
    output_start: tuple[int, int] = (0, 0)  # the log's segment and offset at which the last run began
    created: datetime.datetime
    ended: datetime.datetime | None = None
    directory: str
    gate_state: GateState = msgspec.field(name="standing")

    def __post_init__(self) -> None:
        # Releases up to 0.2 stored every path, and no count.
        self.held_count, self.flagged_count = self.held_count or len(self.held), self.flagged_count or len(self.flagged)

    @property
    def branch_name(self) -> str:
        return BRANCH_PREFIX + self.name

    @property
    def is_all_on_branch(self) -> bool:
        """Tell whether the last export put all of the task's work on its branch."""
        return not (self.held or self.left or self.gate_state.needs_export or self.state == State.FAILED)

    @property
    def scratch(self) -> bool:
        """Tell whether the task has no repository. Such a task is removed when it ends."""
        return self.repository == SCRATCH_ROOT

    @property
    def worktree(self) -> str:
        """Return the worktree's path in the sandbox.

        It stays when the repository moves, since agents file their conversations under it.
        """
        return self.gate_state.worktree or self.repository

    @property
    def history(self) -> str:
        return os.path.join(self.directory, "history")

    @property
    def quarantine(self) -> str:
        return os.path.join(self.directory, "store")

    @property
    def vetted_store(self) -> str:
        return os.path.join(self.directory, "vetted")

    @property
    def storage(self) -> str:
        return os.path.join(self.directory, "sandbox")

    @property
    def roots(self) -> str:
        """Return the directory of the task's CA bundles."""
        return os.path.join(self.directory, "roots")

    @property
    def large_files(self) -> str:
        return os.path.join(self.directory, "large-files")

    @property
    def opened(self) -> str:
        """Return where `open` puts the user's worktree of the branch: outside every folder that an editor trusts."""
        return os.path.join(os.path.dirname(os.path.dirname(self.directory)), "open", self.name)

    def add_run_notices(self, *texts: str) -> None:
        """Add notices that are about this one run, and so are printed every time."""
        self.notices, self.run_notices = [*self.notices, *texts], [*self.run_notices, *texts]

    def leave_out(self, items: Iterable[LeftOut]) -> None:
        """Add to the parts of the user's set-up that the task lacks."""
        self.left_out = list(dict.fromkeys((*self.left_out, *items)))

    def set_usage(self, models: list[ModelUsage]) -> None:
        self.models, self.tokens = models, sum((one.tokens for one in models), Tokens())
        self.cost = None if any(one.cost is None for one in models) else spent(models)

    def clear_activity(self) -> None:
        self.activity = self.activity_since = self.question = None

    def public(self) -> dict[str, Any]:
        """Return the fields that clients see."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        del fields["standing"], fields["run_notices"], fields["budget_step"], fields["group_budget_step"]
        if memory := self.gate_state.memory:
            fields["held"], fields["held_count"] = [*self.held, *memory], self.held_count + len(memory)
            fields["held_reasons"] = self.held_reasons | dict.fromkeys(memory, HELD_MEMORY)
        del fields["output_start"]
        fields["queued"] = len(fields.pop("prompts"))
        return fields

    def final_record(self) -> dict[str, Any]:
        """Return what the client of a run is told at its end."""
        return {**self.public(), "removed": not os.path.isdir(self.directory)}
