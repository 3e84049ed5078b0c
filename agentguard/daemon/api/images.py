"""Building, listing and removing the images that microVMs boot."""

import asyncio
import contextlib
import os
import socket
import subprocess
from typing import Any

import msgspec

from agentguard import paths
from agentguard.daemon.state import trash
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.git.repository import discover
from agentguard.policy.key_checks import image_name
from agentguard.policy.load import load
from agentguard.protocol import daemon_requests, frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.sandbox.base import GUEST_FRAME_LIMIT
from agentguard.sandbox.microvm import image, initramfs
from agentguard.sandbox.microvm.build import BuildRequest
from agentguard.sandbox.microvm.image import Recipe
from agentguard.sandbox.mounts.tool_roots import MANAGER_VARIABLES
from agentguard.sandbox.transport.python_bundle import PythonBundle
from agentguard.util.aio import run_until


class Images:
    """Handles one `image` request."""

    def __init__(self, manager: TaskManager, client: Channel, request: daemon_requests.Image) -> None:
        self._manager, self._client, self._request = manager, client, request
        self._data_dir = manager.data_dir

    async def answer(self) -> object:
        if self._request.action == "ls":
            return await asyncio.to_thread(self._list)
        order = await asyncio.to_thread(self._order, self._manager.database.trusted())
        name = order.recipe.name
        if self._request.action == "rm":
            if not os.path.isdir(order.folder):
                raise AgentGuardError(f"there is no microVM image named {name}.", "See `agentguard image ls`.")
            self._manager.trash.put(order.folder)
            return {"name": name}
        made = await run_until(self._build(order), self._client.receive(), ChannelClosedError("the client has gone"))
        self._client.send_message({"event": "progress", "step": "initramfs", "done": 0, "total": 0})
        runtime = await PythonBundle(self._data_dir, initramfs.SUPERVISOR).directory()
        kernel = os.path.join(order.folder, image.load(self._data_dir, name).kernel)
        await asyncio.to_thread(initramfs.made, kernel, runtime)
        return {**await asyncio.to_thread(self._describe, name), "made": made}

    def _order(self, trusted: Any) -> BuildRequest:
        caller, request = self._request.caller, self._request
        env, checkout = caller.env, None
        with contextlib.suppress(AgentGuardError):
            checkout = discover(caller.cwd, env, caller.umask, None).root
        policy = load(env, checkout, "", None, {}, trusted).policy
        try:
            image_name(name := policy.microvm.image if request.name is None else request.name)
        except ValueError as error:
            raise AgentGuardError(f"{name!r} cannot be an image's name.", f"A{str(error)[1:]}.") from None

        def whole(path: str) -> str:
            return os.path.normpath(os.path.join(caller.cwd, paths.expand(path, env)))

        source, kernel = (path and whole(path) for path in (request.source, request.kernel))
        sources = (text for credential in policy.credentials.values() for text in credential.sources)
        keys = [whole(text.removeprefix("file:")) for text in sources if text.startswith("file:")]
        return BuildRequest(
            recipe=Recipe(name=name, source=source, kernel=kernel, without=tuple(map(whole, request.without))),
            folder=image.directory(self._data_dir, name),
            env={variable: env[variable] for variable in ("HOME", "PATH", *MANAGER_VARIABLES) if variable in env},
            checkout=checkout,
            hidden=[self._data_dir, paths.config_dir(env), *keys],
        )

    async def _build(self, order: BuildRequest) -> list[str]:
        ours, theirs = socket.socketpair()
        with theirs:
            command = paths.python_command("agentguard.sandbox.microvm.build")
            process = subprocess.Popen(command, env={}, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
        builder = Channel(*await asyncio.open_unix_connection(sock=ours, limit=frames.CHUNK), limit=GUEST_FRAME_LIMIT)
        try:
            builder.send_message(msgspec.to_builtins(order))
            while (message := await builder.receive_message())["event"] == "progress":
                self._client.send_message(message)
        except ChannelClosedError:
            raise AgentGuardError(
                "the build ended unexpectedly.", f"The reason is in {self._data_dir}/daemon.log."
            ) from None
        finally:
            builder.abort()  # it stops and cleans up when it next writes to us
            await asyncio.to_thread(process.wait)
        if message["event"] == "error":
            raise AgentGuardError(message["message"], message["fix"])
        made: list[str] = message["value"]
        return made

    def _list(self) -> list[dict[str, Any]]:
        folder = image.directory(self._data_dir)
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        return [self._describe(name) for name in names if image.read(os.path.join(folder, name))]

    def _describe(self, name: str) -> dict[str, Any]:
        found = image.read(folder := image.directory(self._data_dir, name))
        assert found is not None
        return {
            "name": name,
            "source": found.recipe.source,
            "kernel": found.release,
            "built": found.built.isoformat(),
            "bytes": trash.disk_used(folder),
            "stale": found.changed() is not None,
            "command": found.recipe.command(),
        }
