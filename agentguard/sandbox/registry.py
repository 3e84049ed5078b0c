"""Starts each sandbox with the back end that its spec names. All but the jail are loaded on first use."""

import os
from typing import TYPE_CHECKING, cast

from agentguard.sandbox.base import Backend, SandboxHandle
from agentguard.sandbox.jail.backend import JailBackend
from agentguard.sandbox.spec import SandboxSpec

if TYPE_CHECKING:
    from agentguard.sandbox.container.backend import ContainerBackend


class BackendRegistry:
    """A Backend that delegates to the one that a spec names."""

    def __init__(self, data_dir: str) -> None:
        self._data_dir = data_dir
        self._jail = JailBackend()
        self._loaded: dict[str, Backend] = {"jail": self._jail}

    async def start(self, spec: SandboxSpec) -> SandboxHandle:
        return await self._backend(spec.backend).start(spec)

    @property
    def containers(self) -> "ContainerBackend | None":
        """Return the container back end, if it has ever been used with this data directory."""
        is_used = os.path.isdir(os.path.join(self._data_dir, "containers"))
        return cast("ContainerBackend", self._backend("container")) if is_used else None

    def remove_abandoned_volumes(self) -> None:
        """Begin to remove what engines hold for storage directories that have been deleted."""
        if containers := self.containers:
            containers.remove_abandoned()

    async def volumes_removed(self) -> None:
        """Wait for the removals that have begun."""
        if containers := self.containers:
            await containers.removed()

    def _backend(self, name: str) -> Backend:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _load(self, name: str) -> Backend:
        if name == "container":
            from agentguard.sandbox.container.backend import ContainerBackend

            return ContainerBackend(self._data_dir)
        if name == "gvisor":
            from agentguard.sandbox.gvisor.backend import GvisorBackend

            return GvisorBackend(self._data_dir, self._jail)
        from agentguard.sandbox.microvm.backend import MicrovmBackend

        return {"microvm": MicrovmBackend}[name](self._data_dir, self._jail)

    async def close(self) -> None:
        """Close the back ends, the jail last, since the others run their programs in jails."""
        for backend in reversed(self._loaded.values()):
            await backend.close()
