"""Drives Firecracker through its API. The transport is a vsock connection, which is a Unix socket on the host."""

import asyncio
import contextlib
import json
import socket
from typing import Any

import h11

from agentguard.guest.supervisor.microvm_init import VSOCK_PORT
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.microvm import vmm
from agentguard.sandbox.microvm.vmm import Spec

KERNEL = "vmlinux"
SNAPSHOT_FILES = _STATE, _MEMORY = "state", "memory"

_API, _VSOCK = f"{vmm.OWN}/api.sock", f"{vmm.OWN}/wire.sock"
_MAX_CPUS = 32
_MAX_ANSWER = 16 * 1024


def command(spec: Spec) -> list[str]:
    return [spec.vmm.path, "--api-sock", _API, "--level", "Warning"]


def configuration(spec: Spec) -> dict[str, dict[str, Any]]:
    """Return the PUT requests that configure and start the VM. It has no network interface, so no metadata service."""
    cpus = min(spec.cpus, _MAX_CPUS)
    drives = {"root": (vmm.ROOT, True), "disk": (vmm.DISK, False)}
    machine = {"vcpu_count": cpus if cpus == 1 else cpus + cpus % 2, "mem_size_mib": spec.memory >> 20}
    return {
        "/machine-config": machine | ({"track_dirty_pages": True} if spec.template else {}),
        "/boot-source": {
            "kernel_image_path": vmm.KERNEL,
            "initrd_path": vmm.INITRAMFS,
            "boot_args": vmm.boot_arguments(spec, "vsock", "reboot=k"),
        },
        **{
            f"/drives/{name}": {
                "drive_id": name,
                "path_on_host": path,
                "is_root_device": False,
                "is_read_only": read_only,
                "cache_type": "Writeback",
            }
            for name, (path, read_only) in drives.items()
        },
        "/vsock": {"guest_cid": 3, "uds_path": _VSOCK},
        "/actions": {"action_type": "InstanceStart"},
    }


def mounts(spec: Spec) -> dict[str, str]:
    """Return the snapshot's files by their paths in the jail. Firecracker maps the memory privately."""
    names = SNAPSHOT_FILES if spec.restored_from else ()
    return {f"{vmm.SNAPSHOT}/{name}": f"{spec.restored_from}/{name}" for name in names}


async def start(spec: Spec, folder: str) -> None:
    """Configure and boot the VM, or load its snapshot."""
    memory = {"backend_type": "File", "backend_path": f"{vmm.SNAPSHOT}/{_MEMORY}"}
    load = {"snapshot_path": f"{vmm.SNAPSHOT}/{_STATE}", "mem_backend": memory, "resume_vm": True}
    for path, body in ({"/snapshot/load": load} if spec.restored_from else configuration(spec)).items():
        await _call(folder, "PUT", path, body)


async def save(folder: str) -> None:
    """Pause a template, and write its SNAPSHOT_FILES to `folder`.

    A booted VM's first diff is a whole snapshot, with holes for the pages never written. A full one has no holes.
    """
    files = {"snapshot_path": f"{vmm.OWN}/{_STATE}", "mem_file_path": f"{vmm.OWN}/{_MEMORY}"}
    await _call(folder, "PATCH", "/vm", {"state": "Paused"})
    await _call(folder, "PUT", "/snapshot/create", {"snapshot_type": "Diff", **files})


async def connect(folder: str) -> socket.socket:
    """Return the transport's socket once the guest listens."""
    while True:
        with contextlib.ExitStack() as closing:
            connection = closing.enter_context(await vmm.connect(folder, _VSOCK))
            if await _reaches_guest(connection):
                closing.pop_all()
                return connection
        await vmm.pause()


async def _call(folder: str, method: str, path: str, body: dict[str, Any]) -> None:
    with await vmm.connect(folder, _API) as api:
        try:
            await _request(api, method, path, body)
        except (h11.ProtocolError, OSError) as error:
            raise ChannelClosedError(f"Firecracker did not answer {path}: {error}") from None


async def _request(api: socket.socket, method: str, path: str, body: dict[str, Any]) -> None:
    loop, http, data = asyncio.get_running_loop(), h11.Connection(h11.CLIENT), json.dumps(body).encode()
    headers = [("Host", "localhost"), ("Content-Type", "application/json"), ("Content-Length", str(len(data)))]
    events = (h11.Request(method=method, target=path, headers=headers), h11.Data(data), h11.EndOfMessage())
    await loop.sock_sendall(api, b"".join(http.send(event) or b"" for event in events))
    status, output = 0, b""
    while not isinstance(event := http.next_event(), h11.EndOfMessage) and len(output) < _MAX_ANSWER:
        if event is h11.NEED_DATA:
            http.receive_data(await loop.sock_recv(api, _MAX_ANSWER))
        elif isinstance(event, h11.Response):
            status = event.status_code
        elif isinstance(event, h11.Data):
            output += event.data
    if status != 204:
        raise ChannelClosedError(f"Firecracker refused {path}: {output[:500].decode(errors='replace')}")


async def _reaches_guest(connection: socket.socket) -> bool:
    """Try the vsock handshake, which fails until the guest listens. Read bytewise, since the guest's data follows."""
    loop, line = asyncio.get_running_loop(), b""
    with contextlib.suppress(ConnectionError):
        await loop.sock_sendall(connection, b"CONNECT %d\n" % VSOCK_PORT)
        while len(line) < 32 and not line.endswith(b"\n") and (byte := await loop.sock_recv(connection, 1)):
            line += byte
    return line.startswith(b"OK ") and line.endswith(b"\n")
