"""Takes an export through the gate to the task's branch, and updates the task's record. All calls block."""

import contextlib
import copy
import io
import os

import msgspec

from agentguard.daemon.export.gate_rules import gate_of, worker_for
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError, WrongStateError
from agentguard.gate import recheck, update_branch
from agentguard.gate import worker_messages as messages
from agentguard.gate.quarantine import Quarantine
from agentguard.gate.session import Gate
from agentguard.gate.vetted_store import VettedStore
from agentguard.gate.worker_client import Worker
from agentguard.git import lfs
from agentguard.git.command import Git, submit
from agentguard.git.repository import user_git

_MAX_HASHES_BYTES = 32 * 1024**2


def find_user_repo_git(task: Task, frozen: TaskConfig) -> Git | None:
    """Return git in the task's checkout. If that was a linked worktree and is gone, in the repository behind it."""
    main, name = os.path.split(frozen.common_dir)
    places = (task.repository, *([main] if name == ".git" else []))
    found = next((place for place in places if os.path.lexists(os.path.join(place, ".git"))), frozen.common_dir)
    return user_git(frozen.env, found, frozen.umask) if os.path.isdir(frozen.common_dir) else None


def user_repo_git(task: Task, frozen: TaskConfig) -> Git:
    """Return git in the task's repository, or raise AgentGuardError if that is gone."""
    if user := find_user_repo_git(task, frozen):
        return user
    raise AgentGuardError(
        f"the repository of {task.name} is no longer at {task.repository}.",
        f"If you have moved it, run this in its new place, and all its tasks follow: agentguard sync {task.name}",
    )


def vetted_store_of(task: Task, user: Git, worker: Worker) -> VettedStore:
    """Open the task's vetted store, with the results of its earlier checks."""
    store, gate_state = VettedStore(user, task.vetted_store, task.history), task.gate_state
    earlier = (gate_state.vetted, gate_state.start, gate_state.taken, gate_state.taken_start)
    store.fetch_missing(worker, earlier, [task.base, *gate_state.trusted])
    return store


def branch_tip(task: Task, user: Git) -> str:
    """Return the tip of the task's branch, or raise an error that says why there is none."""
    if not task.branch:
        if task.state == State.FINISHED:
            raise AgentGuardError(
                f"{task.name} has no branch: it changed nothing.", f"To go on: agentguard resume {task.name}"
            )
        if task.state == State.RUNNING:
            raise WrongStateError(
                f"{task.name} is running, and has committed nothing yet.",
                f"Have it commit, or end it, which commits its files: agentguard stop {task.name}",
            )
        raise AgentGuardError(f"{task.name} has no branch: it is {task.state}.", f"See `agentguard diff {task.name}`.")
    if not (tip := user.commit(f"refs/heads/{task.branch}")):
        raise AgentGuardError(
            f"the branch {task.branch} has been deleted.", f"To get it back: agentguard resume {task.name} -- true"
        )
    return tip


class GateSetup:
    """Starts a worker and reads the user's set-up in other threads, so that this can overlap with an export."""

    def __init__(self, task: Task, frozen: TaskConfig) -> None:
        self._task, self._state = task, copy.deepcopy(_gate_input(task))
        self.worker = worker = worker_for(task, frozen)
        submit(worker.start)  # its first request meets any error again
        self.gate = submit(lambda: gate_of(task, frozen, user_repo_git(task, frozen), worker))

    def is_current(self) -> bool:
        """Tell whether no request has changed what the gate's rules and the worker's input were made from."""
        return self._state == _gate_input(self._task)


def _gate_input(task: Task) -> object:
    """Return a task's gate state, without what an export itself notes there of the agent's HOME."""
    return task.base, msgspec.structs.replace(task.gate_state, memory=[], conversations=[])


def receive(task: Task, frozen: TaskConfig, pack: str, tip: str, early: GateSetup | None = None) -> None:
    """Take an exported pack into the quarantine, and publish its tip."""
    setup = early if early and early.is_current() else GateSetup(task, frozen)
    with setup.worker as worker:
        Quarantine(task.quarantine).receive(worker, pack, tip)
        if (earlier := task.gate_state.exported) and _is_same_work(
            worker, earlier, tip, unfinished=bool(task.unfinished)
        ):
            tip = earlier
        task.gate_state.received = tip
        publish_through(setup.gate.result(), task, tip)
        task.gate_state.received = None


def _is_same_work(worker: Worker, earlier: str, tip: str, *, unfinished: bool) -> bool:
    """Tell whether an export only repeats the one before.

    A resumed task that changed nothing saves the same uncommitted work again. And an unfinished operation may have
    stashed or staged what was uncommitted before it began.
    """
    one, other = (worker.call(messages.Summarize(oid), messages.CommitSummary) for oid in (earlier, tip))
    if one.is_leftover and other.is_leftover and (one.tree, one.parents) == (other.tree, other.parents):
        return True
    heads = [commit.parents if commit.is_leftover else [oid] for commit, oid in ((one, earlier), (other, tip))]
    return unfinished and heads[0] == heads[1]


def publish(task: Task, frozen: TaskConfig, exported: str) -> None:
    """Run the gate on the commit `exported`, put the result on the task's branch, and update the task's fields."""
    with worker_for(task, frozen) as worker:
        publish_through(gate_of(task, frozen, user_repo_git(task, frozen), worker), task, exported)


def publish_through(gate: Gate, task: Task, exported: str) -> None:
    """Do what `publish` does, with a gate that is set up already."""
    worker, user, gate_state, quarantine = gate.worker, gate.user, task.gate_state, Quarantine(task.quarantine)
    if (interrupted := gate_state.delivering) and interrupted != exported:
        # Otherwise what a killed daemon has put on the branch would pass for the user's commits.
        with contextlib.suppress(AgentGuardError):
            publish_through(gate, task, interrupted)
    with quarantine.new_list() as file:
        verdict = gate.check(exported, file)
        held_list = quarantine.keep_list("held", file)
    store = vetted_store_of(task, user, worker)
    store.fetch(worker, [verdict.tip, verdict.start], [task.base, *gate_state.trusted])
    describing = submit(lambda: worker.call(messages.Describe(verdict.start, verdict.tip), messages.DiffStat))
    recheck.check_commits(store.git, verdict.tip, gate.rules, worker.raise_if_ended)
    change = describing.result()
    _deliver_large_files(gate, task, verdict.tip)
    last = None
    if gate_state.vetted and task.tip:
        last = update_branch.Delivered(gate_state.vetted, task.tip, same_work=exported == gate_state.exported)
    if kept := update_branch.keep_dropped(store, user, task.branch_name, gate_state.user_commits, verdict.tip):
        task.your_commits, gate_state.user_commits = kept, []
    task.tip = update_branch.deliver(gate, store, task.branch_name, verdict.tip, last)
    task.branch = task.branch_name
    if gate_state.vetted != verdict.tip:
        gate_state.squashed, task.merged = None, False
    gate_state.delivering = None
    gate_state.exported, gate_state.vetted, gate_state.start = exported, verdict.tip, verdict.start
    quarantine.drop_lists("held", (held_list, gate_state.held_list))  # the stored record still names the old one
    gate_state.held_list = held_list
    task.held, task.held_reasons, task.held_count = list(verdict.held), verdict.held, verdict.held_count
    task.flagged, task.flagged_count = verdict.flagged, verdict.flagged_count
    task.commits = verdict.commits
    task.files_changed, task.insertions, task.deletions = change


def _deliver_large_files(gate: Gate, task: Task, tip: str) -> None:
    if os.path.isdir(task.large_files) and os.listdir(task.large_files):
        hashes = io.BytesIO()
        gate.worker.call(messages.LargeFiles(task.base, tip), None, out=hashes, most=_MAX_HASHES_BYTES)
        hashes.seek(0)
        lfs.deliver(task.large_files, gate.user, (os.fsdecode(line).strip() for line in hashes))
