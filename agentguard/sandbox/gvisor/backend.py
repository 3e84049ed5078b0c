"""The daemon's side of gVisor."""

import asyncio
import contextlib
import os
import tempfile

from agentguard.errors import AgentGuardError
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.detached import DetachedSandbox
from agentguard.protocol.loopback import Loopback
from agentguard.sandbox.base import Backend, Meter
from agentguard.sandbox.gvisor import bundle, runsc
from agentguard.sandbox.gvisor.usage import GvisorMeter
from agentguard.sandbox.mounts import image_root
from agentguard.sandbox.spec import Mount, MountKind, SandboxSpec, Watch, inside_id
from agentguard.sandbox.transport import host_end, jailed_process
from agentguard.sandbox.transport.host_end import HostEnd
from agentguard.sandbox.transport.jailed_process import JailedProcess
from agentguard.sandbox.transport.python_bundle import PythonBundle
from agentguard.sandbox.transport.supervisor_client import SupervisorClient
from agentguard.util import timeouts
from agentguard.util.aio import run_until

START_SECONDS = timeouts.scaled(60)

_OWN_THREADS, _THREADS_FOR_ONE = 1024, 4  # of the host, for gVisor itself and for each thread under it
_STATE, _TO_GUEST, _FROM_GUEST = "/state", "/wire/in", "/wire/out"


class GvisorSandbox:
    """A running sandbox under gVisor."""

    calls = None

    def __init__(
        self, program: JailedProcess, relay: HostEnd, enforced: list[str], memory: int | None, *, network: bool
    ) -> None:
        self.channel = relay.channel
        self.loopback: Loopback | None = relay if network else None
        self.enforced = enforced
        self.missing_protections: list[str] = []
        self.meter: Meter = GvisorMeter(program.jail.meter, SupervisorClient(relay), memory)
        self._program, self._relay, self._memory = program, relay, memory

    async def detach(self, lock: int) -> tuple[DetachedSandbox, dict[str, int]]:
        state, wire = self._relay.detach()
        jail, fds = await self._program.detach(lock)
        return DetachedSandbox("gvisor", jail, state, self.enforced, self._memory), fds | wire

    async def refresh(self, source: str) -> None:
        """Do nothing: gVisor checks a mount's host directory on each access."""

    async def destroy(self) -> None:
        self._relay.close()
        await self._program.destroy()


class GvisorBackend:
    """Starts sandboxes by running runsc in a jail."""

    def __init__(self, data_dir: str, jails: Backend) -> None:
        self._data_dir = data_dir
        self._jails = jails
        self._runtime = PythonBundle(data_dir, "agentguard.guest.supervisor.gvisor_init")

    async def start(self, spec: SandboxSpec) -> GvisorSandbox:
        found = await asyncio.to_thread(runsc.find, spec.host.path)
        spec = await asyncio.to_thread(image_root.expanded, spec)
        async with contextlib.AsyncExitStack() as undo:
            running, relay = await self._run(spec, found, undo)
            try:
                async with asyncio.timeout(START_SECONDS):
                    await run_until(_start_guest(relay, spec), running.ended(), ChannelClosedError("runsc ended"))
            except (ChannelClosedError, TimeoutError) as error:
                await running.explain_failure(error)
                raise AgentGuardError(
                    f"gVisor did not start: {str(error) or 'its guest does not answer'}."
                    f"{jailed_process.last_lines(running.output)}",
                    f"Run `agentguard doctor`. {runsc.INSTALL}",
                ) from None
            undo.pop_all()
        enforced = ["gvisor", f"gvisor-{found.platform}", *running.jail.enforced]
        sandbox = GvisorSandbox(running, relay, enforced, spec.limits.memory, network=spec.network)
        sandbox.missing_protections += [found.warning] if found.warning else []
        return sandbox

    async def _run(
        self, spec: SandboxSpec, found: runsc.Runsc, undo: contextlib.AsyncExitStack
    ) -> tuple[JailedProcess, HostEnd]:
        """Start runsc in a jail.

        The transport is its stdin and stdout: two FIFOs, which only that jail can still name.
        """
        own = await asyncio.to_thread(jailed_process.needs, found.path, spec.host)
        inner = await asyncio.to_thread(bundle.entries, spec, await self._runtime.directory())
        with tempfile.TemporaryDirectory(prefix="wire.", dir=self._data_dir) as folder:
            pipes = {path: os.path.join(folder, os.path.basename(path)) for path in (_FROM_GUEST, _TO_GUEST)}
            for pipe in pipes.values():
                os.mkfifo(pipe, 0o600)
            # O_RDWR, so that opening does not block. There is then no EOF, so we watch for runsc's exit instead.
            relay = HostEnd(*(os.open(pipe, os.O_RDWR) for pipe in pipes.values()))
            undo.callback(relay.close)
            entries = (
                *(Mount(MountKind.TMPFS, path) for path in (_STATE, "/tmp")),
                *own,
                *(Mount(MountKind.RO_BIND, path, pipe) for path, pipe in pipes.items()),
                *inner,
            )
            argv = ["/bin/sh", "-c", f'exec "$@" <{_TO_GUEST} >{_FROM_GUEST}', "sh", *found.command(_STATE)]
            outer = spec._replace(
                entries=entries, network=False, backend="jail", skip_landlock_and_seccomp=True, watch=Watch.NOTHING
            )
            pids = spec.limits.pids and _THREADS_FOR_ONE * spec.limits.pids + _OWN_THREADS
            outer = outer._replace(limits=spec.limits._replace(pids=pids, open_files=None))
            running = await JailedProcess.start(self._jails, outer, [*argv, "run", f"--bundle={bundle.PLACE}", "task"])
        undo.push_async_callback(running.destroy)
        running.at_end(relay.close)
        return running, relay

    async def close(self) -> None:
        pass


async def _start_guest(relay: HostEnd, spec: SandboxSpec) -> None:
    await relay.greet()
    relay.supervisor.send_message({"uid": inside_id(os.getuid()), "gid": inside_id(os.getgid()), "limits": spec.limits})
    await host_end.expect(relay.supervisor, host_end.SupervisorDone)
