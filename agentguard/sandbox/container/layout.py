"""Turns a SandboxSpec's mounts into what an engine can make, since nothing in the container may mount.

Volumes, memory and the host's tools are the engine's mounts. All else that is shown is a copy in one read-only volume
at OWN, and a symbolic link to it stands at its path: in the image's top layer, or in the volume that holds the path.
"""

from dataclasses import dataclass, field

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.sandbox.mounts.builder import OWN
from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.sandbox.spec import Mount, MountKind, SandboxSpec

COPIES = "copies"
VOLUMES = ("tmp", "var-tmp", "home", "worktree", COPIES)

# An engine reads or replaces these before any volume is mounted, so they are files of the image.
_READ_BY_ENGINES = frozenset(f"/etc/{name}" for name in ("passwd", "group", "hosts", "hostname", "resolv.conf"))


@dataclass
class Layout:
    """Where each entry of a spec goes."""

    mounts: list[Mount] = field(default_factory=list)  # the engine's: VOLUME, TMPFS and RO_BIND
    layer: list[Mount] = field(default_factory=list)  # FILE and SYMLINK, for the image
    # By the name in the volume of copies: RO_BIND, FILE, SYMLINK, or any other kind for an empty mount point.
    copies: dict[str, Mount] = field(default_factory=dict)
    in_volumes: list[tuple[str, str, Mount]] = field(default_factory=list)  # volume, path in it, and a link or a mount


def of(spec: SandboxSpec) -> Layout:
    """Lay a spec out. Raise AgentGuardError if a container cannot hold one of its entries."""
    layout, tools = Layout(), set(spec.host.tools)
    placed: dict[str, Mount] = {}  # the engine's mounts and the copied paths
    copied: set[str] = set()
    for listed in spec.entries:
        if paths.is_within(listed.path, "/sys"):
            continue  # the container has its own
        # A volume, so that the loader can make links and mount points in it.
        entry = Mount(MountKind.VOLUME, listed.path, "var-tmp") if listed.path == "/var/tmp" else listed
        outer = next((placed[path] for path in (entry.path, *ancestors(entry.path)) if path in placed), None)
        in_copy = bool(outer and outer.path in copied)
        in_bind = bool(outer and outer.kind == MountKind.RO_BIND and not in_copy)
        is_bound = entry.kind == MountKind.RO_BIND and (in_bind or entry.path in tools)
        if is_bound or entry.kind in (MountKind.VOLUME, MountKind.TMPFS):
            if in_copy:
                raise _cannot_hold(entry, outer)
            layout.mounts = [*(one for one in layout.mounts if one.path != entry.path), entry]
            placed[entry.path] = entry
            if not in_bind and not (outer and outer.kind == MountKind.TMPFS):
                _make_room(layout, entry, outer)
        elif in_bind or entry.kind not in (MountKind.RO_BIND, MountKind.FILE, MountKind.SYMLINK):
            raise _cannot_hold(entry, outer)
        else:
            _add_copy(layout, entry, outer, in_copy=in_copy)
            if entry.kind == MountKind.RO_BIND:
                placed[entry.path] = entry
                copied.add(entry.path)
    return layout


def _copy_name(path: str) -> str:
    return path.removeprefix(f"{OWN}/") if paths.is_within(path, OWN) else f"copies{path}"


def _make_room(layout: Layout, entry: Mount, outer: Mount | None) -> None:
    """Have the loader make a mount point, which the engine would make as root, and through the task's links."""
    if outer:
        layout.in_volumes.append((outer.source, entry.path.removeprefix(f"{outer.path}/"), entry))
    elif paths.is_within(entry.path, OWN):
        layout.copies[_copy_name(entry.path)] = entry


def _add_copy(layout: Layout, entry: Mount, outer: Mount | None, *, in_copy: bool) -> None:
    if entry.kind == MountKind.FILE and entry.path in _READ_BY_ENGINES:
        layout.layer.append(entry)
        return
    name = _copy_name(entry.path)
    is_in_place = in_copy or (not outer and paths.is_within(entry.path, OWN))
    if is_in_place or entry.kind != MountKind.SYMLINK:
        layout.copies[name] = entry
    if is_in_place:
        return
    link = entry if entry.kind == MountKind.SYMLINK else Mount(MountKind.SYMLINK, entry.path, f"{OWN}/{name}")
    if not outer:
        layout.layer.append(link)
    elif outer.kind == MountKind.VOLUME:
        layout.in_volumes.append((outer.source, entry.path.removeprefix(f"{outer.path}/"), link))
    else:
        raise _cannot_hold(entry, outer)


def _cannot_hold(entry: Mount, outer: Mount | None) -> AgentGuardError:
    where = f" inside {outer.path}" if outer else ""
    return AgentGuardError(f"a container cannot have {entry.path}{where}.", "Move it, or use another back end.")
