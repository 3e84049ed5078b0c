"""A machine with stand-ins for GPUs, which exists only in the mount namespace of the programs that run on it.

A stand-in node is a pseudo-terminal of the test's: a character device that the tester owns, and that answers an ioctl.
"""

import fcntl
import os
import struct
import termios

from support import hosts
from support.user import write

ROWS = 77  # what each node answers to TIOCGWINSZ
PCI = "0000:01:00.0"
_DEVICE = f"devices/pci0000:00/{PCI}"


class GpuMachine:
    def __init__(self, place):
        self._place, self._fds, self.nodes = place, [], {}
        self.sys, self.changes = place / "sys", []
        (self.sys / "devices/system/cpu").mkdir(parents=True)

    def close(self):
        for fd in self._fds:
            os.close(fd)

    def add(self, *names, mode=0o666):
        for name in names:
            self._fds += (pair := os.openpty())
            fcntl.ioctl(pair[0], termios.TIOCSWINSZ, struct.pack("4H", ROWS, 0, 0, 0))
            os.chmod(path := os.ttyname(pair[1]), mode)
            self.nodes[f"/dev/{name}"] = path

    def add_sysfs(self):
        """One card as the kernel lists it, beside entries that are no business of a GPU's."""
        for path, text in {
            f"{_DEVICE}/vendor": "0x10de",
            f"{_DEVICE}/resource0": "the card's memory",
            f"{_DEVICE}/drm/renderD128/dev": "226:128",
            "module/nvidia/initstate": "live",
            "devices/virtual/kfd/kfd/topology/nodes/1/gpu_id": "4711",
            "devices/virtual/kfd/kfd/proc/1/pasid": "another process",
            "devices/pci0000:00/0000:02:00.0/net/eth0/address": "a network card",
        }.items():
            write(self.sys / path, text + "\n")
        for path, target in {
            f"{_DEVICE}/drm/renderD128/device": _DEVICE,
            "class/drm/renderD128": f"{_DEVICE}/drm/renderD128",
            "dev/char/226:128": f"{_DEVICE}/drm/renderD128",
            "class/kfd/kfd": "devices/virtual/kfd/kfd",
            f"bus/pci/devices/{PCI}": _DEVICE,
            f"bus/pci/drivers/nvidia/{PCI}": _DEVICE,
        }.items():
            (link := self.sys / path).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(self.sys / target, link.parent))

    @property
    def prefix(self):
        """The command under which a program runs on this machine. Its /dev and /sys have nothing of the real one's."""
        nodes = (word for name, path in self.nodes.items() for word in ("--dev-bind", path, name))
        return hosts.with_root(
            "--dev", "/dev", *nodes, "--bind", self.sys, "/sys", *self.changes, without=["/dev", "/sys"]
        )
