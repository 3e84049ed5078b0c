"""What the QEMU and Firecracker drivers share: the VM's specification, and where its files are in the VMM's jail."""

import asyncio
import errno
import fcntl
import os
import socket
import stat
from typing import NamedTuple, Protocol

from agentguard.errors import AgentGuardError
from agentguard.guest.supervisor import snapshot
from agentguard.sandbox.spec import HostPaths
from agentguard.sandbox.transport import jailed_process, python_bundle

KVM = "/dev/kvm"
KERNEL, INITRAMFS, ROOT = "/image/kernel", "/image/initramfs", "/image/root"
OWN = "/machine"  # the one place that a VMM can write to
DISK = f"{OWN}/disk"
SNAPSHOT = "/image/snapshot"

MAX_SNAPSHOT_BYTES = 1024**3
TOO_LARGE = f"it would take more than {MAX_SNAPSHOT_BYTES >> 20} MiB: limits.memory is too large."

WITHOUT_KVM = "Or take --backend gvisor. To try it out with no security boundary: microvm.emulate = true"
_QEMU = "qemu-system-x86_64"
_GET_API_VERSION, _API_VERSION = 0xAE00, 12
_POLL_SECONDS = 0.01


class Vmm(NamedTuple):
    """An installed virtual machine monitor."""

    name: str  # firecracker or qemu
    path: str
    emulated: bool = False


class Spec(NamedTuple):
    """A VM's files and sizes. VMs of one Spec are interchangeable until they are given a SandboxSpec."""

    vmm: Vmm
    kernel: str
    initramfs: str
    root: str
    cpus: int
    memory: int
    disk: int
    cpu_share: float | None = None  # of the host, for the VMM as a whole
    may_restore: bool = False  # it starts from a snapshot if there is one
    restored_from: str = ""  # the snapshot that this VM starts from
    template: bool = False  # this VM is booted only to be saved


class Driver(Protocol):
    """What the modules `qemu` and `firecracker` offer. A `folder` is the host's path of the VMM's own directory."""

    @property
    def SNAPSHOT_FILES(self) -> tuple[str, ...]: ...

    def command(self, spec: Spec) -> list[str]: ...

    def configuration(self, spec: Spec) -> object:
        """Return all that the VMM is told of the machine."""

    def mounts(self, spec: Spec) -> dict[str, str]:
        """Return the further host files that its jail shows read-only, by their paths there."""

    async def start(self, spec: Spec, folder: str) -> None: ...

    async def connect(self, folder: str) -> socket.socket: ...

    async def save(self, folder: str) -> None: ...


def snapshot_directory(data_dir: str) -> str:
    return os.path.join(data_dir, "snapshots")


def choose(host: HostPaths) -> Vmm:
    """Return the VMM that the config asks for, after checking that it is installed and, unless emulating, KVM works."""
    wanted = host.microvm
    if (machine := os.uname().machine) != "x86_64":
        raise AgentGuardError(
            f"the microvm back end runs only on x86-64, and this is {machine}.", "Take --backend gvisor."
        )
    if wanted.emulate and wanted.vmm == "firecracker":
        raise AgentGuardError("Firecracker cannot emulate.", "Remove microvm.emulate or microvm.vmm from the config.")
    for name, command in (("firecracker", "firecracker"), ("qemu", _QEMU)):
        suits = name == "qemu" if wanted.emulate else wanted.vmm in ("auto", name)
        if suits and (path := jailed_process.find(command, host.path)):
            if not wanted.emulate:
                _check_kvm()
            return Vmm(name, path, wanted.emulate)
    if wanted.vmm == "firecracker":
        raise AgentGuardError(
            "microvm.vmm names Firecracker, which is not installed.", "Put firecracker 1.8 or newer on PATH."
        )
    needs = "QEMU, which is not" if wanted.emulate or wanted.vmm == "qemu" else "Firecracker or QEMU, and neither is"
    raise AgentGuardError(
        f"the microvm back end needs {needs} installed.", "sudo apt install qemu-system-x86, or the like."
    )


def _check_kvm() -> None:
    try:
        with open(os.open(KVM, os.O_RDWR), "rb", buffering=0) as device:
            if fcntl.ioctl(device, _GET_API_VERSION) != _API_VERSION:
                raise OSError(errno.ENOTTY, "it is not KVM as we know it")
    except OSError as error:
        fix = (
            'sudo usermod -aG kvm "$USER", log in again, and run `agentguard daemon stop`.'
            if isinstance(error, PermissionError)
            else "Switch virtualization on in the firmware, or nested virtualization if this is a VM."
        )
        raise AgentGuardError(f"a microVM needs {KVM}: {error.strerror}.", f"{fix} {WITHOUT_KVM}") from None


def boot_arguments(spec: Spec, wire: str, *more: str) -> str:
    """Return the kernel command line. A panic ends the VMM, and unknown arguments reach /init as variables."""
    own = ("console=ttyS0", "loglevel=2", "panic=-1", "oops=panic", "pci=off", "i8042.nokbd", "i8042.noaux", "audit=0")
    variables = (*python_bundle.VARIABLES, f"WIRE={wire}", *[f"{snapshot.VARIABLE}=1"] * spec.template)
    return " ".join((*own, "cryptomgr.notests", *more, *variables))


async def connect(folder: str, path: str) -> socket.socket:
    """Connect to the VMM's socket at `path`, waiting until it exists. Never follow a symlink that the VMM made."""
    while True:
        try:
            fd = os.open(os.path.join(folder, os.path.basename(path)), os.O_PATH | os.O_NOFOLLOW)
        except FileNotFoundError:
            pass
        else:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            connected = stat.S_ISSOCK(os.fstat(fd).st_mode) and not connection.connect_ex(f"/proc/self/fd/{fd}")
            os.close(fd)
            if connected:
                return connection
            connection.close()
        await pause()


async def pause() -> None:
    await asyncio.sleep(_POLL_SECONDS)
