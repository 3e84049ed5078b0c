"""Brings the user-space half of NVIDIA's driver into an image, since it must be of the kernel module's version.

AMD's and Intel's drivers have a stable interface, so an image has its own libraries for those.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.mounts.builder import OWN
from agentguard.sandbox.mounts.gpu import existing
from agentguard.sandbox.spec import Mount, MountKind
from agentguard.util import timeouts
from agentguard.util.search_path import SearchPath

LIBRARIES, PROGRAMS = f"{OWN}/gpu/lib", f"{OWN}/gpu/bin"

_WSL = "/usr/lib/wsl"  # its libraries load the rest of the driver from this very path
_CACHE_LINE = re.compile(r"^\s+(\S+) \(.*\) => (/.+)$", re.MULTILINE)
_DRIVER_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-(?!container|gtk)[\w-]+|\w+_nvidia)\.so(\.[\d.]+)?"
)
_TOOLS = ("nvidia-smi", "nvidia-debugdump")
_LOADER_LISTS = (
    *("/etc/OpenCL/vendors/nvidia*.icd", "/etc/vulkan/icd.d/nvidia*.json"),
    *("/usr/share/vulkan/icd.d/nvidia*.json", "/usr/share/glvnd/egl_vendor.d/*nvidia*.json"),
)
_LDCONFIG_SECONDS = timeouts.scaled(30)


class DriverFiles(NamedTuple):
    """The driver's files for an image, and the directories to search first for them, by variable."""

    mounts: tuple[Mount, ...] = ()
    search: tuple[tuple[str, str], ...] = ()
    left_out: tuple[LeftOut, ...] = ()


def find(nodes: tuple[str, ...], programs: SearchPath) -> DriverFiles:
    """Find the files that go with these device nodes."""
    if "/dev/dxg" in nodes and os.path.isdir(_WSL):
        search = ("PATH", f"{_WSL}/lib"), ("LD_LIBRARY_PATH", f"{_WSL}/lib")
        return DriverFiles((Mount(MountKind.RO_BIND, _WSL, os.path.realpath(_WSL)),), search)
    if "/dev/nvidiactl" not in nodes:
        return DriverFiles()
    libraries = dict(reversed(list(_cached_libraries(programs))))  # the loader takes the first of a name
    if "libcuda.so.1" not in libraries:
        why = "the host's `ldconfig -p` lists no libcuda.so.1 to bring into the image"
        return DriverFiles(left_out=(LeftOut("NVIDIA's libraries", why, "install them, or use --image none"),))
    libraries.setdefault("libcuda.so", libraries["libcuda.so.1"])  # Triton links against this name
    files = {f"{LIBRARIES}/{name}": path for name, path in libraries.items()}
    files |= {f"{PROGRAMS}/{name}": path for name in _TOOLS if (path := programs.which(name))}
    files |= {path: path for path in existing(_LOADER_LISTS)}
    mounts = tuple(Mount(MountKind.RO_BIND, path, os.path.realpath(source)) for path, source in files.items())
    return DriverFiles(mounts, (("PATH", PROGRAMS), ("LD_LIBRARY_PATH", LIBRARIES)))


def _cached_libraries(programs: SearchPath) -> Iterator[tuple[str, str]]:
    """Yield the name and path of each of the driver's libraries in the loader's cache that is for this processor."""
    if not (ldconfig := programs.which("ldconfig", "/sbin:/usr/sbin")):
        return
    try:
        done = subprocess.run([ldconfig, "-p"], env={}, input=b"", capture_output=True, timeout=_LDCONFIG_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return
    native = _elf_kind(sys.executable)
    for name, path in _CACHE_LINE.findall(os.fsdecode(done.stdout)):
        if _DRIVER_LIBRARY.fullmatch(name) and _elf_kind(path) == native:
            yield name, path


def _elf_kind(path: str) -> bytes | None:
    """Return a file's ELF magic, class, byte order and machine."""
    try:
        with open(path, "rb") as file:
            header = file.read(20)
    except OSError:
        return None
    return header[:6] + header[18:]
