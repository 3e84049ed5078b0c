"""Pulling, building, listing and removing images."""

import asyncio
import contextlib
import os
from typing import Any

from agentguard import paths
from agentguard.daemon.operations import image_cleanup
from agentguard.daemon.operations.image_jobs import ImageJob
from agentguard.daemon.state import trash
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, InvalidArgumentError
from agentguard.git.repository import discover
from agentguard.policy import image_reference
from agentguard.policy.image_reference import Reference
from agentguard.policy.load import load
from agentguard.policy.schema import Policy
from agentguard.protocol import daemon_requests
from agentguard.protocol.channel import Channel
from agentguard.sandbox.images.store import ImageName, ImageStore
from agentguard.sandbox.microvm import from_store, image, vmm
from agentguard.sandbox.microvm.build import BuildRequest
from agentguard.sandbox.microvm.image import Recipe
from agentguard.sandbox.mounts.tool_roots import MANAGER_VARIABLES

_Fields = dict[str, Any]


class Images:
    """Handles one `image` request."""

    def __init__(self, manager: TaskManager, client: Channel, request: daemon_requests.Image) -> None:
        self._manager, self._client, self._request = manager, client, request
        self._data_dir, self._store = manager.data_dir, ImageStore(manager.data_dir)

    async def answer(self) -> object:
        request = self._request
        if request.action == "ls":
            return await asyncio.to_thread(self._list, image_cleanup.users(self._manager))
        policy, checkout = await asyncio.to_thread(self._policy, self._manager.database.trusted())
        name = policy.microvm.image if request.name is None else request.name
        if request.action == "rm":
            return self._remove(name)
        if not image_reference.is_local_name(name) or name == image_reference.NONE:
            fix = "An image's name has up to 64 letters, digits, dots, dashes and underscores, and is not `none`."
            raise AgentGuardError(f"{name!r} cannot be an image's name.", fix)
        with image_cleanup.workspace(self._manager) as scratch:
            job = ImageJob(self._manager, self._client, request, policy, scratch)
            if request.action == "pull":
                name = await job.pull(self._reference(), request.kernel and self._whole(request.kernel))
            else:
                await job.build(self._order(name, policy, checkout))
        image_cleanup.sweep(self._manager)
        described = await asyncio.to_thread(self._describe, name, image_cleanup.users(self._manager))
        return {**described, "made": job.made, "notices": job.notices}

    def _policy(self, trusted: Any) -> tuple[Policy, str | None]:
        caller, checkout = self._request.caller, None
        with contextlib.suppress(AgentGuardError):
            checkout = discover(caller.cwd, caller.env, caller.umask, None).root
        return load(caller.env, checkout, "", None, {}, trusted).policy, checkout

    def _reference(self) -> Reference:
        try:
            return Reference.parse(text := self._request.reference or "")
        except ValueError as error:
            why = str(error)
            raise InvalidArgumentError(
                f"{text!r} is no reference of an image.", f"{why[0].upper()}{why[1:]}."
            ) from None

    def _whole(self, path: str) -> str:
        caller = self._request.caller
        return os.path.normpath(os.path.join(caller.cwd, paths.expand(path, caller.env)))

    def _order(self, name: str, policy: Policy, checkout: str | None) -> BuildRequest:
        env, request = self._request.caller.env, self._request
        source, kernel = (path and self._whole(path) for path in (request.source, request.kernel))
        sources = (text for credential in policy.credentials.values() for text in credential.sources)
        keys = [self._whole(text.removeprefix("file:")) for text in sources if text.startswith("file:")]
        return BuildRequest(
            recipe=Recipe(name=name, source=source, kernel=kernel, without=tuple(map(self._whole, request.without))),
            folder=image.directory(self._data_dir, name),
            env={variable: env[variable] for variable in ("HOME", "PATH", *MANAGER_VARIABLES) if variable in env},
            checkout=checkout,
            hidden=[self._data_dir, paths.config_dir(env), *keys],
        )

    def _remove(self, text: str) -> _Fields:
        """Remove a name. The image's files go with its last name, or later with the last task that has it."""
        folder = image.directory(self._data_dir, text)
        is_for_vm = image_reference.is_local_name(text) and os.path.isdir(folder)
        named = self._store.lookup(text)
        named = None if is_for_vm and named and named.name != text else named
        if not named and not is_for_vm:
            raise AgentGuardError(f"there is no image named {text}.", "See `agentguard image ls`.")
        self._manager.trash.put(vmm.snapshot_directory(self._data_dir))
        if is_for_vm:
            self._manager.trash.put(folder)
        if not named:
            return {"name": text, "tasks": []}
        self._store.remove_name(named.name)
        image_cleanup.sweep(self._manager)
        return {"name": named.name, "tasks": image_cleanup.users(self._manager).get(named.digest, [])}

    def _list(self, users: dict[str, list[str]]) -> list[_Fields]:
        folder, names = image.directory(self._data_dir), self._store.names()
        for_vms = [one for one in (os.listdir(folder) if os.path.isdir(folder) else ()) if image.read(folder + one)]
        rows = [self._describe(name, users) for name in sorted({*for_vms, *(one.name for one in names)})]
        for digest in sorted(users.keys() - {one.digest for one in names}):
            if stored := self._store.get(digest):
                rows.append({**self._of_root(digest, users), "name": digest, "source": stored.name, "command": None})
        return rows

    def _describe(self, name: str, users: dict[str, list[str]]) -> _Fields:
        named = self._store.lookup(name)
        row = self._of_name(named, users) if named and named.name == name else {"digest": None, "bytes": 0, "tasks": []}
        folder = image.directory(self._data_dir, name)
        found = image.read(folder) if image_reference.is_local_name(name) else None
        if not found or row.get("command", found.recipe.command()) != found.recipe.command():
            return row
        return row | {
            "name": name,
            "source": found.recipe.source,
            "kernel": found.release,
            "built": found.built.isoformat(),
            "bytes": row["bytes"] + trash.disk_used(folder),
            "stale": found.changed() is not None,
            "command": found.recipe.command(),
        }

    def _of_name(self, named: ImageName, users: dict[str, list[str]]) -> _Fields:
        fields = {"name": named.name, "source": named.source, "built": named.made.isoformat(), "command": named.command}
        return self._of_root(named.digest, users) | fields

    def _of_root(self, digest: str, users: dict[str, list[str]]) -> _Fields:
        stored, for_vm = self._store.get(digest), image.read(from_store.folder_of(self._store.root(digest)))
        return {
            "digest": digest,
            "kernel": for_vm and for_vm.release,
            "built": None,
            "bytes": stored.size if stored else 0,
            "stale": not stored,
            "tasks": users.get(digest, []),
        }
