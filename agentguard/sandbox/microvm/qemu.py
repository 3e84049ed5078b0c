"""Drives QEMU's `microvm` machine type. The transport is a virtio serial port."""

import re
import socket

from agentguard.sandbox.microvm import vmm
from agentguard.sandbox.microvm.vmm import Spec

KERNEL = "vmlinuz"

_WIRE = f"{vmm.OWN}/wire.sock"


def command(spec: Spec) -> list[str]:
    emulated = spec.vmm.emulated
    options = (
        ("-machine", "microvm,acpi=on,rtc=on,pcie=off,usb=off"),
        ("-accel", "tcg,tb-size=128" if emulated else "kvm"),
        ("-cpu", "max,la57=off" if emulated else "host"),
        ("-smp", str(spec.cpus)),
        ("-m", f"{spec.memory >> 20}M"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ("-display", "none"),
        ("-nic", "none"),
        ("-serial", "stdio"),
        ("-kernel", vmm.KERNEL),
        ("-initrd", vmm.INITRAMFS),
        ("-append", vmm.boot_arguments("serial", "reboot=t", *(_clock() if emulated else ()))),
        ("-global", "virtio-mmio.force-legacy=false"),
        ("-drive", f"id=root,if=none,format=raw,file={vmm.ROOT},readonly=on,file.locking=off"),
        ("-device", "virtio-blk-device,drive=root"),
        ("-drive", f"id=disk,if=none,format=raw,file={vmm.DISK},discard=unmap,werror=report"),
        ("-device", "virtio-blk-device,drive=disk"),
        ("-device", "virtio-balloon-device,free-page-reporting=on"),
        ("-chardev", f"socket,id=wire,path={_WIRE},server=on,wait=off"),
        ("-device", "virtio-serial-device,max_ports=2"),
        ("-device", "virtserialport,chardev=wire,nr=1"),
    )
    return [spec.vmm.path, "-nodefaults", "-no-user-config", "-no-reboot", *(word for pair in options for word in pair)]


def _clock() -> tuple[str, ...]:
    """Return boot arguments that give the TSC's rate, since an emulated guest often hangs while calibrating it."""
    with open("/proc/cpuinfo") as file:
        twice = re.search(r"^bogomips\s*: ([0-9.]+)", file.read(), re.MULTILINE)
    return (f"tsc_early_khz={round(float(twice[1]) * 500)}", "tsc=reliable", "no_timer_check") if twice else ()


async def connect(spec: Spec, folder: str) -> socket.socket:
    """Connect to the transport's socket. The guest sends nothing until then."""
    return await vmm.connect(folder, _WIRE)
