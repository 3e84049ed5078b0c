"""Builds the rules against which the gate checks a task's work."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate.host_setup.discovery import HostSetup
from agentguard.gate.host_setup.tracer import MAX_SCRIPT_BYTES
from agentguard.gate.quarantine import Quarantine
from agentguard.git import working_copy
from agentguard.git.command import Git
from agentguard.git.repository import read_config

# libgit2 is slow to load, and many tasks change nothing: what uses it is imported when needed.
if TYPE_CHECKING:
    from agentguard.gate.check import GateRules


def gate_rules_of(task: Task, frozen: TaskConfig, user: Git) -> "GateRules":
    """Build a task's gate rules from the user's present set-up, keeping the paths protected at the task's start."""
    from agentguard.gate.check import GateRules
    from agentguard.gate.clean_filters import CleanFilters

    config = read_config(user)
    setup = HostSetup(user, frozen.common_dir, user.env, _branch_texts(task, user))
    found = setup.ask_all(config, frozen.policy, frozen.protected)
    has_checkout = user.directory != frozen.common_dir
    return GateRules(
        base=task.base,
        trusted=task.gate_state.trusted,
        rules=found.rules,
        released=task.gate_state.released,
        ignored=functools.partial(working_copy.ignored, user) if has_checkout else lambda paths: (),
        has_commit=functools.cache(functools.partial(working_copy.submodule_has, user)),
        imports=found.imports,
        root_is_on_path=found.root_is_on_path,
        clean_filters=CleanFilters(user, config) if frozen.policy.filesystem.hold_unfiltered else None,
    )


def _branch_texts(task: Task, user: Git) -> Callable[[str], list[str]]:
    """Return a reader of the texts that a held script has on the task's branch, which need not be the checkout's."""
    from agentguard.gate.trees import Trees, node_of

    @functools.cache
    def quarantine() -> Trees:
        return Trees(Quarantine(user, os.path.join(task.directory, "store"), task.history).directory)

    def texts(path: str) -> list[str]:
        trees, released = quarantine(), task.gate_state.released.get(path, [])[-1:]
        nodes = [trees.file_at(trees.of_commit(task.base), path), *map(node_of, released)]
        return [os.fsdecode(trees.content(node, MAX_SCRIPT_BYTES)) for node in nodes if node and not node.is_link]

    return texts
