"""A pool of VMs that are booted in advance. Each serves one task, and is never reused."""

import asyncio
import contextlib
import logging
import os
import shutil
from dataclasses import dataclass

from agentguard.errors import AgentGuardError
from agentguard.sandbox.microvm.snapshots import Snapshots
from agentguard.sandbox.microvm.vm import VirtualMachine
from agentguard.sandbox.microvm.vmm import Spec
from agentguard.sandbox.spec import HostPaths

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Spare:
    spec: Spec
    folder: str
    booting: "asyncio.Task[VirtualMachine]"
    expiry: asyncio.TimerHandle | None = None


class Pool:
    """The spare VMs, each of which is discarded if no task takes it in time."""

    def __init__(self, data_dir: str, snapshots: Snapshots) -> None:
        self._directory = os.path.join(data_dir, "pool")
        self._snapshots = snapshots
        self._spares: list[_Spare] = []
        self._discarding: set[asyncio.Task[None]] = set()
        shutil.rmtree(self._directory, ignore_errors=True)

    async def take(self, spec: Spec, folder: str) -> VirtualMachine | None:
        """Return a spare of this spec with its files moved to `folder`, or None. Wait for one that is still booting."""
        while spare := next((one for one in self._spares if one.spec == spec), None):
            self._forget(spare)
            try:
                with contextlib.suppress(AgentGuardError, OSError):
                    if not (found := await asyncio.shield(spare.booting)).relay.closed:
                        os.makedirs(os.path.dirname(folder), exist_ok=True)
                        os.rename(spare.folder, folder)
                        return found
            except asyncio.CancelledError:
                self._discard(spare)
                raise
            self._discard(spare)
        return None

    def fill(self, spec: Spec, host: HostPaths) -> None:
        """Fill the pool with VMs of `spec`, the last task's, and discard any others."""
        alike = [one for one in self._spares if one.spec == spec][: host.microvm.pool]
        for spare in [one for one in self._spares if one not in alike]:
            self._discard(spare)
        for _ in range(host.microvm.pool - len(alike)):
            folder = os.path.join(self._directory, os.urandom(8).hex())
            spare = _Spare(spec, folder, asyncio.create_task(self._snapshots.start_spare(spec, folder, host)))
            spare.expiry = asyncio.get_running_loop().call_later(host.microvm.pool_seconds, self._discard, spare)
            spare.booting.add_done_callback(_note)
            self._spares.append(spare)

    def _forget(self, spare: _Spare) -> None:
        if spare in self._spares:
            self._spares.remove(spare)
        if spare.expiry:
            spare.expiry.cancel()

    def _discard(self, spare: _Spare) -> None:
        async def discard() -> None:
            spare.booting.cancel()
            (outcome,) = await asyncio.gather(spare.booting, return_exceptions=True)
            if isinstance(outcome, VirtualMachine):
                await outcome.destroy()
            await asyncio.to_thread(shutil.rmtree, spare.folder, ignore_errors=True)

        self._forget(spare)
        self._discarding.add(job := asyncio.create_task(discard()))
        job.add_done_callback(self._discarding.discard)

    async def close(self) -> None:
        for spare in list(self._spares):
            self._discard(spare)
        await asyncio.gather(*self._discarding)


def _note(booting: "asyncio.Task[VirtualMachine]") -> None:
    if not booting.cancelled():
        error = booting.exception()
        _log.info("a spare microVM %s", f"did not start: {error!r}" if error else "is ready")
