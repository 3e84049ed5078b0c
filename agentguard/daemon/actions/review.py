"""Looking at a task's work, and taking it: `diff`, `merge`, `apply`, `open` and `sync`."""

import asyncio
import os
import tempfile
from dataclasses import replace
from typing import IO, Any

from agentguard.channel import ChannelClosed
from agentguard.daemon.actions.guests import guest_of
from agentguard.daemon.actions.preconditions import require_at_rest, require_exported
from agentguard.daemon.planning.request import Caller
from agentguard.daemon.service import Service
from agentguard.daemon.state import reports
from agentguard.daemon.state.frozen import Frozen
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import Task
from agentguard.daemon.work import deliver, export
from agentguard.daemon.work.terms import terms_of
from agentguard.errors import Failure
from agentguard.workspace import branch, lfs, mirror, patterns
from agentguard.workspace.git import Git
from agentguard.workspace.repository import Repository, discover
from agentguard.workspace.scratch import scratch
from agentguard.workspace.store import Store

_Notes = dict[str, Any]


class Review:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._database = service.database

    async def diff(self, name: str, out: IO[bytes], *, stat: bool) -> _Notes:
        """Write all that the task has changed, held paths too. Returns what to say about it."""
        async with self._service.exclusive(name) as task:
            frozen = self._database.frozen(task)
            if (session := self._service.session(name)) and task.state == State.RUNNING:
                with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as directory:
                    pack = os.path.join(directory, "export.pack")
                    try:
                        async with session.aside(export.request(task, frozen, session.view, running=True)) as frames:
                            tip = (await export.receive(frames, pack, os.path.join(directory, "lfs"))).tip
                        return await asyncio.to_thread(_diff_now, task, frozen, pack, tip, out, stat)
                    except (ChannelClosed, TimeoutError) as error:
                        if task.state == State.RUNNING and not session.ending:
                            raise Failure(f"cannot look into {name}: {error}.", "Try again.") from None
                await self._service.wait(task)
            require_exported(task)
            if exported := task.standing.exported:
                store, first = deliver.store_of(task, frozen), [*task.held, *task.flagged]
                await asyncio.to_thread(store.write_diff, task.standing.start, exported, out, first=first, stat=stat)
            return {"held": task.held_reasons, "flagged": task.flagged, "left": task.left}

    async def merge(self, name: str, caller: Caller, how: str) -> _Notes:
        """`how` is merge, squash or apply."""
        async with self._service.exclusive(name) as task:
            require_at_rest(task)
            outcome = await asyncio.to_thread(_merge, task, self._database.frozen(task), caller, how)
            self._database.save(task)
            self._service.auditor.write(task, "merge", **{key: outcome[key] for key in ("how", "into", "head")})
            return {**outcome, "task": task.public()}

    async def open(self, name: str) -> str:
        async with self._service.exclusive(name) as task:
            user = deliver.user_of(task, self._database.frozen(task))
            await asyncio.to_thread(_branch_tip, task, user)
            return await asyncio.to_thread(branch.open_worktree, user, task.branch_name, task.opened)

    async def sync(self, name: str, caller: Caller) -> _Notes:
        service = self._service
        async with service.exclusive(name) as task:
            if task.scratch:
                raise Failure(f"{name} has no repository.", "Give its Sandbox one.")
            frozen = self._database.frozen(task)
            directory = deliver.user_of(task, frozen).directory
            repository = await asyncio.to_thread(discover, directory, caller.env, caller.umask, None, frozen.base_ref)
            await asyncio.to_thread(mirror.lend_objects, service.mirrors, repository, task.history)
            standing, known = task.standing, mirror.history_refs(task.history)
            old = known | standing.unsynced
            moved = {ref: (old.get(ref), oid) for ref, oid in repository.refs.items() if old.get(ref) != oid}
            for tip in set(repository.trusted).difference(standing.trusted, [task.base]):
                await asyncio.to_thread(lfs.lend, repository, repository.git.own(task.history), tip)
                standing.trusted.append(tip)
            # Recorded before the guest can build on them, or the gate would take them for its work.
            self._database.save(task)
            kept = await self._move_refs(task, frozen, moved) if moved else []
            mirror.write_refs(task.history, known | dict(repository.refs))
            standing.unsynced = {ref: moved[ref][0] for ref in kept if ref in moved}
            self._database.save(task)
            return {"updated": sorted(moved.keys() - set(kept)), "kept": kept}

    async def _move_refs(self, task: Task, frozen: Frozen, moved: dict[str, tuple[str | None, str]]) -> list[str]:
        try:
            async with (
                guest_of(self._service, task, frozen) as ask,
                ask(op="sync", refs=moved, changed=task.history) as frames,
            ):
                return (await reports.expect(frames, reports.Synced)).kept
        except (ChannelClosed, TimeoutError) as error:
            raise Failure(f"cannot update the refs of {task.name}: {error}.", "Try again.") from None


def _branch_tip(task: Task, user: Git) -> str:
    if not task.branch:
        if task.state == State.FINISHED:
            raise Failure(f"{task.name} has no branch: it changed nothing.", f"To go on: agentguard resume {task.name}")
        raise Failure(f"{task.name} has no branch: it is {task.state}.", f"See `agentguard diff {task.name}`.")
    if not (tip := user.commit(f"refs/heads/{task.branch}")):
        raise Failure(
            f"the branch {task.branch} has been deleted.", f"To get it back: agentguard resume {task.name} -- true"
        )
    return tip


def _diff_now(task: Task, frozen: Frozen, pack: str, tip: str | None, out: IO[bytes], stat: bool) -> _Notes:
    from agentguard.workspace import gate

    if not tip:
        return {"held": {}, "flagged": {}, "left": []}
    user = deliver.user_of(task, frozen)
    store = Store(user, os.path.dirname(pack), task.history)
    store.receive(pack, tip)
    verdict = gate.vet(store.git, tip, terms_of(task, frozen, user))
    store.write_diff(verdict.start, tip, out, first=[*verdict.held, *verdict.flagged], stat=stat)
    return {"held": verdict.held, "flagged": verdict.flagged, "left": []}


def _target(task: Task, frozen: Frozen, caller: Caller) -> Repository:
    """The checkout that the user stands in, if it is one of the task's repository; else the task's own."""
    try:
        here = discover(caller.cwd, caller.env, caller.umask, None)
        # Not the worktree in which the user is only reading the branch.
        reading = here.root == task.opened or here.base_ref == f"refs/heads/{task.branch_name}"
        if here.common_dir == frozen.common_dir and not reading:
            return here
    except Failure:
        pass
    return discover(deliver.user_of(task, frozen).directory, caller.env, caller.umask, None)


def _merge(task: Task, frozen: Frozen, caller: Caller, how: str) -> _Notes:
    from agentguard.workspace.merge import Merger

    target, standing = _target(task, frozen, caller), task.standing
    user = target.git
    theirs = _branch_tip(task, user)
    assert standing.vetted is not None
    terms = terms_of(task, frozen, user)
    # The user may have pointed git at other hooks since the task began.
    terms = replace(terms, rules=[*terms.rules, *patterns.of_repository(target, caller.env)])
    store = deliver.store_of(task, frozen)
    if how == "merge" and task.from_edits:
        how = "squash"  # or the user's own uncommitted files would be committed with the work
    with scratch(user, task.directory, store.directory, store.history) as bench:
        merger = Merger(
            user, bench, task.name, task.branch_name, theirs, standing.vetted, terms, task.from_edits, standing.taken
        )
        head, files = (None, merger.apply()) if how == "apply" else merger.merge(squash=how == "squash")
    if how != "merge":
        standing.taken = theirs
    if head and how == "squash":
        standing.squashed = (theirs, head)
    return {"how": how, "checkout": target.root, "into": target.base_ref, "head": head, "files": files}
