"""Prepares a distribution's kernel for a VMM: decompresses it, and collects the few modules that a guest needs."""

import glob
import lzma
import os
import re
import subprocess
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.sandbox.microvm import docker_modules
from agentguard.sandbox.microvm.image import digest, mark
from agentguard.sandbox.transport import jailed_process

_NEEDED = ("virtio_mmio", "virtio_blk", "virtio_console", "vmw_vsock_virtio_transport", "squashfs", "ext4")
_WANTED = ("crc32c_generic", "unix", "ipv6", "virtio_balloon")  # most kernels have them built in
_GET_ONE = (
    "Unpack a kernel's package and name its directory. On Debian or Ubuntu: apt-get download linux-image-VERSION "
    "(on Ubuntu linux-modules-VERSION too), dpkg -x each into DIR, and pass --kernel DIR."
)
_UNPACKERS = {b"\x02\x21\x4c\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd"}


class Kernel(NamedTuple):
    """A kernel's file, release and modules on the host."""

    path: str
    release: str
    modules: str  # their directory; empty if there is none

    def compression(self) -> list[str]:
        """Return mksquashfs's options for the fastest compression that this kernel is known to read."""
        config = ""
        for path in (f"{os.path.dirname(self.path)}/config-{self.release}", f"{self.modules or '/none'}/config"):
            if os.access(path, os.R_OK):
                config += _read(path).decode(errors="replace")
        if "CONFIG_SQUASHFS_LZ4=y" in config:
            return ["-comp", "lz4"]
        return ["-comp", "zstd" if "CONFIG_SQUASHFS_ZSTD=y" in config else "gzip", "-Xcompression-level", "1"]


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def find(named: str | None) -> Kernel:
    """Find the kernel at `named`, a kernel file or an unpacked package of one, or else the host's kernel."""
    if named and not os.path.exists(named):
        raise AgentGuardError(f"there is no {named}.", _GET_ONE)
    top = glob.escape(named or "")
    found = [named] if named and os.path.isfile(named) else []
    for pattern in () if found else ("/boot/vmlinu[xz]-*", "/lib/modules/*/vmlinuz", "/usr/lib/modules/*/vmlinuz"):
        found += glob.glob(top + pattern)
    if not (readable := [path for path in found if os.access(path, os.R_OK)]):
        why = f"only root may read {found[0]}" if found else f"there is none in {named or '/boot'}"
        raise AgentGuardError(f"an image needs a kernel, and {why}.", _GET_ONE)
    path = max(readable, key=lambda path: (os.uname().release in path, os.path.getmtime(path)))
    release = _release(path)
    folder = os.path.dirname(path)
    tops = (folder, os.path.dirname(folder), "")
    places = (folder, *(f"{top}{usr}/lib/modules/{release}" for top in tops for usr in ("", "/usr")))
    return Kernel(path, release, next((one for one in places if os.path.isfile(f"{one}/modules.builtin")), ""))


def _release(path: str) -> str:
    image = _read(path)
    if image[0x202:0x206] == b"HdrS":
        match = re.match(rb"([!-~]+) ", image[0x200 + int.from_bytes(image[0x20E:0x210], "little") :][:200])
    else:
        match = re.search(rb"Linux version ([0-9][!-~]+) ", image) if image.startswith(b"\x7fELF") else None
    if not match:
        raise AgentGuardError(f"{path} is not a Linux kernel for x86-64.", _GET_ONE)
    return match[1].decode()


def _unpacked(data: bytes, about: str, path: Iterable[str]) -> bytes:
    """Decompress an ELF file. Ignore what follows the compressed stream, where a kernel has its size."""
    try:
        if data.startswith(b"\xfd7zXZ"):
            data = lzma.LZMADecompressor().decompress(data)
        elif data.startswith(b"\x1f\x8b"):
            data = zlib.decompressobj(31).decompress(data)
    except (lzma.LZMAError, zlib.error):
        data = b""
    if name := _UNPACKERS.get(data[:4]):
        if not (unpacker := jailed_process.find(name, path)):
            raise AgentGuardError(f"{about} is packed with {name}, which is not installed.", f"sudo apt install {name}")
        data = subprocess.run([unpacker, "-dc"], input=data, env={}, capture_output=True).stdout
    if not data.startswith(b"\x7fELF"):
        raise AgentGuardError(f"cannot unpack {about}.", _GET_ONE)
    return data


def files(kernel: Kernel, path: Iterable[str]) -> dict[str, bytes]:
    """Return `vmlinuz` for QEMU, `vmlinux` for Firecracker, and the modules, numbered in load order."""
    packed = image = _read(kernel.path)
    if not image.startswith(b"\x7fELF"):
        # The boot protocol's setup_sects, payload_offset and payload_length.
        start = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
        image = _unpacked(image[start : start + int.from_bytes(image[0x24C:0x250], "little") - 4], kernel.path, path)
    modules = _modules(kernel, path) if kernel.modules else {docker_modules.LACKING: b""}
    return {"vmlinuz": packed, "vmlinux": image, **modules}


def folder_name(kernel: Kernel) -> str:
    for_docker = (*docker_modules.NEEDED, *docker_modules.WANTED)
    return f"kernel-{digest((kernel, mark(kernel.path), mark(kernel.modules), for_docker))}"


def install(kernel: Kernel, folder: str, path: Iterable[str]) -> str:
    """Write a kernel's files into a directory in `folder`, unless they are there. Return that directory's name."""
    if not os.path.isdir(place := os.path.join(folder, name := folder_name(kernel))):
        for part, content in files(kernel, path).items():
            os.makedirs(os.path.dirname(draft := f"{place}.new/{part}"), exist_ok=True)
            with open(draft, "wb") as file:
                file.write(content)
        for directory in ("modules", docker_modules.DIRECTORY):
            os.makedirs(f"{place}.new/{directory}", exist_ok=True)
        os.rename(f"{place}.new", place)
    return name


def _name(path: str) -> str:
    return os.path.basename(path).partition(".ko")[0].replace("-", "_")


def _modules(kernel: Kernel, path: Iterable[str]) -> dict[str, bytes]:
    """Return the files of every VM's modules, and of those that Docker needs besides.

    They are numbered by each one's `depends`, since an unpacked package has no modules.dep.
    """
    built_in = set(map(_name, _read(f"{kernel.modules}/modules.builtin").decode().split()))
    there = {_name(one): one for one in glob.glob(f"{glob.escape(kernel.modules)}/kernel/**/*.ko*", recursive=True)}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name in built_in:
            return
        if name not in there:
            raise AgentGuardError(f"the kernel {kernel.release} lacks the module {name}.", _GET_ONE)
        content = _unpacked(_read(there[name]), there[name], path)
        needs = re.search(rb"\0depends=([\w,-]*)\0", content)
        for other in filter(None, needs[1].decode().split(",") if needs else ()):
            add(_name(other))
        ordered[name] = content

    for name in (*(name for name in _WANTED if name in there), *_NEEDED):
        add(name)
    count = len(ordered)
    for name in (name for name in (*docker_modules.NEEDED, *docker_modules.WANTED) if name in there):
        add(name)
    lacking = (name for name in docker_modules.NEEDED if name not in there and name not in built_in)
    return {docker_modules.LACKING: " ".join(lacking).encode()} | {
        f"{'modules' if number < count else docker_modules.DIRECTORY}/{number:02}-{name}": content
        for number, (name, content) in enumerate(ordered.items())
    }
