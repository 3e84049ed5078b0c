"""Boots one VM: its VMM in a jail, its private disk, and the transport to its guest."""

import asyncio
import contextlib
import os
import subprocess
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from agentguard.errors import AgentGuardError
from agentguard.guest.supervisor import snapshot
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.base import Backend
from agentguard.sandbox.microvm import firecracker, qemu, vmm
from agentguard.sandbox.microvm.vmm import Driver, Spec
from agentguard.sandbox.spec import HostPaths, Mount, MountKind, ResourceLimits, SandboxSpec
from agentguard.sandbox.transport import host_end, jailed_process
from agentguard.sandbox.transport.host_end import HostEnd
from agentguard.sandbox.transport.jailed_process import JailedProcess
from agentguard.util import timeouts
from agentguard.util.aio import run_until

BOOT_SECONDS = timeouts.scaled(30)
EMULATED_BOOT_SECONDS = timeouts.scaled(300)

_VMM_MEMORY, _VMM_THREADS = 512 * 1024 * 1024, 512
# After these a VMM may stay up, with a guest that will never run again.
KVM_FAULTS = (b"KVM internal error", b"KVM: entry failed", b"error: kvm run failed")
_PANIC = b"Kernel panic"

_T = TypeVar("_T")


@dataclass
class VirtualMachine:
    """A booted VM whose supervisor has answered."""

    spec: Spec
    relay: HostEnd
    program: JailedProcess

    async def destroy(self) -> None:
        self.relay.close()
        await self.program.destroy()


def kernel_file(kind: vmm.Vmm) -> str:
    return qemu.KERNEL if kind.name == "qemu" else firecracker.KERNEL


def driver(spec: Spec) -> Driver:
    if spec.vmm.name == "qemu":
        return qemu
    return firecracker


def disk_in(folder: str) -> str:
    return os.path.join(folder, os.path.basename(vmm.DISK))


def has_disk(folder: str) -> bool:
    return os.path.lexists(disk_in(folder))


def _prepare(folder: str, size: int, path: tuple[str, ...]) -> None:
    """Remove stale sockets, and create the disk if there is none. The host never reads a disk, or writes it again."""
    disk = disk_in(folder)
    os.makedirs(folder, exist_ok=True)
    for name in ("api.sock", "wire.sock", "disk.new"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
    if has_disk(folder):
        return
    if not (mke2fs := jailed_process.find("mke2fs", path)):
        raise AgentGuardError(
            "a microVM's disk is made with mke2fs, which is not installed.", "sudo apt install e2fsprogs"
        )
    with open(f"{disk}.new", "xb") as file:
        file.truncate(size)
    # So that next to nothing is written: the file is a hole, which reads as the zeros that ext4 wants.
    sparse = ["-O", "sparse_super2,^resize_inode", "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard"]
    command = [mke2fs, "-qF", "-t", "ext4", "-b", "4096", "-i", "8192", "-m", "0", *sparse, f"{disk}.new"]
    if (done := subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True)).returncode:
        output = " ".join(done.stderr.decode(errors="replace").split())
        raise AgentGuardError(
            f"cannot make the microVM's disk: {output}", "Check limits.disk, and that the host's disk has room."
        )
    os.rename(f"{disk}.new", disk)


def _sandbox_spec(spec: Spec, folder: str, of: HostPaths) -> SandboxSpec:
    files = {vmm.KERNEL: spec.kernel, vmm.INITRAMFS: spec.initramfs, vmm.ROOT: spec.root, **driver(spec).mounts(spec)}
    entries = (
        *jailed_process.needs(spec.vmm.path, of),
        *(Mount(MountKind.RO_BIND, path, source) for path, source in files.items()),
        *([] if spec.vmm.emulated else [Mount(MountKind.DEVICE, vmm.KVM, vmm.KVM)]),
        Mount(MountKind.VOLUME, vmm.OWN, os.path.basename(folder)),
    )
    limits = ResourceLimits(memory=spec.memory + _VMM_MEMORY, cpus=spec.cpu_share, pids=_VMM_THREADS)
    return SandboxSpec(entries, os.path.dirname(folder), network=False, limits=limits)


def clock_and_seed() -> dict[str, object]:
    """Return what sets a guest's clock and reseeds its kernel's random numbers."""
    return {"time": time.time(), "seed": os.urandom(32).hex()}


async def boot(spec: Spec, folder: str, of: HostPaths, jails: Backend) -> VirtualMachine:
    """Start the VMM in a jail, and return the VM once its supervisor is ready."""

    async def answered(running: JailedProcess) -> VirtualMachine:
        connection = await driver(spec).connect(folder)
        relay = HostEnd(os.dup(connection.fileno()), connection.detach())
        running.at_end(relay.close)
        await relay.greet()
        relay.supervisor.send_message(clock_and_seed())
        await host_end.expect(relay.supervisor, host_end.SupervisorDone)
        return VirtualMachine(spec, relay, running)

    return await _run(spec, folder, of, jails, answered)


async def save_template(spec: Spec, folder: str, of: HostPaths, jails: Backend) -> None:
    """Boot a VM until its guest waits for the transport, leave its snapshot's files in `folder`, and destroy it."""

    async def saved(running: JailedProcess) -> JailedProcess:
        while snapshot.READY not in running.output:
            await vmm.pause()
        await driver(spec).save(folder)
        return running

    await (await _run(spec._replace(template=True), folder, of, jails, saved)).destroy()


async def _run(
    spec: Spec, folder: str, of: HostPaths, jails: Backend, then: Callable[[JailedProcess], Awaitable[_T]]
) -> _T:
    """Start a VM, and return the result of `then`. If that fails or is late, destroy the VM and explain why."""
    await asyncio.to_thread(_prepare, folder, spec.disk, of.path)
    running = await JailedProcess.start(
        jails, await asyncio.to_thread(_sandbox_spec, spec, folder, of), driver(spec).command(spec)
    )
    running.end_at(*KVM_FAULTS)

    async def steps() -> _T:
        await driver(spec).start(spec, folder)
        return await then(running)

    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback(running.destroy)
        seconds = EMULATED_BOOT_SECONDS if spec.vmm.emulated and not spec.restored_from else BOOT_SECONDS
        try:
            async with asyncio.timeout(seconds):
                result = await run_until(steps(), running.ended(), ChannelClosedError("its VMM ended"))
        except (ChannelClosedError, TimeoutError) as error:
            await running.explain_failure(error)
            why = str(error) or f"its guest did not answer in {seconds} seconds"
            raise _explain(spec, running, why, is_late=isinstance(error, TimeoutError)) from None
        undo.pop_all()
    return result


def _explain(spec: Spec, running: JailedProcess, why: str, *, is_late: bool) -> AgentGuardError:
    output = running.output
    if _PANIC in output:
        before, _, after = output.partition(_PANIC)
        words = jailed_process.last_lines(before + _PANIC + after.partition(b"\n")[0], 4)
        fix = "Build the image again, if need be with another --kernel, and see that limits.memory is enough for it."
        return AgentGuardError(f"the microVM's kernel panicked.{words}", fix)
    if fault := next((fault for fault in KVM_FAULTS if fault in output), None):
        fix = f"In a VM, nested virtualization is the usual cause: use real hardware. {vmm.WITHOUT_KVM}"
        return AgentGuardError(f"this machine's KVM is broken: {fault.decode()}.", fix)
    fix = timeouts.FIX if is_late else "Run `agentguard image build` again."
    if not spec.vmm.emulated:
        fix += f" If that does not help, this machine's KVM may be broken. {vmm.WITHOUT_KVM}"
    return AgentGuardError(f"the microVM did not start: {why}.{jailed_process.last_lines(output)}", fix)
