"""Starts VMs from snapshots, and makes the snapshots.

A *template* is a VM that boots, is saved and is destroyed. It never has a task's disk or a connection to the host. Its
snapshot is named by a *key*, a hash of all that it depends on, so one that no longer fits is never found.
"""

import asyncio
import collections
import contextlib
import glob
import hashlib
import itertools
import logging
import os
import shutil
import stat

from agentguard.errors import AgentGuardError
from agentguard.sandbox.base import Backend
from agentguard.sandbox.microvm import vm, vmm
from agentguard.sandbox.microvm.vm import VirtualMachine
from agentguard.sandbox.microvm.vmm import Spec
from agentguard.sandbox.spec import HostPaths

FORMAT = 1
NOTICE = (
    "This VM started from a snapshot, so its kernel has the same address layout as other tasks' VMs. "
    "To boot each afresh: microvm.snapshot = false"
)

_MAX_SNAPSHOTS, _MAX_TOTAL_BYTES = 4, 2 * vmm.MAX_SNAPSHOT_BYTES
_MIN_FREE_BYTES = 4 * vmm.MAX_SNAPSHOT_BYTES
_MAX_FAILURES = 2  # of one key, until the daemon ends: a damaged file is replaced, and an unfit VMM is left alone
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "microcode", "flags")

_log = logging.getLogger(__name__)


def key(spec: Spec) -> str:
    """Hash what a snapshot of `spec` depends on. A file counts by its inode, size and time, not by its path."""
    template = spec._replace(template=True)
    files = [os.stat(path) for path in (spec.vmm.path, spec.kernel, spec.initramfs, spec.root)]
    with open("/proc/cpuinfo") as file:
        first = (line.partition(":") for line in itertools.takewhile(str.strip, file))
        cpu = [value for name, _, value in first if name.strip() in _CPU_FIELDS]
    parts = (
        FORMAT,
        [(one.st_ino, one.st_size, one.st_mtime_ns) for one in files],
        (cpu, os.uname().release, os.uname().version),
        (spec.cpus, spec.memory, spec.disk),
        vm.driver(spec).configuration(template),
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class Snapshots:
    """The snapshots of one data directory. They are made one at a time, in the background."""

    def __init__(self, data_dir: str, jails: Backend) -> None:
        self._directory, self._jails = vmm.snapshot_directory(data_dir), jails
        self._making: asyncio.Task[None] | None = None
        self._failures: collections.Counter[str] = collections.Counter()
        for unfinished in glob.glob(f"{glob.escape(self._directory)}/*.new"):
            shutil.rmtree(unfinished, ignore_errors=True)

    async def start(self, spec: Spec, folder: str, host: HostPaths) -> VirtualMachine:
        """Start a VM from its snapshot. Boot it if there is none, or that cannot be loaded."""
        if not (path := await asyncio.to_thread(_find, self._directory, spec, folder)):
            return await vm.boot(spec, folder, host, self._jails)
        try:
            restored = await vm.boot(spec._replace(restored_from=path), folder, host, self._jails)
        except (AgentGuardError, OSError) as error:
            _log.warning("a microVM is booted, since it did not start from its snapshot: %r", str(error))
        else:
            _log.info("a microVM has started from its snapshot")
            return restored
        booted = await vm.boot(spec, folder, host, self._jails)
        self.discard(path)  # only now is it known that the fault is not the disk's
        return booted

    def discard(self, path: str) -> None:
        """Delete a snapshot whose VM has failed."""
        _log.info("a microVM's snapshot is deleted, since its VM has failed")
        self._failures[os.path.basename(path)] += 1
        shutil.rmtree(path, ignore_errors=True)

    async def start_spare(self, spec: Spec, folder: str, host: HostPaths) -> VirtualMachine:
        """Do as `start`, but first wait for a snapshot that is being made, which saves a boot."""
        if self._making:
            await asyncio.wait([self._making])
        return await self.start(spec, folder, host)

    def make_later(self, spec: Spec, host: HostPaths) -> None:
        """Begin to make the snapshot for `spec`, if it should have one and no other is being made."""
        if spec.may_restore and (not self._making or self._making.done()):
            self._making = asyncio.create_task(self._make(spec, host))

    async def _make(self, spec: Spec, host: HostPaths) -> None:
        name = ""
        try:
            path = os.path.join(self._directory, name := await asyncio.to_thread(key, spec))
            if os.path.isdir(path) or self._failures[name] >= _MAX_FAILURES:
                return
            try:
                await asyncio.to_thread(_make_blank_disk, folder := f"{path}.new/machine", spec.disk)
                await vm.save_template(spec, folder, host, self._jails)
                await asyncio.to_thread(_store, folder, vm.driver(spec).SNAPSHOT_FILES, path)
            finally:
                await asyncio.to_thread(shutil.rmtree, f"{path}.new", ignore_errors=True)
            await asyncio.to_thread(evict, self._directory)
            _log.info("a microVM's snapshot is ready")
        except (AgentGuardError, OSError) as error:
            self._failures[name] += 1
            _log.warning("no snapshot of a microVM was made: %r", str(error))

    async def close(self) -> None:
        if self._making:
            self._making.cancel()
            await asyncio.wait([self._making])


def _find(directory: str, spec: Spec, folder: str) -> str | None:
    """Return the snapshot for a VM whose files are in `folder`, if there is one, and mark it as used."""
    if not spec.may_restore or (vm.has_disk(folder) and os.lstat(vm.disk_in(folder)).st_size != spec.disk):
        return None
    with contextlib.suppress(OSError):
        os.utime(path := os.path.join(directory, key(spec)))
        return path
    return None


def _make_blank_disk(folder: str, size: int) -> None:
    os.makedirs(folder)
    if shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
        raise AgentGuardError(f"less than {_MIN_FREE_BYTES >> 30} GiB of the disk are free.")
    with open(vm.disk_in(folder), "xb") as file:
        file.truncate(size)


def _store(folder: str, names: tuple[str, ...], path: str) -> None:
    """Move the files that a VMM has written to `path`, once they are on the disk. That VMM must have ended."""
    os.mkdir(staged := os.path.join(os.path.dirname(folder), "snapshot"))
    for name in names:
        os.rename(os.path.join(folder, name), moved := os.path.join(staged, name))
        if not stat.S_ISREG((status := os.lstat(moved)).st_mode) or status.st_nlink != 1:
            raise AgentGuardError(f"the VMM's {name} is no plain file.")
        os.chmod(moved, 0o400)
    if _bytes_in(staged) > vmm.MAX_SNAPSHOT_BYTES:
        raise AgentGuardError(vmm.TOO_LARGE)
    for name in (*names, "."):
        os.fsync(fd := os.open(os.path.join(staged, name), os.O_RDONLY))
        os.close(fd)
    os.rename(staged, path)


def _bytes_in(folder: str) -> int:
    with os.scandir(folder) as files:
        return sum(file.stat(follow_symlinks=False).st_blocks * 512 for file in files)


def evict(directory: str) -> None:
    """Delete the least recently used snapshots that exceed the bounds. A VM that has one open is unaffected."""
    found = [path for path in glob.glob(f"{glob.escape(directory)}/*") if not path.endswith(".new")]
    total = 0
    for number, path in enumerate(sorted(found, key=os.path.getmtime, reverse=True)):
        if number >= _MAX_SNAPSHOTS or (total := total + _bytes_in(path)) > _MAX_TOTAL_BYTES:
            shutil.rmtree(path, ignore_errors=True)
