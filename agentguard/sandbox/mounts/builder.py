"""Builds a sandbox's mounts, and from them its SandboxSpec."""

import contextlib
import fnmatch
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.protocol import git_ssh
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.mounts import etc, foreign_programs, image_root, overlays, services, tool_roots
from agentguard.sandbox.mounts.overlays import Overlay
from agentguard.sandbox.mounts.path_resolver import LISTS, PathResolver, ancestors
from agentguard.sandbox.spec import (
    ContainerOptions,
    HostPaths,
    ImageRoot,
    MicrovmOptions,
    Mount,
    MountKind,
    ResourceLimits,
    SandboxSpec,
    Watch,
)

OWN = "/run/agentguard"
HISTORY = f"{OWN}/history"
SCRATCH = "/tmp"

_MADE_INSIDE = ("/etc", "/tmp", "/var/tmp", OWN)
_KERNEL = ("/proc", "/dev")


@dataclass(frozen=True)
class MountRequest:
    """What one sandbox needs of the host."""

    env: Mapping[str, str]  # the caller's
    worktree: str
    storage: str
    history: str | None = None
    programs: tuple[str, ...] = ()  # besides those on PATH
    read: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()  # hidden even inside a path that is mounted
    home_paths: tuple[str, ...] = ()  # what is put into HOME, besides the known agents' state; may be patterns
    # The daemon's own files, by where they are found inside: below OWN, or over a file that is shown.
    covers: Mapping[str, str] = field(default_factory=dict)
    copied: Mapping[str, str] = field(default_factory=dict)  # host paths, by where the guest finds them
    overlays: tuple[Overlay, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # contents, by path; one that is shown stays as it is
    devices: tuple[str, ...] = ()  # the host's device nodes
    network: bool = False
    backend: str = "jail"
    microvm: MicrovmOptions = field(default_factory=MicrovmOptions)
    container: ContainerOptions = field(default_factory=ContainerOptions)
    limits: ResourceLimits = field(default_factory=ResourceLimits)
    watch: Watch = Watch.NOTHING
    image: ImageRoot | None = None  # in place of the host's system and tools
    host_programs: tuple[Mount, ...] = ()  # those that come along into an image


@dataclass(frozen=True)
class MountResult:
    """The SandboxSpec, the path of HOME inside it, and notices for the user."""

    spec: SandboxSpec
    home: str
    notices: tuple[str, ...]
    left_out: tuple[LeftOut, ...] = ()


def build_mounts(wanted: MountRequest) -> MountResult:
    """Build the spec that mounts the system, the user's tools and the requested paths, without known secrets."""
    env, worktree = wanted.env, wanted.worktree
    if any(paths.is_within(path, worktree) for path in (*_MADE_INSIDE, "/usr")):
        raise AgentGuardError(
            f"the repository is {worktree}, which a sandbox needs for itself.",
            "Clone it elsewhere, and run agentguard in the clone.",
        )
    usable, foreign = foreign_programs.without_foreign(env.get("PATH", "").split(":"))
    search = _outside(usable, worktree)
    found = tool_roots.find(env, search, _outside(wanted.programs, worktree))
    notices = [f"{path} is on PATH but holds more than tools, so it is not shown." for path in found.skipped]
    of_host, host_links = found.shown, found.links
    if wanted.image:
        of_host, host_links = {path for path in found.shown if paths.is_within(path, "/sys")}, {}
        notices, foreign = [], []
    named = PathResolver()
    for path in wanted.read:
        notices += _name(named, paths.expand(path, env), worktree)

    home = paths.home(env)
    real_home = named.resolve(home, named.links) or home
    # HOME keeps its path, so that the tools below it work, unless something else needs that place.
    taken = (worktree, *named.shown, *_KERNEL)
    is_taken = any(paths.is_within(real_home, path) for path in taken) or real_home in ("/", "/run", *_MADE_INSIDE)
    if is_taken or _overlaps_state(worktree, real_home, wanted.home_paths):
        home = inside_home = f"{OWN}/home"
    else:
        inside_home = real_home

    hidden = {real for path in wanted.hidden if (real := named.resolve(path))}
    secrets = [f"{real_home}/{name}" for name in LISTS["home_secrets"]] + LISTS["system_secrets"]
    environments = (os.path.realpath(one.source) for one in wanted.overlays if one.source == one.path)
    secrets += _tool_secrets({*found.shown, *environments} - found.system)
    secrets += _tool_secrets(one.source for one in wanted.host_programs if one.kind == MountKind.RO_BIND)
    secrets += (f"{source}/{name}" for source in wanted.copied.values() for name in LISTS["environment_secrets"])
    masked = hidden | ({os.path.realpath(path) for path in secrets if os.path.lexists(path)} - named.shown)
    around = {folder for path in masked for folder in ancestors(path)}

    out_of_place = masked | {worktree}
    # As prefixes, since there are hundreds of paths to try.
    never, below_masked = (tuple(f"{path.rstrip('/')}/" for path in one) for one in ((worktree, *hidden), masked))
    in_worktree = never[0]
    entries = [
        Mount(MountKind.VOLUME, SCRATCH, "tmp"),
        Mount(MountKind.TMPFS, "/var/tmp"),
        Mount(MountKind.TMPFS, "/dev/shm"),
        *(Mount(MountKind.DEVICE, node, os.path.realpath(node)) for node in wanted.devices),
        Mount(MountKind.VOLUME, inside_home, "home"),
        Mount(MountKind.VOLUME, worktree, "worktree"),
        *(Mount(MountKind.FILE, path, text) for path, text in etc.files(home, wanted.image).items()),
        *([Mount(MountKind.FILE, f"{OWN}/{git_ssh.FILE_NAME}", git_ssh.SCRIPT)] if wanted.network else []),
        *(services.mounts({*named.shown, *named.links}) if wanted.network else ()),
        *([Mount(MountKind.RO_BIND, HISTORY, wanted.history)] if wanted.history else []),
        *(
            entry
            for path in of_host | named.shown
            if not f"{path}/".startswith(never) and (path in named.shown or not path.startswith(below_masked))
            for entry in _without(out_of_place, around, path, path)
        ),
        *(
            entry
            for path, source in wanted.copied.items()
            for entry in _without(masked, around, path, os.path.realpath(source))
        ),
        *(
            Mount(MountKind.SYMLINK, path, target)
            for path, target in {"/etc/mtab": "/proc/self/mounts", **host_links, **named.links}.items()
            if not f"{path}/".startswith(in_worktree)
        ),
    ]
    for one in wanted.host_programs:
        if one.kind != MountKind.RO_BIND:
            entries.append(one)
        elif not one.source.startswith((*never, *below_masked)):
            entries += _without(out_of_place, around, one.path, one.source)
    if wanted.files:
        taken_paths = {entry.path for entry in entries if entry.kind != MountKind.TMPFS}
        free = (path for path in wanted.files if taken_paths.isdisjoint((path, *ancestors(path))))
        entries += (Mount(MountKind.FILE, path, wanted.files[path]) for path in free)
    if wanted.image:
        entries = list(image_root.fitted(wanted.image.root, entries))
    needed = tuple(entries[number] for number in _needed(tuple(entry[:2] for entry in entries)))
    show = functools.partial(_without, out_of_place, around)
    rest = overlays.Surroundings(needed, inside_home, out_of_place, named.shown, found.is_shared, show)
    copies = overlays.mounts(wanted.overlays, rest)
    copies = image_root.fitted(wanted.image.root, copies) if wanted.image else copies
    mounts = (*needed, *copies, *_covers(needed, wanted.covers, wanted.image))
    spec = SandboxSpec(mounts, wanted.storage, wanted.network, backend=wanted.backend)
    spec = spec._replace(limits=wanted.limits, watch=wanted.watch, image=wanted.image)
    if CAPABILITIES[wanted.backend].own_kernel or CAPABILITIES[wanted.backend].has_engine:
        own = (*named.shown, *named.links, OWN, "/etc/mtab")
        for_tools = (
            entry.path
            for entry in needed
            if entry.kind in (MountKind.RO_BIND, MountKind.SYMLINK)
            and not wanted.image
            and not any(paths.is_within(entry.path, place) for place in own)
        )
        host = HostPaths(search, tuple(for_tools), tuple(sorted(out_of_place)), wanted.microvm, wanted.container)
        spec = spec._replace(host=host)
    return MountResult(spec, home, tuple(notices), tuple(foreign))


def _overlaps_state(worktree: str, home: str, more: Iterable[str]) -> bool:
    """Tell whether an agent would keep its settings, logins or conversations in the worktree, as in `~/.claude`."""
    if not paths.is_within(worktree, home):
        return False
    names = os.path.relpath(worktree, home).split("/")
    # Either may lie inside the other, so only the names that both have are compared.
    return any(all(map(fnmatch.fnmatchcase, names, path.split("/"))) for path in (*LISTS["agent_state"], *more))


def _outside(candidates: Iterable[str], worktree: str) -> tuple[str, ...]:
    """Return the absolute paths that are outside the repository, whose content must not decide what is mounted."""
    absolute = (os.path.normpath(path) for path in candidates if os.path.isabs(path))
    return tuple(dict.fromkeys(p for p in absolute if not paths.is_within(os.path.realpath(p), worktree)))


def _name(named: PathResolver, path: str, worktree: str) -> list[str]:
    if not (real := named.resolve(path)):
        return [f"filesystem.read names {path}, which does not exist."]
    if any(paths.is_within(own, real) for own in _MADE_INSIDE) or any(paths.is_within(real, k) for k in _KERNEL):
        raise AgentGuardError(
            f"filesystem.read names {path}, but a sandbox has its own.",
            "Name the files or directories that the task needs, outside /proc and /dev.",
        )
    if paths.is_within(real, worktree):
        return [f"filesystem.read names {path}, which is in the repository: the task has its own worktree."]
    named.show(path)
    return []


def _tool_secrets(roots: Iterable[str]) -> Iterator[str]:
    for root in roots:
        try:
            present = set(os.listdir(root))
        except OSError:
            continue
        for name in LISTS["tool_secrets"]:
            # A program may be called `credentials`; a credential is not executable.
            path = f"{root}/{name}"
            if name.partition("/")[0] in present and (os.path.isdir(path) or not os.access(path, os.X_OK)):
                yield path


def _without(masked: set[str], around: set[str], path: str, source: str) -> Iterator[Mount]:
    """Yield mounts for `source` at `path`, without what is masked. `around` has the directories that hold such paths.

    Those are mounted entry by entry. A mask mounted over a secret would be detached as soon as the host replaced the
    file, which is how tokens are renewed.
    """
    if source in masked:
        return
    if source not in around:
        yield Mount(MountKind.RO_BIND, path, source)
        return
    with contextlib.suppress(PermissionError, FileNotFoundError):
        for child in list(os.scandir(source)):
            if child.is_symlink():
                yield Mount(MountKind.SYMLINK, f"{path}/{child.name}", os.readlink(child))
            elif child.is_dir() or child.is_file():
                yield from _without(masked, around, f"{path}/{child.name}", child.path)


@functools.lru_cache(maxsize=8)  # this is half the time that building a spec takes
def _needed(places: tuple[tuple[MountKind, str], ...]) -> list[int]:
    """Return the entries' indexes, parents first, without those that an enclosing bind mount already provides.

    Where two entries have the same path, the earlier one wins.
    """
    kept: dict[str, tuple[MountKind, int]] = {}
    for number, (kind, path) in sorted(enumerate(places), key=lambda one: one[1][1].split("/")):
        around = next((kept[folder][0] for folder in ancestors(path) if folder in kept), None)
        if around != MountKind.RO_BIND or kind not in (MountKind.RO_BIND, MountKind.SYMLINK):
            kept.setdefault(path, (kind, number))
    return [number for _, number in kept.values()]


def _covers(entries: tuple[Mount, ...], covers: Mapping[str, str], image: ImageRoot | None) -> tuple[Mount, ...]:
    kinds = {entry.path: entry.kind for entry in entries}

    def fits(path: str) -> bool:
        around = next((kinds[place] for place in (path, *ancestors(path)) if place in kinds), None)
        return around == MountKind.RO_BIND or (around is None and (bool(image) or paths.is_within(path, OWN)))

    return tuple(Mount(MountKind.RO_BIND, path, source) for path, source in covers.items() if fits(path))
