"""Stores images. Each is a directory with a manifest, which names its files by the hash of their sources."""

import contextlib
import datetime
import hashlib
import json
import os
import shlex
import shutil
import stat
from collections.abc import Iterable

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.util import atomic

FORMAT = 1
MANIFEST = "manifest.json"

_PACKAGE_LISTS = ("/var/lib/dpkg/status", "/var/lib/pacman/local", "/lib/apk/db/installed", "/var/lib/rpm/rpmdb.sqlite")


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `image build`."""

    name: str
    source: str | None = None  # without one, the host's tools
    kernel: str | None = None
    without: tuple[str, ...] = ()

    def command(self, *more_without: str) -> str:
        flags = [("--name", self.name != "default" and self.name), ("--from", self.source), ("--kernel", self.kernel)]
        flags += [("--without", path) for path in (*self.without, *more_without)]
        words = (word for flag, value in flags if value for word in (flag, str(value)))
        return shlex.join(["agentguard", "image", "build", *words])


class Versioned(msgspec.Struct):
    version: int


class Image(msgspec.Struct, frozen=True, kw_only=True):
    """An image's manifest."""

    version: int = FORMAT
    recipe: Recipe
    built: datetime.datetime
    release: str  # the kernel's
    kernel: str  # a directory
    root: str  # a file
    holds: tuple[str, ...] = ()  # the host paths that it contains, each at the same path
    lacks: tuple[str, ...] = ()  # the paths within those that were left out
    compression: tuple[str, ...] = ("-comp", "gzip")  # mksquashfs's options for one that the kernel reads
    marks: dict[str, str] = {}  # fingerprints of the host paths whose change makes it stale

    def has(self, path: str) -> bool:
        """Tell whether the image contains this host path."""
        around = {path, *ancestors(path), "/"}
        return not around.isdisjoint(self.holds) and around.isdisjoint(self.lacks)

    def changed(self) -> str | None:
        """Return a source path that has changed since the build, or None."""
        return next((path for path, was in self.marks.items() if mark(path) != was), None)

    def refuse_if_it_has(self, withheld: Iterable[str]) -> None:
        """Raise AgentGuardError if the image contains a `withheld` path.

        Nothing in a VM is trusted, so it is not enough that its supervisor would not mount the path.
        """
        source = self.recipe.source
        taken = (os.path.realpath(source),) if source and os.path.isdir(source) else self.holds
        packed = msgspec.structs.replace(self, holds=taken)
        around = {folder for path in self.holds for folder in ancestors(path)}
        if found := [path for path in withheld if packed.has(path) or path in around]:
            raise AgentGuardError(
                f"the image {self.recipe.name} holds {found[0]}, which this task must not see.",
                self.recipe.command(*found),
            )


def mark(path: str) -> str:
    """Return a cheap, shallow fingerprint: of a file's size and mtime,
    or those of the files directly in a directory.
    """

    def of(status: os.stat_result) -> tuple[int, int]:
        return (0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)

    seen = []
    with contextlib.suppress(OSError):
        seen.append(("", of(os.stat(path))))
        seen += sorted((child.name, of(child.stat(follow_symlinks=False))) for child in os.scandir(path))
    return digest(seen)


def marks_of(roots: Iterable[str], search: Iterable[str]) -> dict[str, str]:
    """Return the fingerprints of the package databases, the `search` directories and the `roots`."""
    lasting = (path for path in roots if not paths.is_within(path, "/var/cache"))
    return {path: mark(path) for path in (*_PACKAGE_LISTS, *search, *lasting) if os.path.exists(path)}


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def directory(data_dir: str, name: str = "") -> str:
    return os.path.join(data_dir, "images", name)


def read(folder: str) -> Image | None:
    """Read a manifest, or return None if it is missing or invalid. Raise AgentGuardError if its format is newer."""
    try:
        with open(os.path.join(folder, MANIFEST), "rb") as file:
            fields = json.load(file)
        if msgspec.convert(fields, Versioned).version > FORMAT:
            raise AgentGuardError(
                f"{folder} was made by a later release of agentguard.", "Upgrade, or use another image."
            )
        return msgspec.convert(fields, Image)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def write(folder: str, image: Image) -> None:
    atomic.replace(os.path.join(folder, MANIFEST), json.dumps(msgspec.to_builtins(image)).encode())


def load(data_dir: str, name: str) -> Image:
    """Return the named image, or raise AgentGuardError if it or one of its files is missing."""
    folder = directory(data_dir, name)
    if not (image := read(folder)):
        raise AgentGuardError(f"there is no microVM image named {name}.", Recipe(name=name).command())
    if not all(os.path.exists(os.path.join(folder, part)) for part in (image.kernel, image.root)):
        raise AgentGuardError(f"files of the image {name} are missing.", image.recipe.command())
    return image


def tidy(folder: str, kept: Image | None) -> None:
    """Delete the files that `kept` does not use. A running VM is unaffected, since it has its files open."""
    names: Iterable[str] = set(os.listdir(folder)) - ({MANIFEST, kept.kernel, kept.root} if kept else set())
    for path in (os.path.join(folder, name) for name in names):
        shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
    if not kept:
        with contextlib.suppress(OSError):
            os.rmdir(folder)
