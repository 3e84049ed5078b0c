"""`release`: show held changes, and let exactly that content through the gate."""

import asyncio
import logging
import os
import sqlite3
from typing import IO, Any

from agentguard import paths
from agentguard.audit import chain
from agentguard.daemon.export import publish_branch
from agentguard.daemon.export.gate_rules import gate_rules_of
from agentguard.daemon.operations.preconditions import require_at_rest
from agentguard.daemon.state import release_journal
from agentguard.daemon.state.release_journal import PendingRelease
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, WrongStateError

_Notes = dict[str, Any]

_log = logging.getLogger(__name__)


class Release:
    """Shows and releases held changes, with a journal so that a later daemon can finish a release."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._database = manager.database

    async def show_release(self, name: str, wanted: list[str], cwd: str, out: IO[bytes]) -> _Notes:
        """Write the held changes that `wanted` names. Return their paths, and the export that they are in."""
        async with self._manager.exclusive(name) as task:
            require_at_rest(task)
            chosen = sorted({path for one in wanted for path in _held_at(task, one, cwd)})
            quarantine, gate_state = publish_branch.quarantine_of(task, self._database.frozen(task)), task.gate_state
            assert gate_state.exported and gate_state.vetted
            await asyncio.to_thread(quarantine.write_full_diff, gate_state.vetted, gate_state.exported, out, chosen)
            return {"held": {path: task.held_reasons[path] for path in chosen}, "exported": gate_state.exported}

    async def release(self, name: str, chosen: list[str], exported: str) -> Task:
        """Let through what `show_release` showed, and nothing that has come since."""
        async with self._manager.exclusive(name) as task:
            require_at_rest(task)
            if task.gate_state.exported != exported or not set(chosen) <= set(task.held):
                raise WrongStateError(f"{name} has changed since that was shown.", "Run the release again.")
            frozen = self._database.frozen(task)
            released = await asyncio.to_thread(_with_releases, task, frozen, chosen, exported)
            pending = PendingRelease(exported=exported, released=released, audit_size=self._audit_size(task))
            release_journal.write(task, pending)
            try:
                await asyncio.to_thread(_publish, task, frozen, pending)
            except AgentGuardError:
                release_journal.remove(task)  # the branch has not moved
                raise
            self._record(task, pending)
            return task

    def recover(self) -> None:
        """Finish the releases that an earlier daemon began. It blocks, so that no request sees one half done."""
        for name in release_journal.task_names(self._manager.data_dir):
            try:
                task = self._manager.task(name)
                pending = release_journal.read(task)
                if task.gate_state.exported != pending.exported:
                    release_journal.remove(task)
                    continue
                _publish(task, self._database.frozen(task), pending)
                self._record(task, pending)
            except (AgentGuardError, OSError, ValueError, sqlite3.Error) as error:
                _log.warning("cannot finish the release in %s: %s", name, error)

    def _record(self, task: Task, pending: PendingRelease) -> None:
        self._database.save(task)
        content = {path: contents[-1] for path, contents in pending.released.items()}
        is_logged = self._is_logged(task, pending)
        if is_logged or self._manager.auditor.write(task, "release", content=content, tip=task.tip):
            release_journal.remove(task)

    def _audit_size(self, task: Task) -> int:
        try:
            return os.path.getsize(self._manager.auditor.files(task.name)[-1])
        except (AgentGuardError, FileNotFoundError):
            return 0

    def _is_logged(self, task: Task, pending: PendingRelease) -> bool:
        if self._audit_size(task) <= pending.audit_size:
            return False
        with open(self._manager.auditor.files(task.name)[-1], "rb") as log:
            log.seek(pending.audit_size)
            return any(record and record["event"] == "release" for record in map(chain.read, log))


def _held_at(task: Task, wanted: str, cwd: str) -> list[str]:
    """Return the held paths at or below `wanted`, which is relative to the repository's root or else to `cwd`."""
    for place in (os.path.join(task.repository, wanted), os.path.join(os.path.realpath(cwd), wanted)):
        inside = (path for path in task.held if paths.is_within(f"{task.repository}/{path}", os.path.normpath(place)))
        if found := list(inside):
            return found
    held = f"Held: {', '.join(task.held[:10])}." if task.held else "Nothing is held."
    raise AgentGuardError(f"{wanted} is not held in {task.name}.", held)


def _with_releases(task: Task, frozen: TaskConfig, chosen: list[str], exported: str) -> dict[str, list[str]]:
    """Return the releases of each chosen path with this one added. A file passes through its clean filter first."""
    from agentguard.gate.clean_filters import cleaned_from
    from agentguard.gate.trees import Trees, content_id

    quarantine = publish_branch.quarantine_of(task, frozen)
    trees = Trees(quarantine.directory)
    tree, accepted = trees.of_commit(exported), [trees.of_tree(task.gate_state.start), trees.of_commit(task.base)]
    nodes = {path: trees.file_at(tree, path) for path in chosen}
    added = {path: [content_id(node)] for path, node in nodes.items()}
    if filters := gate_rules_of(task, frozen, publish_branch.user_repo_git(task, frozen)).clean_filters:
        for path, name in filters.unfiltered(quarantine.git, trees, nodes, accepted, tree).items():
            if node := nodes[path]:
                added[path] = [cleaned_from(node), filters.clean(quarantine.git, path, node, name)]
    return {path: [*task.gate_state.released.get(path, ()), *contents] for path, contents in added.items()}


def _publish(task: Task, frozen: TaskConfig, pending: PendingRelease) -> None:
    task.gate_state.released |= pending.released
    publish_branch.publish(task, frozen, publish_branch.quarantine_of(task, frozen), pending.exported)
