"""`policy show`, `policy check`, `policy explain` and `trust`: the policy that a task would get if it started now."""

import asyncio
import os
import shutil
from typing import Any

import msgspec

from agentguard.daemon.operations import explain, explain_path
from agentguard.daemon.planning import devcontainer
from agentguard.daemon.state.database import Database
from agentguard.errors import AgentGuardError
from agentguard.git.repository import Repository, discover
from agentguard.policy.devcontainer import discovery
from agentguard.policy.load import Loaded, agent_commands, load, profile_names
from agentguard.policy.repo_trust import FILE
from agentguard.protocol.control import Caller
from agentguard.proxy.tls import ca_bundle
from agentguard.sandbox.images.store import ImageStore, pull_command


class Policies:
    """Answers the requests about the policy that applies in a caller's directory."""

    def __init__(self, database: Database, data_dir: str) -> None:
        self._data_dir = data_dir
        self._database = database

    async def _repository(self, caller: Caller) -> Repository | None:
        try:
            return await asyncio.to_thread(discover, caller.cwd, caller.env, caller.umask, None)
        except AgentGuardError:
            return None

    async def _root(self, caller: Caller) -> str | None:
        return repository.root if (repository := await self._repository(caller)) else None

    def _load(self, caller: Caller, root: str | None, profile: str | None) -> Loaded:
        return load(caller.env, root, "", profile, {}, self._database.trusted())

    async def show(self, caller: Caller, profile: str | None) -> dict[str, Any]:
        loaded = self._load(caller, await self._root(caller), profile)
        values = [{"key": key, "value": value, "origin": origin} for key, value, origin in loaded.origins()]
        return {"profile": loaded.profile, "values": values, "notices": loaded.notices}

    async def explain(self, caller: Caller, profile: str | None, method: str, url: str) -> dict[str, Any]:
        root = await self._root(caller)
        loaded = self._load(caller, root, profile)
        found = await explain.request(loaded, caller.env, root or caller.cwd, self._data_dir, method, url)
        return {**found, "notices": loaded.notices}

    async def explain_path(self, caller: Caller, profile: str | None, path: str) -> dict[str, Any]:
        repository = await self._repository(caller)
        loaded = self._load(caller, repository.root if repository else None, profile)
        found = await asyncio.to_thread(explain_path.explain, loaded, caller.env, repository, self._data_dir, path)
        return {**found, "notices": loaded.notices}

    async def agents(self, caller: Caller) -> list[dict[str, str]]:
        """List the agents that have a profile and are on the caller's PATH."""
        commands, path = await asyncio.to_thread(agent_commands, caller.env), caller.env.get("PATH", "")
        return [{"profile": name, "command": one} for name, one in commands.items() if shutil.which(one, path=path)]

    async def check(self, caller: Caller) -> dict[str, Any]:
        """Validate every policy file that a task here could read, and raise the first fault."""
        root = await self._root(caller)
        every = [self._load(caller, root, name) for name in profile_names(caller.env)]
        for loaded in every:
            ca_bundle.extra_roots(loaded.policy.network.extra_ca, caller.env)
        files = sorted({layer.origin for loaded in every for layer in loaded.layers if layer.origin.startswith("/")})
        return {"files": files, "notices": self._load(caller, root, None).notices}

    async def untrusted(self, caller: Caller, *, of_devcontainer: bool) -> dict[str, Any] | None:
        """Describe the checkout's policy file, or else its devcontainer.json, if the user has not yet trusted it."""
        if not (root := await self._root(caller)):
            raise AgentGuardError(f"{caller.cwd} is not in a git checkout.", f"Run this where the {FILE} is.")
        loaded = self._load(caller, root, None)
        if of_devcontainer:
            return await asyncio.to_thread(self._untrusted_devcontainer, caller, root, loaded)
        return {**loaded.untrusted._asdict(), "repository": root} if loaded.untrusted else None

    def _untrusted_devcontainer(self, caller: Caller, root: str, loaded: Loaded) -> dict[str, Any] | None:
        if not (file := loaded.devcontainer.untrusted):
            if not loaded.devcontainer.settings and (unusable := loaded.devcontainer.left_out):
                return {"left_out": msgspec.to_builtins(unusable)}
            return None
        # The user's own choices are left aside, since the trust outlasts them.
        found = discovery.preview(root, file)
        assert found.settings is not None
        settings, locked = devcontainer.without_locked(found.settings, loaded.policy)
        values: dict[str, Any] = {
            "image": settings.image,
            "containerEnv": settings.container_env,
            "remoteEnv": settings.remote_env,
        }
        values |= {name: list(map(_command_text, lines)) for name, lines in settings.commands.items()}
        image = (
            settings.image if loaded.policy.image is None and "image" not in loaded.policy.devcontainer.skip else None
        )
        return {
            "path": (path := os.path.join(root, file)),
            "repository": path,
            "digest": settings.digest,
            "values": {name: value for name, value in values.items() if value},
            "left_out": msgspec.to_builtins([*found.left_out, *locked]),
            "pull": pull_command(image) if image and not ImageStore(self._data_dir).find(image) else None,
        }


def _command_text(line: list[str]) -> str | list[str]:
    """Return a command as its file has it."""
    return line[2] if line[:-1] == ["/bin/sh", "-c"] else line
