"""Looks into an unpacked image, and lays a sandbox's mounts over it.

An image's symbolic links are hostile, and mean paths inside it. So none is ever given to the kernel to follow.
"""

import os
import stat
from collections.abc import Iterable, Iterator

from agentguard.errors import AgentGuardError
from agentguard.sandbox.spec import Mount, MountKind, SandboxSpec

_MAX_LINKS = 40  # the kernel's own limit
_MAX_MOUNTS = 4000
_NEVER_THE_IMAGES = ("/proc", "/dev", "/sys", "/run/agentguard")


def resolve(root: str, path: str) -> tuple[str, int]:
    """Resolve a path as a process would whose root is `root`. Return the real path inside, and its mode or else 0."""
    real, pending, followed = "", path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            if not stat.S_ISLNK(_mode(f"{root}{real}/{part}")):
                real = f"{real}/{part}"
            elif (followed := followed + 1) > _MAX_LINKS:
                return path, 0
            else:
                target = os.readlink(f"{root}{real}/{part}")
                pending += target.split("/")[::-1]
                real = "" if target.startswith("/") else real
    return real or "/", _mode(root + real)


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def is_reserved(path: str) -> bool:
    """Tell whether a path is one that the sandbox has of its own, whatever its image has there."""
    return any(f"{path}/".startswith(f"{own}/") for own in _NEVER_THE_IMAGES)


def has_file(root: str, path: str) -> bool:
    return stat.S_ISREG(resolve(root, path)[1])


def which(root: str, program: str, search_path: str) -> str | None:
    """Find a program of the image's, as execvp(3) would."""
    folders = [""] if "/" in program else [f"{folder}/" for folder in search_path.split(":")]
    for path in (folder + program for folder in folders):
        if path.startswith("/") and stat.S_ISREG(mode := resolve(root, path)[1]) and mode & 0o111:
            return path
    return None


def fitted(root: str, entries: Iterable[Mount]) -> Iterator[Mount]:
    """Move each entry to where the image's links lead its directory, as from /home to /var/home.

    Drop the host's links where the image has something of its own.
    """
    for entry in entries:
        if is_reserved(entry.path):
            yield entry
            continue
        folder, _, name = entry.path.rpartition("/")
        path = f"{resolve(root, folder)[0].rstrip('/')}/{name}"
        if is_reserved(path):
            path = entry.path
        if entry.kind != MountKind.SYMLINK or not _mode(root + path):
            yield entry._replace(path=path)


def below(root: str, entries: Iterable[Mount]) -> list[Mount]:
    """Return the mounts that show the image wherever `entries` put nothing. They go first.

    A mount point cannot be made in a read-only directory, so one that needs a new name is shown entry by entry.
    """
    own = {*_NEVER_THE_IMAGES}
    for entry in entries:
        if not _can_cover(root, entry):
            own.add(entry.path)
    around = {path[:at] for path in own for at, character in enumerate(path) if character == "/"}
    found: list[Mount] = []
    pending = [""]
    while pending:
        folder = pending.pop()
        with os.scandir(root + folder) as children:
            for child in children:
                if (path := f"{folder}/{child.name}") in own:
                    continue
                if path in around:
                    pending += [path] * child.is_dir(follow_symlinks=False)
                elif child.is_symlink():
                    found.append(Mount(MountKind.SYMLINK, path, os.readlink(child)))
                else:
                    found.append(Mount(MountKind.RO_BIND, path, child.path))
                if len(found) > _MAX_MOUNTS:
                    raise AgentGuardError(
                        f"the task needs a path in {folder or '/'}, where its image has too many files to add one.",
                        "Show the path elsewhere, or put it into the image.",
                    )
    return found


def _can_cover(root: str, entry: Mount) -> bool:
    """Tell whether the entry is a file of the host's, and the image has a file there to mount it on."""
    if entry.kind != MountKind.RO_BIND:
        return False
    real, mode = resolve(root, entry.path)
    return real == entry.path and stat.S_ISREG(mode) and os.path.isfile(entry.source)


def expanded(spec: SandboxSpec) -> SandboxSpec:
    """Return the same sandbox with its image as entries, for a back end that mounts the host's directories."""
    if not spec.image:
        return spec
    shown = below(spec.image.root, spec.entries)
    host = spec.host._replace(tools=(*spec.host.tools, *(entry.path for entry in shown)))
    return spec._replace(entries=(*shown, *spec.entries), host=host, image=None)
