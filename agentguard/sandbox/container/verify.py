"""Compares a container with what was asked for, since an engine's config can add to it or overrule a flag.

The engine's account is checked before the container starts, and its process 1's before any task's code runs. Neither
has all: `inspect` omits Podman's default mounts, and a process cannot see that its output is logged.
"""

import os
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from agentguard import paths
from agentguard.sandbox.container import arguments
from agentguard.sandbox.container.arguments import ContainerSpec
from agentguard.sandbox.spec import MountKind
from agentguard.sandbox.transport import host_end

_HARMLESS_VARIABLES = ("PATH", "TERM", "HOSTNAME", "container")
_KERNEL_MOUNTS = ("/proc", "/sys", "/dev/pts", "/dev/mqueue", "/dev/shm")
_ENGINE_FILES = (
    *(f"/etc/{name}" for name in ("passwd", "group", "hosts", "hostname", "resolv.conf", "localtime")),
    *("/run/.containerenv", arguments.COVERED),
)
_DEVICES = frozenset(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx"))

_Text = Annotated[str, msgspec.Meta(max_length=4096)]


class ProcessReport(host_end.Message, tag="report"):
    """What a container's process 1 has found of its surroundings."""

    pid: int
    ids: tuple[int, int]
    groups: list[int]
    capabilities: int  # all its sets together
    no_new_privs: bool
    interfaces: list[_Text]  # those that are up
    devices: list[_Text]
    mounts: list[tuple[_Text, bool]]  # each mount point, and whether it is writable
    gvisor: bool  # then the devices are gVisor's own, and none of the host's
    nonce: _Text | None  # the content of the file by which we tell that the engine sees this machine's files


def by_engine(found: dict[str, Any], spec: ContainerSpec) -> Iterator[str]:
    """Yield each way in which the output of `inspect` departs from `spec`."""
    host, config = found["HostConfig"], found["Config"]
    security = host.get("SecurityOpt") or ()
    checks = {
        "a network": host["NetworkMode"] != "none" or host.get("PortBindings"),
        "privileges": host["Privileged"] or host.get("CapAdd"),
        "no no-new-privileges": not any(one in ("no-new-privileges", "no-new-privileges:true") for one in security),
        "a writable root": not host["ReadonlyRootfs"],
        "a log of its output": host["LogConfig"]["Type"] != "none",
        "a terminal": config.get("Tty"),
        "a health check": ((config.get("Healthcheck") or {}).get("Test") or ["NONE"])[0] != "NONE",
        "a restart policy": (host.get("RestartPolicy") or {}).get("Name") not in (None, "", "no"),
        "no removal at its end": not host["AutoRemove"],
        "devices": host.get("Devices") or host.get("DeviceRequests"),
        "no limit on memory": spec.memory and not 0 < host["Memory"] <= spec.memory,
        "no limit on processors": spec.cpus and not 0 < host["CpuQuota"] <= arguments.cpu_quota(spec.cpus),
        "no limit on processes": spec.pids and not 0 < (host["PidsLimit"] or 0) <= spec.pids,
    }
    yield from (problem for problem, is_so in checks.items() if is_so)
    for kind in ("PidMode", "IpcMode", "UTSMode"):
        if host.get(kind) not in (None, "", "private", "shareable"):
            yield f"a shared namespace ({kind} is {host[kind]})"
    runtime = found.get("OCIRuntime") or host.get("Runtime") or ""
    if spec.runtime and os.path.basename(runtime) != spec.runtime:
        yield f"the runtime {runtime}, and not {spec.runtime}"
    for variable in config.get("Env") or ():
        name, _, value = variable.partition("=")
        if value and variable not in arguments.VARIABLES and name not in _HARMLESS_VARIABLES:
            yield f"the variable {name}"
    asked = {arguments.COVERED, *(one.path for one in spec.mounts)}
    yield from (f"a mount at {one['Destination']}" for one in found["Mounts"] or () if one["Destination"] not in asked)


def by_process(report: ProcessReport, spec: ContainerSpec) -> Iterator[str]:
    """Yield each way in which what process 1 has found departs from `spec`."""
    checks = {
        "another process 1": report.pid != 1,
        "another user": report.ids != arguments.user(),
        "further groups": set(report.groups) - {arguments.user()[1]},
        "capabilities": report.capabilities,
        "no no-new-privileges": not report.no_new_privs,
    }
    yield from (problem for problem, is_so in checks.items() if is_so)
    yield from (f"the network interface {name}" for name in report.interfaces if name != "lo")
    yield from (f"the device {path}" for path in report.devices if path not in _DEVICES and not report.gvisor)
    binds = [one.path for one in spec.mounts if one.kind == MountKind.RO_BIND]
    asked = {one.path for one in spec.mounts}
    writable = asked - {*binds, *spec.read_only}
    mounts = dict(report.mounts)  # the last at each place is the one that is seen
    for path, is_writable in mounts.items():
        if path in writable or path in _DEVICES or path == "/dev" or _is_below(path, _KERNEL_MOUNTS):
            continue
        if path not in asked and path != "/" and path not in _ENGINE_FILES and not _is_below(path, binds):
            yield f"a mount at {path}"
        elif is_writable:
            yield f"{path} writable"
    yield from (f"no mount at {path}" for path in sorted(asked - mounts.keys()))


def _is_below(path: str, folders: list[str] | tuple[str, ...]) -> bool:
    return any(paths.is_within(path, folder) for folder in folders)
