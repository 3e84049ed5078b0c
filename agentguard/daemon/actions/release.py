"""`release`: show held changes, and let exactly that content through the gate."""

import asyncio
import os
from typing import IO, Any

from agentguard import paths
from agentguard.daemon.actions.preconditions import require_at_rest
from agentguard.daemon.service import Service
from agentguard.daemon.state.frozen import Frozen
from agentguard.daemon.state.task import Task
from agentguard.daemon.work import deliver
from agentguard.errors import Failure

_Notes = dict[str, Any]


class Release:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._database = service.database

    async def show_release(self, name: str, wanted: list[str], cwd: str, out: IO[bytes]) -> _Notes:
        """Write the held changes that `wanted` names. Returns their paths, and the export that they are in."""
        async with self._service.exclusive(name) as task:
            require_at_rest(task)
            chosen = sorted({path for one in wanted for path in _held_at(task, one, cwd)})
            store, standing = deliver.store_of(task, self._database.frozen(task)), task.standing
            assert standing.exported and standing.vetted
            await asyncio.to_thread(store.write_full_diff, standing.vetted, standing.exported, out, chosen)
            return {"held": {path: task.held_reasons[path] for path in chosen}, "exported": standing.exported}

    async def release(self, name: str, chosen: list[str], exported: str) -> Task:
        """Let through what `show_release` showed, and nothing that has come since."""
        async with self._service.exclusive(name) as task:
            require_at_rest(task)
            if task.standing.exported != exported:
                raise Failure(f"{name} has changed since that was shown.", "Run the release again.")
            await asyncio.to_thread(_release, task, self._database.frozen(task), chosen, exported)
            self._database.save(task)
            content = {path: task.standing.released[path][-1] for path in chosen}
            self._service.auditor.write(task, "release", content=content, tip=task.tip)
            return task


def _held_at(task: Task, wanted: str, cwd: str) -> list[str]:
    """A path is taken as the task lists it, or else from where the user stands. A directory names all in it."""
    for place in (os.path.join(task.repository, wanted), os.path.join(os.path.realpath(cwd), wanted)):
        inside = (path for path in task.held if paths.is_within(f"{task.repository}/{path}", os.path.normpath(place)))
        if found := list(inside):
            return found
    held = f"Held: {', '.join(task.held[:10])}." if task.held else "Nothing is held."
    raise Failure(f"{wanted} is not held in {task.name}.", held)


def _release(task: Task, frozen: Frozen, chosen: list[str], exported: str) -> None:
    from agentguard.workspace.trees import Trees, content_id

    store = deliver.store_of(task, frozen)
    trees = Trees(store.directory)
    for path in chosen:
        task.standing.released.setdefault(path, []).append(content_id(trees.file_at(trees.of_commit(exported), path)))
    deliver.publish(task, frozen, store, exported)
