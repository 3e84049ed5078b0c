"""An image as it is stored: a directory with a manifest, which names its files by the hash of what they came from."""

import contextlib
import datetime
import hashlib
import json
import os
import shlex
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


class _Versioned(msgspec.Struct):
    version: int


class Image(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT
    recipe: Recipe
    built: datetime.datetime
    release: str  # the kernel's
    kernel: str  # a directory
    root: str  # a file
    holds: tuple[str, ...] = ()  # host paths, each at its own place
    lacks: tuple[str, ...] = ()  # within those
    marks: dict[str, str] = {}  # of the host paths whose change makes it stale

    def has(self, path: str) -> bool:
        around = {path, *ancestors(path), "/"}
        return not around.isdisjoint(self.holds) and around.isdisjoint(self.lacks)

    def changed(self) -> str | None:
        """One of its sources that is not as it was."""
        return next((path for path, was in self.marks.items() if mark(path) != was), None)

    def refuse_if_it_has(self, withheld: Iterable[str]) -> None:
        """Nothing in a guest is trusted, so it is not enough that its supervisor would leave them out."""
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
    """Cheap, and so shallow: a file's size and time, or those of the files in a directory."""

    def of(status: os.stat_result) -> tuple[int, int]:
        return (0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)

    seen = []
    with contextlib.suppress(OSError):
        seen.append(("", of(os.stat(path))))
        seen += sorted((child.name, of(child.stat(follow_symlinks=False))) for child in os.scandir(path))
    return digest(seen)


def marks_of(roots: Iterable[str], search: Iterable[str]) -> dict[str, str]:
    lasting = (path for path in roots if not paths.is_within(path, "/var/cache"))
    return {path: mark(path) for path in (*_PACKAGE_LISTS, *search, *lasting) if os.path.exists(path)}


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def directory(data_dir: str, name: str = "") -> str:
    return os.path.join(data_dir, "images", name)


def read(folder: str) -> Image | None:
    """None if there is no manifest that can be read. One of a later release is refused."""
    try:
        with open(os.path.join(folder, MANIFEST), "rb") as file:
            fields = json.load(file)
        if msgspec.convert(fields, _Versioned).version > FORMAT:
            raise AgentGuardError(
                f"{folder} was made by a later release of agentguard.", "Upgrade, or use another image."
            )
        return msgspec.convert(fields, Image)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def write(folder: str, image: Image) -> None:
    atomic.replace(os.path.join(folder, MANIFEST), json.dumps(msgspec.to_builtins(image)).encode())


def load(data_dir: str, name: str) -> Image:
    folder = directory(data_dir, name)
    if not (image := read(folder)):
        raise AgentGuardError(f"there is no microVM image named {name}.", Recipe(name=name).command())
    if not all(os.path.exists(os.path.join(folder, part)) for part in (image.kernel, image.root)):
        raise AgentGuardError(f"files of the image {name} are missing.", image.recipe.command())
    return image
