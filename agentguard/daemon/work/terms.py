"""Builds the rules against which the gate checks a task's work."""

import functools
from typing import TYPE_CHECKING

from agentguard.daemon.state.frozen import Frozen
from agentguard.daemon.state.task import Task
from agentguard.workspace import checkout
from agentguard.workspace.git import Git

# libgit2 is slow to load, and many tasks change nothing: what uses it is imported when needed.
if TYPE_CHECKING:
    from agentguard.workspace.gate import Terms


def terms_of(task: Task, frozen: Frozen, user: Git) -> "Terms":
    from agentguard.workspace.gate import Terms

    has_checkout = user.directory != frozen.common_dir
    ignored = functools.partial(checkout.ignored, user) if has_checkout else lambda paths: ()
    has_commit = functools.cache(functools.partial(checkout.submodule_has, user))
    return Terms(task.base, task.standing.trusted, frozen.protected, task.standing.released, ignored, has_commit)
