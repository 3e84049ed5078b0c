"""Plans the mounts of host directories that a task may change for itself alone: caches and environments."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from agentguard import paths
from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.sandbox.spec import Mount, MountKind

_OF_HOST = (MountKind.RO_BIND, MountKind.SYMLINK)


class Overlay(NamedTuple):
    """A directory that is writable inside, and whose changes stay with the task."""

    path: str  # inside; it may start with `~`
    source: str = ""  # the host's directory, which it starts as. With none, it starts empty.
    hidden: tuple[str, ...] = ()  # relative to `source`


class Surroundings(NamedTuple):
    """What the rest of a sandbox's file system has."""

    entries: tuple[Mount, ...]
    home: str  # inside
    withheld: Collection[str]  # host paths that no mount may show, the repository among them
    named: Collection[str]  # host paths that the user has asked for
    is_shared: Callable[[str], bool]  # whether a directory holds much else
    show: Callable[[str, str], Iterable[Mount]]  # the read-only mounts for a host path at a path inside


def mounts(wanted: Iterable[Overlay], around: Surroundings) -> Iterator[Mount]:
    """Yield the mounts, which go over all others: if one cannot be made, what it would cover stays in sight."""
    kinds = {entry.path: entry.kind for entry in around.entries}
    volumes = [path for path, kind in kinds.items() if kind == MountKind.VOLUME]
    placed = {_inside(one.path, around.home, kinds): one for one in sorted(wanted, key=lambda one: bool(one.source))}
    for path, overlay in sorted(placed.items()):
        if not os.path.isabs(path) or around.is_shared(path) or any(paths.is_within(one, path) for one in volumes):
            continue
        enclosing = next((kinds[place] for place in (path, *ancestors(path)) if place in kinds), None)
        if overlay.source:
            yield from _copy_on_write(path, overlay, around)
        elif enclosing is None or (enclosing == MountKind.RO_BIND and _may_cover(path, kinds, around.named)):
            name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
            yield Mount(MountKind.VOLUME, path, f"empty-{name}")
            yield from (one for one in around.entries if one.kind in _OF_HOST and one.path.startswith(f"{path}/"))


def _may_cover(path: str, kinds: dict[str, MountKind], named: Collection[str]) -> bool:
    return os.path.isdir(path) and path not in kinds and not any(paths.is_within(path, one) for one in named)


def _inside(path: str, home: str, kinds: dict[str, MountKind]) -> str:
    """Return a path as the sandbox will resolve it: a link that it has of the host's leads where it does there."""
    path = os.path.normpath(home + path[1:] if path.startswith("~/") else path)
    of_host = any(kinds.get(place) in _OF_HOST for place in (path, *ancestors(path)))
    return os.path.realpath(path) if of_host else path


def _copy_on_write(path: str, overlay: Overlay, around: Surroundings) -> Iterator[Mount]:
    source = os.path.realpath(overlay.source)
    if around.is_shared(source) or any(paths.is_within(source, one) for one in around.withheld):
        return
    if any(paths.is_within(source, one) for one in around.named):  # the user has asked for all of it, read-only
        yield from around.show(path, source) if path != source else ()
        return
    below = f"{source}/"
    yield Mount(MountKind.OVERLAY, path, source)
    withheld = (one.removeprefix(below) for one in around.withheld if one.startswith(below))
    yield from (Mount(MountKind.WHITEOUT, f"{path}/{name}", name) for name in sorted({*overlay.hidden, *withheld}))
    for one in sorted(one for one in around.named if one.startswith(below)):
        yield from around.show(f"{path}/{one.removeprefix(below)}", one)
