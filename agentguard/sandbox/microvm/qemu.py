"""Drives QEMU's `microvm` machine type. The transport is a virtio serial port.

A snapshot is a migration stream. It passes through a socket both ways, so QEMU never has the file.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
from typing import Any

from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.microvm import vmm
from agentguard.sandbox.microvm.vmm import Spec

KERNEL = "vmlinuz"
SNAPSHOT_FILES = (_STATE := "state",)

_WIRE = f"{vmm.OWN}/wire.sock"
_API = f"{vmm.OWN}/api.sock"  # QMP for a template, and the incoming migration for a VM from a snapshot
_READ_BYTES = 1024 * 1024
_EMULATED_CPU = "max,la57=off,erms=off,fsrm=off"  # five-level paging and bytewise copies are slow to emulate


def command(spec: Spec) -> list[str]:
    own = ["-qmp", f"unix:{_API},server=on,wait=off"] if spec.template else []
    return [*configuration(spec), *(["-incoming", f"unix:{_API}"] if spec.restored_from else own)]


def configuration(spec: Spec) -> list[str]:
    emulated = spec.vmm.emulated
    # The guest's defences against speculation do nothing under emulation, and are slow there.
    for_emulation = ("mitigations=off", *_clock()) if emulated else ()
    options = (
        ("-machine", "microvm,acpi=on,rtc=on,pcie=off,usb=off"),
        ("-accel", "tcg,tb-size=128" if emulated else "kvm"),
        ("-cpu", _EMULATED_CPU if emulated else "host"),
        ("-smp", str(spec.cpus)),
        ("-m", f"{spec.memory >> 20}M"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ("-display", "none"),
        ("-nic", "none"),
        ("-serial", "stdio"),
        ("-kernel", vmm.KERNEL),
        ("-initrd", vmm.INITRAMFS),
        ("-append", vmm.boot_arguments(spec, "serial", "reboot=t", *for_emulation)),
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


def mounts(spec: Spec) -> dict[str, str]:
    return {}


async def start(spec: Spec, folder: str) -> None:
    """Send the VM its snapshot, if it has one. It runs once it has all of it."""
    if spec.restored_from:
        await asyncio.to_thread(_send, os.path.join(spec.restored_from, _STATE), await vmm.connect(folder, _API))


def _send(path: str, connection: socket.socket) -> None:
    """Send a file and close the socket. If QEMU ends first, its output says why."""
    with connection, open(path, "rb") as file, contextlib.suppress(ConnectionError):
        connection.setblocking(True)
        connection.sendfile(file)


def _receive(path: str, connection: socket.socket) -> None:
    with connection, open(path, "xb") as file:
        while data := connection.recv(_READ_BYTES):
            file.write(data)
            if file.tell() > vmm.MAX_SNAPSHOT_BYTES:
                raise ChannelClosedError(vmm.TOO_LARGE)


async def save(folder: str) -> None:
    """Migrate a template into its SNAPSHOT_FILES in `folder`."""
    ours, theirs = socket.socketpair()
    with ours, theirs, await vmm.connect(folder, _API) as api:
        await _execute(api, "qmp_capabilities")
        await _execute(api, "getfd", theirs.fileno(), fdname="snapshot")
        theirs.close()
        await _execute(api, "migrate", uri="fd:snapshot")
        await asyncio.to_thread(_receive, os.path.join(folder, _STATE), ours.dup())
        if (outcome := await _execute(api, "query-migrate")).get("status") != "completed":
            raise ChannelClosedError(f"QEMU did not save the VM: {outcome}")


async def _execute(api: socket.socket, name: str, *fds: int, **arguments: object) -> dict[str, Any]:
    """Run a QMP command, and return its result. The greeting and events are passed over."""
    socket.send_fds(api, [json.dumps({"execute": name, "arguments": arguments}).encode()], fds)
    received = b""
    while len(received) < _READ_BYTES and (data := await asyncio.get_running_loop().sock_recv(api, _READ_BYTES)):
        received += data
        for line in received.split(b"\n")[:-1]:
            if line.startswith(b'{"error"'):
                raise ChannelClosedError(f"QEMU refused {name}: {line[:500].decode(errors='replace')}")
            if line.startswith(b'{"return": {'):
                with contextlib.suppress(ValueError):
                    return dict(json.loads(line)["return"])
    raise ChannelClosedError(f"QEMU did not answer {name}")


async def connect(folder: str) -> socket.socket:
    """Connect to the transport's socket. The guest sends nothing until then."""
    return await vmm.connect(folder, _WIRE)
