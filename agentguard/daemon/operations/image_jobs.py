"""Pulls and builds images. Other processes read the registry's answers and the layers; this one moves the results."""

import asyncio
import contextlib
import hashlib
import os
import shlex
import socket
import subprocess
from collections.abc import Coroutine
from typing import Any, TypeVar

import msgspec

from agentguard import paths
from agentguard.daemon.operations import image_commands
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.oci.pull import PullRequest, PullResult
from agentguard.policy import image_reference, values
from agentguard.policy.image_reference import Reference
from agentguard.policy.schema import Policy
from agentguard.protocol import daemon_requests, frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.sandbox.base import GUEST_FRAME_LIMIT
from agentguard.sandbox.images import store, unpacker
from agentguard.sandbox.images.store import ImageStore, StoredImage
from agentguard.sandbox.images.unpack_messages import UnpackResult, UnpackSource
from agentguard.sandbox.microvm import from_store, image, initramfs
from agentguard.sandbox.microvm.build import BuildRequest
from agentguard.sandbox.mounts import image_root
from agentguard.sandbox.spec import HostPaths
from agentguard.sandbox.transport.python_bundle import PythonBundle
from agentguard.util.aio import run_until
from agentguard.util.search_path import SearchPath

_T = TypeVar("_T")
_KERNEL_DIRECTORIES = ("/proc", "/sys", "/dev")


class ImageJob:
    """One pull or build. Its drafts are in `scratch`, and a name moves only once its image is whole."""

    def __init__(
        self, manager: TaskManager, client: Channel, request: daemon_requests.Image, policy: Policy, scratch: str
    ) -> None:
        self._manager, self._client, self._request, self._policy = manager, client, request, policy
        self._scratch, self._store = scratch, ImageStore(manager.data_dir)
        self.made: list[str] = []  # the parts that were not there already
        self.notices: list[str] = []

    async def pull(self, reference: Reference, kernel: str | None) -> str:
        """Pull an image, and return the name that it was asked for by."""
        caller, name = self._request.caller, self._request.name
        asked = PullRequest(
            reference=str(reference),
            data_dir=self._manager.data_dir,
            scratch=self._scratch,
            cwd=caller.cwd,
            env=caller.env,
            network=self._policy.network,
            max_bytes=values.size(self._policy.images.max_size),
        )
        pulled = msgspec.convert(await self._call("agentguard.oci.pull", asked), PullResult)
        if not self._store.get(pulled.digest):
            sources = [UnpackSource(self._store.blob(blob), diff_id) for blob, diff_id in pulled.layers]
            result = await self._unpack(sources, "pulled")
            fields: dict[str, Any] = {"env": pulled.env, "labels": pulled.labels, "size": result.size}
            self._add("pulled", StoredImage(digest=pulled.digest, name=str(reference), blobs=pulled.blobs, **fields))
        if not image_root.has_file(self._store.root(pulled.digest).root, "/bin/sh"):
            self.notices.append("The image has no /bin/sh, so no task can run in it.")
        await self._with_kernel(pulled.digest, kernel)
        self._name(str(reference), pulled.digest, str(reference), store.pull_command(str(reference)))
        if name:
            self._name(name, pulled.digest, str(reference), store.pull_command(str(reference), name))
        return name or str(reference)

    async def build(self, order: BuildRequest) -> None:
        """Build from the host's tools, a directory, a tarball or a stored image, and run any commands in that."""
        request, recipe = self._request, order.recipe
        if request.source is None or not recipe.source:
            if request.run:
                raise AgentGuardError("--run needs an image to start from.", "Name one, as in --from debian:12")
            await self._build_for_microvms(order)
            if (named := self._store.lookup(recipe.name)) and named.name == recipe.name:
                self._store.remove_name(recipe.name)
            return
        is_path = os.path.exists(recipe.source)
        source = recipe.source if is_path else request.source
        flags = [word for flag in ("run", "allow") for one in getattr(request, flag) for word in (f"--{flag}", one)]
        command = " ".join([msgspec.structs.replace(recipe, source=source).command(), *map(shlex.quote, flags)])
        is_for_vm = is_path and not request.run and bool(recipe.kernel or image.read(order.folder))
        if is_for_vm:
            await self._build_for_microvms(order)
            named = self._store.lookup(recipe.name)
            if "root" not in self.made and named and named.command == command and self._store.get(named.digest):
                return
        found = await self._import(order, source) if is_path else self._stored(source, recipe.source)
        without = [] if is_path else list(recipe.without)
        if request.run or without:
            found = await self._derive(found, recipe.name, without)
        await self._with_kernel(found.digest, None if is_for_vm else recipe.kernel)
        self._name(recipe.name, found.digest, source, command)

    def _stored(self, text: str, as_path: str) -> StoredImage:
        try:
            image_reference.check(text)
        except ValueError:
            raise AgentGuardError(f"there is no {as_path}.", "Name a root directory, a tarball or an image.") from None
        try:
            return self._store.load(text)
        except AgentGuardError as failure:
            raise AgentGuardError(f"there is no {as_path}, and {failure.message}", failure.fix) from None

    async def _import(self, order: BuildRequest, source: str) -> StoredImage:
        top, without = os.path.realpath(source), [*order.recipe.without, *_KERNEL_DIRECTORIES]
        if is_directory := os.path.isdir(top):
            inner = (path for path in order.left_out() if paths.is_within(path, top) and path != top)
            without += (path.removeprefix(top.rstrip("/")) for path in inner)
        result = await self._unpack([UnpackSource(top, without=without)], "imported")
        if not image_root.which(os.path.join(self._scratch, "imported", store.ROOT), "sh", os.defpath):
            fix = "Give it one root file system, as `docker export` writes; `docker save` writes layers."
            raise AgentGuardError("the root has no sh, which every task needs.", fix)
        if result.skipped:
            self.notices.append(
                f"Left out, as unreadable, a device or outside the root: {result.skipped} of its files."
            )
        digest, origin = _own_digest(result.digest, order.recipe.without), top if is_directory else None
        stored = StoredImage(digest=digest, name=order.recipe.name, host_source=origin, size=result.size)
        return self._add("imported", stored)

    async def _derive(self, base: StoredImage, name: str, without: list[str]) -> StoredImage:
        copied = UnpackSource(self._store.root(base.digest).root, without=[*without, *image_commands.NETWORK_FILES])
        self._tell("copying")
        result = await self._unpack([copied], "derived")
        if self._request.run:
            root, limits = os.path.join(self._scratch, "derived", store.ROOT), self._policy.images
            await image_commands.run(self._manager, self._client, self._request, base, root, limits)
            result = await self._unpack([], "derived")
        digest = _own_digest(result.digest, base.digest)
        return self._add("derived", msgspec.structs.replace(base, digest=digest, name=name, blobs=(), size=result.size))

    async def _unpack(self, sources: list[UnpackSource], draft: str) -> UnpackResult:
        os.makedirs(staged := os.path.join(self._scratch, draft), exist_ok=True)
        return await self._while_wanted(unpacker.unpack(sources, staged, self._policy.images, self._tell))

    def _add(self, draft: str, stored: StoredImage) -> StoredImage:
        self._store.add(os.path.join(self._scratch, draft), stored)
        return stored

    def _name(self, name: str, digest: str, source: str, command: str) -> None:
        before = self._store.lookup(name)
        if not before or (before.name, before.digest) != (name, digest):
            self.made += ["root"] * ("root" not in self.made)
        self._store.name(name, digest, source=source, command=command)

    async def _with_kernel(self, digest: str, kernel: str | None) -> None:
        if kernel:
            self._tell("kernel and root for microVMs")
            search = SearchPath(self._request.caller.env, self._request.caller.cwd)
            host = HostPaths(tuple(one for one in search.reordered().split(":") if not search.is_in_repository(one)))
            await asyncio.to_thread(from_store.made, self._manager.data_dir, self._store.root(digest), host, kernel)

    async def _build_for_microvms(self, order: BuildRequest) -> None:
        self.made += await self._call("agentguard.sandbox.microvm.build", order)
        self._tell("initramfs")
        runtime = await PythonBundle(self._manager.data_dir, initramfs.SUPERVISOR).directory()
        kernel = os.path.join(order.folder, image.load(self._manager.data_dir, order.recipe.name).kernel)
        await asyncio.to_thread(initramfs.made, kernel, runtime)

    def _tell(self, step: str, done: int = 0, total: int = 0) -> None:
        self._client.send_message({"event": "progress", "step": step, "done": done, "total": total})

    async def _while_wanted(self, work: Coroutine[Any, Any, _T]) -> _T:
        return await run_until(work, self._client.receive(), ChannelClosedError("the client has gone"))

    async def _call(self, module: str, request: msgspec.Struct) -> Any:
        """Run a module's `main` as a process, pass its progress on, and return its result."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = paths.python_command(module)
            process = subprocess.Popen(command, env={}, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
        channel = Channel(*await asyncio.open_unix_connection(sock=ours, limit=frames.CHUNK), limit=GUEST_FRAME_LIMIT)

        async def last_message() -> dict[str, Any]:
            with contextlib.suppress(ChannelClosedError):
                while (message := await channel.receive_message())["event"] == "progress":
                    self._client.send_message(message)
                return message
            log = os.path.join(self._manager.data_dir, "daemon.log")
            raise AgentGuardError(f"the {self._request.action} ended unexpectedly.", f"The reason is in {log}.")

        try:
            channel.send_message(msgspec.to_builtins(request))
            message = await self._while_wanted(last_message())
        finally:
            channel.abort()  # it stops when it notices
            await asyncio.to_thread(process.wait)
        if message["event"] == "error":
            raise AgentGuardError(message["message"], message["fix"])
        return message["value"]


def _own_digest(*parts: object) -> str:
    """Return a digest that no manifest has, so that the word of a jail cannot stand for a pulled image."""
    return f"sha256:{hashlib.sha256(f'built {parts!a}'.encode()).hexdigest()}"
