"""The daemon's side of the microVM."""

import asyncio
import contextlib
import functools
import math
import os

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.guest.supervisor.microvm_init import COPIES_DIR, IMAGE
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.base import Backend
from agentguard.sandbox.jail.child import seccomp
from agentguard.sandbox.microvm import docker, from_store, image, initramfs, snapshots, vm, vmm
from agentguard.sandbox.microvm.handle import MicrovmSandbox
from agentguard.sandbox.microvm.image import Image
from agentguard.sandbox.microvm.pool import Pool
from agentguard.sandbox.microvm.vm import VirtualMachine
from agentguard.sandbox.microvm.vmm import Spec
from agentguard.sandbox.spec import Mount, MountKind, ResourceLimits, SandboxSpec, inside_id
from agentguard.sandbox.transport import file_sync, host_end, jailed_process
from agentguard.sandbox.transport.python_bundle import PythonBundle

_MIB = 1024 * 1024
_OWN_MEMORY = 160 * _MIB  # the guest's kernel and supervisor, besides a sixty-fourth to keep track of the rest
_MAX_CPUS = 32
_LEAST_DISK, _MOST_DISK = 64 * _MIB, 8 << 40
_UNLIMITED = ResourceLimits(memory=1024 * _MIB, disk=1024 * _MIB)  # for a spec without limits, which is only a probe
_MUCH_BYTES = 256 * _MIB
_EMULATED = "This VM is emulated in software, which is no security boundary: only the jail around QEMU is one."

_filters = functools.cache(lambda: seccomp.SeccompFilters().unwatched)


class MicrovmBackend:
    """Starts sandboxes in microVMs, taking a booted one from the pool where it can."""

    def __init__(self, data_dir: str, jails: Backend) -> None:
        self._data_dir = data_dir
        self._runtime = PythonBundle(data_dir, initramfs.SUPERVISOR)
        self._snapshots = snapshots.Snapshots(data_dir, jails)
        self._pool = Pool(data_dir, self._snapshots)
        self._in_use: set[str] = set()

    async def start(self, sandbox_spec: SandboxSpec) -> MicrovmSandbox:
        kind = vmm.choose(sandbox_spec.host)
        found, spec = await asyncio.to_thread(self._specify, sandbox_spec, kind, await self._runtime.directory())
        entries, copied = await asyncio.to_thread(_placed, sandbox_spec, found)
        if sandbox_spec.docker:
            entries = docker.with_mounts(entries)
            copied |= docker.modules(sandbox_spec.docker, found, os.path.dirname(spec.kernel))
        folder = os.path.join(sandbox_spec.storage, "machine")
        if folder in self._in_use:
            raise AgentGuardError("another microVM is using the task's disk.", "Try again when the task has ended.")
        async with contextlib.AsyncExitStack() as undo:
            self._in_use.add(folder)
            undo.callback(release := functools.partial(self._in_use.discard, folder))
            is_new = sandbox_spec.network and not vm.has_disk(folder)
            spare = await self._pool.take(spec, folder) if is_new else None
            booted = spare or await self._snapshots.start(spec, folder, sandbox_spec.host)
            undo.push_async_callback(booted.destroy)
            try:
                sent = await _start_guest(booted, sandbox_spec, entries, copied, whole_image=bool(found.recipe.source))
            except (ChannelClosedError, TimeoutError) as error:
                # Memory that is damaged may show only now, and would in every later VM.
                if booted.spec.restored_from and (booted.relay.closed or isinstance(error, TimeoutError)):
                    self._snapshots.discard(booted.spec.restored_from)
                raise AgentGuardError(
                    f"the microVM did not take its files: {str(error) or 'it does not answer'}."
                    f"{jailed_process.last_lines(booted.program.output)}",
                    "Its disk and memory must hold the history and all that is shown or carried: see [limits].",
                ) from None
            if sandbox_spec.docker:
                await docker.start_engine(booted.relay.supervisor, sandbox_spec, sandbox_spec.docker, found)
            enforced = ["emulation" if kind.emulated else "kvm", kind.name, *booted.program.jail.enforced]
            sandbox = MicrovmSandbox(booted.program, booted.relay, enforced, copied, network=sandbox_spec.network)
            sandbox.on_end = release
            if kind.emulated:
                sandbox.missing_protections.append(_EMULATED)
            if booted.spec.restored_from:
                sandbox.missing_protections.append(snapshots.NOTICE)
            if sent > _MUCH_BYTES:
                sandbox.missing_protections.append(
                    f"{sent >> 20} MiB were copied into the VM. Tools need no copy if they are in its image."
                )
            if changed := await asyncio.to_thread(found.changed):
                sandbox.missing_protections.append(
                    f"The image is stale, as {changed} has changed. To mend: {found.recipe.command()}"
                )
            undo.pop_all()
        if sandbox_spec.network:
            self._snapshots.make_later(spec, sandbox_spec.host)
        if is_new:
            self._pool.fill(spec, sandbox_spec.host)
        return sandbox

    def _specify(self, sandbox_spec: SandboxSpec, kind: vmm.Vmm, runtime: str) -> tuple[Image, Spec]:
        if sandbox_spec.image:
            found, folder = from_store.made(self._data_dir, sandbox_spec.image, sandbox_spec.host)
        else:
            name = sandbox_spec.host.microvm.image
            found, folder = image.load(self._data_dir, name), image.directory(self._data_dir, name)
        found.refuse_if_it_has(sandbox_spec.host.withheld)
        kernel = os.path.join(folder, found.kernel)
        files = f"{kernel}/{vm.kernel_file(kind)}", initramfs.made(kernel, runtime), f"{folder}/{found.root}"
        limits = sandbox_spec.limits if sandbox_spec.limits.memory and sandbox_spec.limits.disk else _UNLIMITED
        cpus = min(math.ceil(limits.cpus or _MAX_CPUS), len(os.sched_getaffinity(0)), _MAX_CPUS)
        memory = ((limits.memory or 0) * 65 // 64 + _OWN_MEMORY) // _MIB * _MIB
        disk = min(max(limits.disk or 0, _LEAST_DISK), _MOST_DISK) // _MIB * _MIB
        return found, Spec(kind, *files, cpus, memory, disk, limits.cpus, sandbox_spec.host.microvm.snapshot)

    async def close(self) -> None:
        await self._pool.close()
        await self._snapshots.close()


async def _start_guest(
    booted: VirtualMachine,
    sandbox_spec: SandboxSpec,
    entries: list[Mount],
    copied: dict[str, str],
    *,
    whole_image: bool,
) -> int:
    """Send the supervisor the user's ids and the host files, and have it start the guest. Return the bytes copied."""
    supervisor, for_command = booted.relay.supervisor, sandbox_spec.network
    ids = {"uid": inside_id(os.getuid()), "gid": inside_id(os.getgid())}
    supervisor.send_message({**ids, **vm.clock_and_seed()})
    sent = await file_sync.send(supervisor, copied, only_these=for_command)
    request = {"entries": entries, "whole_image": whole_image, "reserve": for_command, "limits": sandbox_spec.limits}
    request["any_owner"] = sandbox_spec.host.microvm.docker
    supervisor.send_message(
        {"op": "start", **request, "filters": [one.hex() for one in await asyncio.to_thread(_filters)]}
    )
    async with asyncio.timeout(file_sync.STEP_SECONDS):
        await host_end.expect(supervisor, host_end.SupervisorDone)
    return sent


def _placed(sandbox_spec: SandboxSpec, found: Image) -> tuple[list[Mount], dict[str, str]]:
    """Return the mounts with their sources as paths in the VM, and the host paths to copy, by each copy's name."""
    entries, copied, tools = [], {}, set(sandbox_spec.host.tools)
    left_out = [os.path.realpath(path) for path in found.recipe.without]
    for entry in sandbox_spec.entries:
        is_cover = entry.kind == MountKind.RO_BIND and entry.source != entry.path
        if paths.is_within(entry.path, "/sys"):
            entries.append(entry)  # the guest's own
        elif entry.path in tools and not is_cover and found.recipe.source:
            continue  # the image has a system of its own
        elif entry.kind != MountKind.RO_BIND:
            entries.append(entry)
        elif not is_cover and found.has(entry.path):
            entries.append(entry._replace(source=IMAGE + entry.path))
        elif entry.path not in tools or is_cover or not any(paths.is_within(entry.path, p) for p in left_out):
            copied[name := image.digest(entry.path)] = entry.source
            entries.append(entry._replace(source=f"{COPIES_DIR}/{name}"))
    return entries, copied
