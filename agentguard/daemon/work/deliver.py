"""From a checked export to the task's branch and its record. All of it blocks."""

import os

from agentguard.daemon.state.frozen import Frozen
from agentguard.daemon.state.task import Task
from agentguard.daemon.work.terms import terms_of
from agentguard.workspace import lfs
from agentguard.workspace.git import Git
from agentguard.workspace.repository import user_git
from agentguard.workspace.store import Store


def user_of(task: Task, frozen: Frozen) -> Git:
    """git in the task's checkout. If that was a linked worktree and is gone, in the repository behind it."""
    main, name = os.path.split(frozen.common_dir)
    places = (task.repository, *([main] if name == ".git" else []))
    found = next((place for place in places if os.path.lexists(os.path.join(place, ".git"))), frozen.common_dir)
    return user_git(frozen.env, found, frozen.umask)


def store_of(task: Task, frozen: Frozen) -> Store:
    return Store(user_of(task, frozen), os.path.join(task.directory, "store"), task.history)


def receive(task: Task, frozen: Frozen, pack: str, tip: str) -> None:
    store, earlier = store_of(task, frozen), task.standing.exported
    store.receive(pack, tip)
    # A resumed task that changed nothing saves the same uncommitted work again.
    publish(task, frozen, store, earlier if earlier and store.is_same_leftover(earlier, tip) else tip)


def publish(task: Task, frozen: Frozen, store: Store, exported: str) -> None:
    from agentguard.workspace import delivery, gate

    user, standing = user_of(task, frozen), task.standing
    terms = terms_of(task, frozen, user)
    verdict = gate.vet(store.git, exported, terms)
    change = store.describe(verdict.start, verdict.tip)
    lfs.deliver(store.git, task.large_files, user, task.base, verdict.tip)
    last = delivery.Delivered(standing.vetted, task.tip) if standing.vetted and task.tip else None
    task.tip = delivery.deliver(store, user, task.branch_name, verdict.tip, last, terms)
    task.branch = task.branch_name
    if standing.vetted != verdict.tip:
        standing.squashed = None
    standing.exported, standing.vetted, standing.start = exported, verdict.tip, verdict.start
    task.held, task.held_reasons, task.flagged = list(verdict.held), verdict.held, verdict.flagged
    task.commits = verdict.commits
    task.files_changed, task.insertions, task.deletions = change
