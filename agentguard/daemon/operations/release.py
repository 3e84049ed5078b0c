"""`release`: show held changes, and let exactly that content through the gate."""

import asyncio
import hashlib
import logging
import os
import sqlite3
from typing import IO, Any

import msgspec

from agentguard import paths
from agentguard.audit import chain
from agentguard.daemon.export import held_memory, publish_branch, releasing
from agentguard.daemon.export.gate_rules import gate_of, held_of, worker_for
from agentguard.daemon.operations.preconditions import require_at_rest
from agentguard.daemon.state import release_journal
from agentguard.daemon.state.release_journal import PendingRelease
from agentguard.daemon.state.task import HELD_MEMORY, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, WrongStateError
from agentguard.gate import path_lists
from agentguard.gate import worker_messages as messages
from agentguard.gate.vetted_store import VettedStore

_Notes = dict[str, Any]

_log = logging.getLogger(__name__)


class Release:
    """Shows and releases held changes, with a journal so that a later daemon can finish a release."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._database = manager.database

    async def show_release(self, name: str, wanted: list[str], cwd: str, out: IO[bytes]) -> _Notes:
        """Write the held changes that `wanted` names. Return their selections, and the export that they are in."""
        async with self._manager.exclusive(name) as task:
            require_at_rest(task)
            return await asyncio.to_thread(_show_all, task, self._database.frozen(task), wanted, cwd, out)

    async def release(self, name: str, chosen: list[str], exported: str) -> Task:
        """Let through what `show_release` showed, and nothing that has come since."""
        async with self._manager.exclusive(name) as task:
            require_at_rest(task)
            frozen, in_memory = self._database.frozen(task), set(chosen).intersection(task.gate_state.memory)
            on_host = await asyncio.to_thread(held_memory.changes, task, frozen, in_memory)
            chosen = [one for one in chosen if one not in in_memory]
            is_held = task.gate_state.held_list or set(chosen) <= set(task.held)  # the worker selects from a list
            if token(task, on_host) != exported or not is_held or not (chosen or on_host):
                raise WrongStateError(f"{name} has changed since that was shown.", "Run the release again.")
            if chosen:
                await self._release_to_branch(task, frozen, chosen)
            if on_host:
                await self._release_to_host(task, on_host)
            return task

    async def _release_to_branch(self, task: Task, frozen: TaskConfig, chosen: list[str]) -> None:
        assert task.gate_state.exported
        new = await asyncio.to_thread(_new_releases, task, frozen, chosen)
        pending = PendingRelease(
            exported=task.gate_state.exported, audit_size=self._audit_size(task), **msgspec.structs.asdict(new)
        )
        release_journal.write(task, pending)
        try:
            await asyncio.to_thread(_publish, task, frozen, pending)
        except AgentGuardError:
            release_journal.remove(task)  # the branch has not moved
            raise
        self._record(task, pending)

    async def _release_to_host(self, task: Task, changes: list[held_memory.HostChange]) -> None:
        """Write the agent's memory. The audit record comes first, and a release that is cut short can be repeated."""
        content = {one.name: "" if one.new is None else hashlib.sha256(one.new).hexdigest() for one in changes}
        self._manager.auditor.write(task, "release", content=content, tip=task.tip)
        try:
            await asyncio.to_thread(held_memory.write, task, changes)
        finally:
            self._database.save(task)

    async def recover(self) -> None:
        """Finish the releases that an earlier daemon began. Await it before serving, so that none is seen half done."""
        for name in release_journal.task_names(self._manager.data_dir):
            try:
                task = self._manager.task(name)
                pending = release_journal.read(task)
                if task.gate_state.exported != pending.exported:
                    release_journal.remove(task)
                    continue
                await asyncio.to_thread(_publish, task, self._database.frozen(task), pending)
                self._record(task, pending)
            except (AgentGuardError, OSError, ValueError, sqlite3.Error) as error:
                _log.warning("cannot finish the release in %s: %s", name, error)

    def _record(self, task: Task, pending: PendingRelease) -> None:
        self._database.save(task)
        content = {path: contents[-1] for path, contents in pending.released.items()}
        listed = {"selections": pending.selections, "list": pending.path_list} if pending.path_list else {}
        is_logged = self._is_logged(task, pending)
        if is_logged or self._manager.auditor.write(task, "release", content=content, tip=task.tip, **listed):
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


def _selections(task: Task, place: str) -> list[str]:
    """Return the selections that an absolute path may mean: a file, or a directory."""
    if paths.is_within(task.repository, place := os.path.normpath(place)):
        return [path_lists.EVERYTHING]
    inner = os.path.relpath(place, task.repository)
    return [inner, f"{inner}/"] if paths.is_within(place, task.repository) else []


def token(task: Task, on_host: list[held_memory.HostChange]) -> str:
    """Return what stands for all that a release shows: the export, and any changes to the host's files."""
    return f"{task.gate_state.exported}{f' {held_memory.token(on_host)}' if on_host else ''}"


def _show_all(task: Task, frozen: TaskConfig, wanted: list[str], cwd: str, out: IO[bytes]) -> _Notes:
    """Write the held changes that `wanted` names, of the branch and then of the agent's memory."""
    in_memory = {one: held_memory.select(task, one, cwd) for one in wanted}
    on_host = held_memory.changes(task, frozen, sorted({name for names in in_memory.values() for name in names}))
    optional = {one for one, names in in_memory.items() if names}
    held = _show(task, frozen, wanted, cwd, out, optional) if task.held or len(optional) < len(in_memory) else {}
    out.write(b"".join(map(held_memory.diff, on_host)))
    return {"held": held | {one.name: HELD_MEMORY for one in on_host}, "exported": token(task, on_host)}


def _show(
    task: Task, frozen: TaskConfig, wanted: list[str], cwd: str, out: IO[bytes], optional: set[str]
) -> dict[str, str]:
    """Write the held changes at or below each path, which is relative to the repository's root or else to `cwd`."""
    bases, gate_state, chosen = (task.repository, os.path.realpath(cwd)), task.gate_state, []
    meanings = {one: [_selections(task, os.path.join(base, one)) for base in bases] for one in wanted}
    asked = [selection for both in meanings.values() for selections in both for selection in selections]
    with worker_for(task, frozen) as worker:
        numbers = worker.call(messages.SelectHeld(held_of(task), asked), set[int]) if task.held else ()
        found = {selection for number, selection in enumerate(asked) if number in numbers}
        for one, both in meanings.items():
            if not (some := next(filter(None, map(found.intersection, both)), None)):
                if one in optional:
                    continue
                names = [*task.held, *gate_state.memory]
                held = f"Held: {', '.join(names[:10])}." if names else "Nothing is held."
                raise AgentGuardError(f"{one} is not held in {task.name}.", held)
            chosen += sorted(some)
        if not chosen:
            return {}
        assert gate_state.exported and gate_state.vetted
        request = messages.HeldDiff(gate_state.vetted, gate_state.exported, held_of(task), chosen)
        by_path, shown = worker.call(request, tuple[bool, messages.Reasons], out=out)
    releasing.require_selected(shown, set(chosen))
    return dict(shown) if by_path else {one: shown.get(one, "it is one of many") for one in chosen}


def _new_releases(task: Task, frozen: TaskConfig, selections: list[str]) -> releasing.NewReleases:
    user = publish_branch.user_repo_git(task, frozen)
    with worker_for(task, frozen) as worker:
        store = VettedStore(user, task.vetted_store, task.history)
        return releasing.of_held(gate_of(task, frozen, user, worker), task, store.git, selections)


def _publish(task: Task, frozen: TaskConfig, pending: PendingRelease) -> None:
    new = releasing.NewReleases(released=pending.released, path_list=pending.path_list, selections=pending.selections)
    new.add_to(task)
    publish_branch.publish(task, frozen, pending.exported)
