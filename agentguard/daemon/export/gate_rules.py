"""Sets up the gate for one job of a task: its worker, and the rules against which that checks the work."""

import functools
import io
import os
from collections.abc import Callable

import msgspec

from agentguard.daemon.export import worker_pool
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate import clean_filters, path_lists
from agentguard.gate import worker_messages as messages
from agentguard.gate.host_setup.context import MAX_SCRIPT_BYTES
from agentguard.gate.host_setup.discovery import HostSetup
from agentguard.gate.rules import GateRules
from agentguard.gate.session import Gate
from agentguard.gate.symlinks import links_in
from agentguard.gate.worker_client import Worker
from agentguard.git.command import Git
from agentguard.git.objects import TreeReader
from agentguard.git.repository import read_config


def worker_for(task: Task, frozen: TaskConfig) -> Worker:
    """Return a worker that can read the task's history, and all that it has exported."""
    return worker_pool.current().worker(task, frozen, task.quarantine, task.vetted_store)


def held_of(task: Task) -> messages.Held:
    return messages.Held(task.held_reasons, task.gate_state.held_list)


def gate_of(task: Task, frozen: TaskConfig, user: Git, worker: Worker) -> Gate:
    """Build a task's gate from the user's present set-up, keeping the paths protected at the task's start."""
    config, gate_state, history = read_config(user), task.gate_state, user.own(task.history)
    releases = GateRules(
        task.base,
        trusted=gate_state.trusted,
        released=gate_state.released,
        released_list=gate_state.released_list,
        released_selections=gate_state.released_selections,
    )
    setup = HostSetup(user, frozen.common_dir, user.env, _branch_texts(history, worker, releases))
    found = setup.ask_all(config, frozen.policy, frozen.protected)
    outside = [name for name in clean_filters.drivers(config) if name not in frozen.filters]
    rules = msgspec.structs.replace(
        releases,
        links={oid: links_in(history, oid) for oid in filter(None, (task.base, *gate_state.trusted))},
        rules=found.rules,
        imports=found.imports,
        root_is_on_path=found.root_is_on_path,
        hold_ignored=user.directory != frozen.common_dir,
        filter_drivers=outside if frozen.policy.filesystem.hold_unfiltered else None,
    )
    return Gate(worker, user, rules, task.history)


def _branch_texts(history: Git, worker: Worker, rules: GateRules) -> Callable[[str], list[str]]:
    """Return a reader of the texts that a held script has on the task's branch, which need not be the checkout's."""

    @functools.cache
    def texts(path: str) -> list[str]:
        released = io.BytesIO()
        if path in rules.released or path_lists.is_selected(path, rules.released_selections):
            request = messages.ReleasedText(path, MAX_SCRIPT_BYTES, rules)
            worker.call(request, None, out=released, most=MAX_SCRIPT_BYTES)
        at_base = TreeReader(history).small_file(rules.base, path, MAX_SCRIPT_BYTES) if rules.base else b""
        return [os.fsdecode(at_base), os.fsdecode(released.getvalue())]

    return texts
