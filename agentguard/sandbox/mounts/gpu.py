"""Finds the device nodes and host paths that a jail needs to use this machine's GPUs."""

import contextlib
import glob
import os
import re
import stat
import subprocess
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.protocol.left_out import LeftOut
from agentguard.util import timeouts
from agentguard.util.search_path import SearchPath

# They choose among the GPUs. A task can change them, so they are no boundary.
SELECTION_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("GPU_DEVICE_ORDINAL", "HSA_OVERRIDE_GFX_VERSION", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
)
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIP_PATH")
# Drivers' libraries and their loaders' lists, outside /usr. Not /etc/nvidia, which may hold a licence's token.
TOOLKIT_PATHS = (
    *("/opt/cuda", "/opt/rocm*", "/opt/amdgpu*", "/opt/intel/oneapi", "/run/opengl-driver"),
    *("/etc/OpenCL", "/etc/vulkan", "/etc/glvnd", "/etc/egl"),
)

# Never /dev/dri/card*, by which a process can set a display's mode and read the screen.
_GPU_NODES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*", "/dev/dxg")
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset", "/dev/kfd")
_CAPABILITY_NODES = "/dev/nvidia-caps/nvidia-cap*"
_NVIDIA_INFORMATION = "/proc/driver/nvidia/gpus/*/information"
_NVIDIACTL_MINOR = "255"
_MODPROBE_SECONDS = timeouts.scaled(30)

_SYSFS = (
    # libcuda reads whether its modules are live, and tries to load them if it cannot tell.
    *("/sys/module/nvidia*/initstate", "/sys/module/nvidia*/version", "/sys/module/nvidia*/refcnt"),
    *("/sys/module/amdgpu/initstate", "/sys/module/amdgpu/version", "/sys/module/amdgpu/parameters"),
    "/sys/class/kfd/kfd/topology",  # not all of kfd, which also lists the machine's processes
    *("/sys/devices/system/node", "/sys/devices/system/memory/block_size_bytes"),
    "/sys/devices/system/memory/auto_online_blocks",
)
_PCI_DEVICES = "/sys/bus/pci/drivers/nvidia/*:*"
_DEVICE_MEMORY = ("resource[0-9]*", "rom")  # in a PCI device's directory; only root may read them


class Gpus(NamedTuple):
    """What a jail is given so that it can use the GPUs."""

    nodes: tuple[str, ...]
    read: tuple[str, ...]  # host paths
    hidden: tuple[str, ...]  # within those
    left_out: tuple[LeftOut, ...]


def existing(patterns: Iterable[str]) -> list[str]:
    """Return the paths that match any of the patterns, and lead to something."""
    return [path for pattern in patterns for path in sorted(glob.glob(pattern)) if os.path.exists(path)]


def _nodes(patterns: Iterable[str]) -> list[str]:
    return [path for path in existing(patterns) if stat.S_ISCHR(os.stat(path).st_mode)]


def find(programs: SearchPath) -> Gpus:
    """Find the GPUs that the user may open. Raise AgentGuardError if there is none."""
    missing = _create_nvidia_nodes(programs)
    gpus, control = _nodes(_GPU_NODES), _nodes(_CONTROL_NODES)
    usable = [node for node in (*gpus, *control) if os.access(node, os.R_OK | os.W_OK)]
    left_out = [*missing, *(_no_access(node) for node in (*gpus, *control) if node not in usable)]
    if not set(gpus) & set(usable):
        if left_out:
            first = left_out[0]
            raise AgentGuardError(f"the task cannot have a GPU: {first.what}: {first.why}.", first.fix)
        raise AgentGuardError(
            "the task asks for a GPU, and this machine has none: no /dev/nvidia0, /dev/dri/renderD128 or /dev/dxg.",
            "Install and load the GPU's driver, or leave out --gpu, and gpu = true in your config.",
        )
    # MIG's capabilities are granted by reading. One that only its owner may read reconfigures the GPU.
    usable += (
        node for node in _nodes([_CAPABILITY_NODES]) if os.stat(node).st_mode & 0o044 and os.access(node, os.R_OK)
    )
    render = [node for node in usable if node.startswith("/dev/dri/")]
    read = existing((*_SYSFS, *_sysfs_of_devices(render)))
    devices = {os.path.realpath(path) for path in read if path.startswith("/sys/bus/pci/devices/")}
    hidden = existing(f"{device}/{name}" for device in devices for name in _DEVICE_MEMORY) if os.getuid() == 0 else []
    return Gpus(tuple(usable), tuple(read), tuple(hidden), tuple(left_out))


def _sysfs_of_devices(render_nodes: list[str]) -> Iterator[str]:
    """Yield each GPU's directory in /sys, by every name under which libdrm, NVML and ROCm look for it."""
    pci = existing([_PCI_DEVICES])
    yield from pci
    for node in render_nodes:
        device = os.path.realpath(f"/sys/class/drm/{os.path.basename(node)}/device")
        pci.append(device)
        yield device
        for minor in existing([f"{device}/drm/*/dev"]):
            yield f"/sys/class/drm/{minor.split('/')[-2]}"
            with open(minor) as file:
                yield f"/sys/dev/char/{file.read().strip()}"
    yield from (f"/sys/bus/pci/devices/{os.path.basename(device)}" for device in pci)


def _no_access(node: str) -> LeftOut:
    import grp

    status, fix = os.stat(node), f"have an administrator give you access to {node}"
    if status.st_gid and status.st_mode & stat.S_IWGRP:
        with contextlib.suppress(KeyError):
            group = grp.getgrgid(status.st_gid).gr_name
            fix = f"sudo usermod -aG {group} $USER, then log in again and run agentguard daemon restart"
    return LeftOut(node, "agentguard's daemon may not open it", fix)


def _missing_nvidia_nodes() -> Iterator[tuple[str, list[str]]]:
    """Yield each node that NVIDIA's loaded driver lacks, with the options by which nvidia-modprobe makes it."""
    minors: list[str] = []
    for path in existing([_NVIDIA_INFORMATION]):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            minors += re.findall(r"^Device Minor:\s*(\d+)", file.read(), re.MULTILINE)
    wanted = {f"/dev/nvidia{minor}": ["-c", minor] for minor in minors}
    if minors or os.path.exists("/dev/nvidiactl"):
        wanted |= {"/dev/nvidiactl": ["-c", _NVIDIACTL_MINOR], "/dev/nvidia-uvm": ["-u", "-c", "0"]}
    # In a container that has been given some GPUs, /proc lists the others too.
    has_one = bool(_nodes(_GPU_NODES[:1]))
    for node, options in wanted.items():
        if not os.path.exists(node) and not (has_one and node[-1].isdigit()):
            yield node, options


def _create_nvidia_nodes(programs: SearchPath) -> list[LeftOut]:
    """Run nvidia-modprobe for missing nodes, as libcuda does at its first use. It is setuid, so a jail cannot."""
    if (missing := list(_missing_nvidia_nodes())) and (program := programs.which("nvidia-modprobe")):
        for _, options in missing:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                command = [program, *options]
                subprocess.run(command, env={}, input=b"", capture_output=True, timeout=_MODPROBE_SECONDS)
    return [
        LeftOut(node, "NVIDIA's driver has not made it yet, and CUDA needs it", f"sudo nvidia-modprobe {' '.join(how)}")
        for node, how in missing
        if not os.path.exists(node)
    ]
