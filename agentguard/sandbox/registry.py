"""Starts each sandbox with the back end that its spec names. All but the jail are loaded on first use."""

from agentguard.sandbox.base import Backend, SandboxHandle
from agentguard.sandbox.jail.backend import JailBackend
from agentguard.sandbox.spec import SandboxSpec


class BackendRegistry:
    """A Backend that delegates to the one that a spec names."""

    def __init__(self, data_dir: str) -> None:
        self._data_dir = data_dir
        self._jail = JailBackend()
        self._loaded: dict[str, Backend] = {"jail": self._jail}

    async def start(self, spec: SandboxSpec) -> SandboxHandle:
        if spec.backend not in self._loaded:
            self._loaded[spec.backend] = self._load(spec.backend)
        return await self._loaded[spec.backend].start(spec)

    def _load(self, name: str) -> Backend:
        if name == "gvisor":
            from agentguard.sandbox.gvisor.backend import GvisorBackend

            return GvisorBackend(self._data_dir, self._jail)
        from agentguard.sandbox.microvm.backend import MicrovmBackend

        return {"microvm": MicrovmBackend}[name](self._data_dir, self._jail)

    async def close(self) -> None:
        """Close the back ends, the jail last, since the others run their programs in jails."""
        for backend in reversed(self._loaded.values()):
            await backend.close()
