"""The daemon's side of the microVM."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable

from agentguard import paths
from agentguard.backends.interface import Backend
from agentguard.backends.jail import seccomp
from agentguard.backends.microvm import copies, image, initramfs, machine, vmm
from agentguard.backends.microvm.image import Image
from agentguard.backends.microvm.inside import IMAGE, SHELF
from agentguard.backends.microvm.machine import Machine
from agentguard.backends.microvm.pool import Pool
from agentguard.backends.microvm.vmm import Spec
from agentguard.backends.plan import Entry, Kind, Plan, inside_id
from agentguard.backends.relay import host, program
from agentguard.backends.relay.runtime import Runtime
from agentguard.channel import ChannelClosed
from agentguard.errors import Failure
from agentguard.loopback import Loopback

HALT_SECONDS = 30
CPUS, MEMORY, DISK = 2, 2 << 30, 16 << 30

_MUCH_BYTES = 256 * 1024 * 1024
_EMULATED = "This VM is emulated in software, which is no security boundary: only the jail around QEMU is one."

_filters = functools.cache(lambda: seccomp.Filters().unwatched)


class Microvm:
    def __init__(self, booted: Machine, plan: Plan, copied: dict[str, str], on_end: Callable[[], None]) -> None:
        kind = booted.spec.vmm
        self.channel = booted.relay.channel
        self.loopback: Loopback | None = booted.relay if plan.network else None
        self.enforced = ["emulation" if kind.emulated else "kvm", kind.name, *booted.program.jail.enforced]
        self.gaps = [_EMULATED] if kind.emulated else []
        self.meter, self.calls = booted.program.jail.meter, None
        self._machine, self._copied, self._on_end = booted, copied, on_end
        self._supervisor = booted.relay.supervisor
        self._talking = asyncio.Lock()
        self._started = False
        self._destroyed: asyncio.Task[None] | None = None

    async def start(self, entries: list[Entry], *, whole_image: bool, for_command: bool) -> None:
        ids = {"uid": inside_id(os.getuid()), "gid": inside_id(os.getgid())}
        self._supervisor.say({**ids, "time": time.time(), "seed": os.urandom(32).hex()})
        if (sent := await copies.send(self._supervisor, self._copied, only_these=for_command)) > _MUCH_BYTES:
            self.gaps.append(
                f"{sent >> 20} MiB were copied into the VM. Tools need no copy once they are in its image."
            )
        filters = [one.hex() for one in await asyncio.to_thread(_filters)]
        self._supervisor.say(
            {"op": "start", "entries": entries, "whole_image": whole_image, "reserve": for_command, "filters": filters}
        )
        async with asyncio.timeout(copies.STEP_SECONDS):
            await host.expect(self._supervisor, host.Done)
        self._started = True

    async def refresh(self, source: str) -> None:
        async def send() -> None:
            async with self._talking:
                changed = {name: path for name, path in self._copied.items() if paths.is_within(path, source)}
                await copies.send(self._supervisor, changed, only_these=False)

        await asyncio.shield(send())  # cut short, it would leave the supervisor in mid-sentence

    async def destroy(self) -> None:
        self._destroyed = self._destroyed or asyncio.create_task(self._destroy())
        await asyncio.shield(self._destroyed)

    async def _destroy(self) -> None:
        """The guest has a moment to write out what it holds."""
        with contextlib.suppress(ChannelClosed, TimeoutError):
            async with asyncio.timeout(HALT_SECONDS), self._talking:
                if self._started:
                    self._supervisor.say({"op": "halt"})
                    await host.expect(self._supervisor, host.Done)
        await self._machine.destroy()
        self._on_end()


class MicrovmBackend:
    def __init__(self, data_dir: str, jails: Backend) -> None:
        self._data_dir = data_dir
        self._jails = jails
        self._runtime = Runtime(data_dir, initramfs.SUPERVISOR)
        self._pool = Pool(data_dir, jails)
        self._in_use: set[str] = set()

    async def start(self, plan: Plan) -> Microvm:
        kind = vmm.choose(plan.host)
        found, spec = await asyncio.to_thread(self._specify, plan, kind, await self._runtime.directory())
        entries, copied = await asyncio.to_thread(_placed, plan, found)
        folder = os.path.join(plan.storage, "machine")
        if folder in self._in_use:
            raise Failure("another microVM is using the task's disk.", "Try again when the task has ended.")
        async with contextlib.AsyncExitStack() as undo:
            self._in_use.add(folder)
            undo.callback(release := functools.partial(self._in_use.discard, folder))
            is_new = plan.network and not machine.has_disk(folder)
            spare = await self._pool.take(spec, folder) if is_new else None
            booted = spare or await machine.boot(spec, folder, plan.host, self._jails)
            sandbox = Microvm(booted, plan, copied, release)
            undo.push_async_callback(sandbox.destroy)
            try:
                await sandbox.start(entries, whole_image=bool(found.recipe.source), for_command=plan.network)
            except (ChannelClosed, TimeoutError) as error:
                raise Failure(
                    f"the microVM did not take its files: {str(error) or 'it does not answer'}."
                    f"{program.last_lines(booted.program.said)}",
                    "Its disk and memory must hold the history and all that is shown or carried: see [limits].",
                ) from None
            if changed := await asyncio.to_thread(found.changed):
                sandbox.gaps.append(f"The image is stale, as {changed} has changed. To mend: {found.recipe.command()}")
            undo.pop_all()
        if is_new:
            self._pool.fill(spec, plan.host)
        return sandbox

    def _specify(self, plan: Plan, kind: vmm.Vmm, runtime: str) -> tuple[Image, Spec]:
        name = plan.host.microvm.image
        found, folder = image.load(self._data_dir, name), image.directory(self._data_dir, name)
        found.refuse_if_it_has(plan.host.withheld)
        kernel = os.path.join(folder, found.kernel)
        files = f"{kernel}/{machine.kernel_file(kind)}", initramfs.made(kernel, runtime), f"{folder}/{found.root}"
        return found, Spec(kind, *files, CPUS, MEMORY, DISK)

    async def close(self) -> None:
        await self._pool.close()


def _placed(plan: Plan, found: Image) -> tuple[list[Entry], dict[str, str]]:
    """The entries with their sources as the guest has them, and the host paths to copy, by the names of the copies."""
    entries, copied, tools = [], {}, set(plan.host.tools)
    left_out = [os.path.realpath(path) for path in found.recipe.without]
    for entry in plan.entries:
        is_cover = entry.kind == Kind.SHOW and entry.source != entry.path
        if paths.is_within(entry.path, "/sys"):
            entries.append(entry)  # the guest's own
        elif entry.path in tools and not is_cover and found.recipe.source:
            continue  # the image has a system of its own
        elif entry.kind != Kind.SHOW:
            entries.append(entry)
        elif not is_cover and found.has(entry.path):
            entries.append(entry._replace(source=IMAGE + entry.path))
        elif entry.path not in tools or is_cover or not any(paths.is_within(entry.path, p) for p in left_out):
            copied[name := image.digest(entry.path)] = entry.source
            entries.append(entry._replace(source=f"{SHELF}/{name}"))
    return entries, copied
