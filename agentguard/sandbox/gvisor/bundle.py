"""Builds an OCI bundle from a SandboxSpec.

Its root is a tree that the jail around runsc mounts, so that the host's kernel enforces what is read-only, and runsc
never makes a mount point where an earlier sandbox could have written.
"""

import json
import os
from typing import Any

from agentguard import paths
from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.sandbox.spec import HOSTNAME, Mount, MountKind, SandboxSpec
from agentguard.sandbox.transport import python_bundle

PLACE = "/bundle"
_ROOT = f"{PLACE}/rootfs"
# The supervisor's, within gVisor. The guest gives them up.
_CAPABILITIES = ["CAP_SYS_ADMIN", "CAP_NET_ADMIN", "CAP_NET_BIND_SERVICE", "CAP_SETUID", "CAP_SETGID", "CAP_SETFCAP"]


def entries(spec: SandboxSpec, runtime_directory: str) -> tuple[Mount, ...]:
    """Return the mounts that make up the bundle in runsc's jail."""
    inner = [entry for entry in spec.entries if not paths.is_within(entry.path, "/sys")]  # gVisor has its own
    inner.append(Mount(MountKind.RO_BIND, python_bundle.PLACE, runtime_directory))
    return (
        Mount(MountKind.FILE, f"{PLACE}/config.json", json.dumps(_config(inner, set(spec.host.tools)))),
        *(entry._replace(path=_ROOT + entry.path) for entry in inner),
    )


def _config(inner: list[Mount], tools: set[str]) -> dict[str, Any]:
    return {
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {"path": _ROOT},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": python_bundle.COMMAND,
            "env": python_bundle.VARIABLES,
            "cwd": "/",
            "noNewPrivileges": True,
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
        },
        "mounts": [
            {"destination": path, "type": "bind", "source": _ROOT + path, "options": ["rbind"]}
            for path in _changing(inner, tools)
        ],
        "linux": {"namespaces": [{"type": name} for name in ("pid", "network", "ipc", "uts", "mount")]},
    }


def _changing(inner: list[Mount], tools: set[str]) -> list[str]:
    """Return the paths that need their own mount because they can change: gVisor caches its root as immutable."""
    found: list[str] = []
    for entry in inner:
        shown = entry.kind == MountKind.RO_BIND and entry.path not in tools and entry.path != python_bundle.PLACE
        is_writable = entry.kind in (MountKind.VOLUME, MountKind.TMPFS, MountKind.OVERLAY)
        changes = is_writable or (shown and os.path.isdir(entry.source))
        if changes and not set(found).intersection(ancestors(entry.path)):
            found.append(entry.path)
    return found
