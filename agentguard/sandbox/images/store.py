"""Keeps unpacked images by their digests, and the names that lead to them.

A root never changes once it is there. Its content is hostile: see `agentguard.sandbox.mounts.image_root`.
"""

import contextlib
import datetime
import hashlib
import os
import shlex
from typing import TypeVar

import msgspec

from agentguard.errors import AgentGuardError, NewerFormatError
from agentguard.policy import image_reference
from agentguard.policy.image_reference import Reference
from agentguard.sandbox.microvm.image import Versioned
from agentguard.sandbox.spec import ImageRoot
from agentguard.util import atomic

FORMAT = 1
ROOT = "rootfs"

_RECORD = "image.json"
_T = TypeVar("_T")


class StoredImage(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of an unpacked root."""

    version: int = FORMAT
    digest: str  # that of its manifest for this platform; of a built image, a hash of its files
    name: str  # the first that it had
    env: dict[str, str] = {}
    labels: dict[str, str] = {}
    blobs: tuple[str, ...] = ()  # the digests of its config and layers, as the registry has them
    host_source: str | None = None  # the host's directory that it is a copy of
    size: int = 0  # bytes of its files


class ImageName(msgspec.Struct, frozen=True, kw_only=True):
    """A name of an image."""

    version: int = FORMAT
    name: str  # a local name, or a reference in its short form
    digest: str
    source: str  # the reference, path or image that it was made from
    command: str  # makes it again
    made: datetime.datetime


class ImageStore:
    """The images of one data directory. Its methods block on the disk."""

    def __init__(self, data_dir: str) -> None:
        self.directory = os.path.join(data_dir, "image-store")
        self.blobs = os.path.join(self.directory, "blobs")
        self.staging = os.path.join(self.directory, "staging")
        self._roots, self._names = os.path.join(self.directory, "roots"), os.path.join(self.directory, "names")

    def folder(self, digest: str) -> str:
        return os.path.join(self._roots, digest.replace(":", "-"))

    def blob(self, digest: str) -> str:
        return os.path.join(self.blobs, digest.replace(":", "-"))

    def root(self, digest: str) -> ImageRoot:
        """Return how a SandboxSpec names the image."""
        return ImageRoot(digest, os.path.join(self.folder(digest), ROOT))

    def get(self, digest: str) -> StoredImage | None:
        return _read(os.path.join(self.folder(digest), _RECORD), StoredImage)

    def lookup(self, text: str) -> ImageName | None:
        """Find a name: a local one, or else the reference that the text is."""
        spellings = [text]
        with contextlib.suppress(ValueError):
            spellings.append(str(Reference.parse(text)))
        return next(filter(None, (_read(self._name_file(one), ImageName) for one in spellings)), None)

    def find(self, text: str) -> StoredImage | None:
        """Find an image by a local name, a reference or its digest."""
        if image_reference.DIGEST.fullmatch(text):
            return self.get(text)
        return self.get(named.digest) if (named := self.lookup(text)) else None

    def load(self, text: str) -> StoredImage:
        """Do as `find`, but raise AgentGuardError with the command that brings a missing image."""
        if found := self.find(text):
            return found
        if named := self.lookup(text):
            raise AgentGuardError(f"files of the image {text} are missing.", named.command)
        fix = "See `agentguard image ls`."
        with contextlib.suppress(ValueError):
            if Reference.parse(text) and not image_reference.DIGEST.fullmatch(text):
                fix = pull_command(text)
        raise AgentGuardError(f"there is no image {text} on this machine.", fix)

    def add(self, staged: str, image: StoredImage) -> None:
        """Move in a directory whose `rootfs` is complete. It stays where it is if the store has that image."""
        if self.get(image.digest):
            return
        atomic.replace(os.path.join(staged, _RECORD), msgspec.json.encode(image), durable=True)
        os.makedirs(self._roots, 0o700, exist_ok=True)
        if os.path.lexists(folder := self.folder(image.digest)):  # it has lost its record
            os.rename(folder, f"{staged}.damaged")
        os.rename(staged, folder)

    def name(self, name: str, digest: str, *, source: str, command: str) -> None:
        """Have a name lead to an image from now on."""
        _read(self._name_file(name), ImageName)  # one of a later release is left alone
        now = datetime.datetime.now(datetime.UTC)
        record = ImageName(name=name, digest=digest, source=source, command=command, made=now)
        os.makedirs(self._names, 0o700, exist_ok=True)
        atomic.replace(self._name_file(name), msgspec.json.encode(record), durable=True)

    def remove_name(self, name: str) -> None:
        os.unlink(self._name_file(name))

    def names(self) -> list[ImageName]:
        found = (_read(os.path.join(self._names, file), ImageName) for file in _listed(self._names))
        return sorted(filter(None, found), key=lambda one: one.name)

    def digests(self) -> list[str]:
        return [folder.replace("-", ":", 1) for folder in _listed(self._roots)]

    def _name_file(self, name: str) -> str:
        return os.path.join(self._names, f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json")


def pull_command(reference: str, name: str | None = None) -> str:
    return shlex.join(["agentguard", "image", "pull", reference, *(["--name", name] if name else [])])


def _listed(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith(".")) if os.path.isdir(folder) else []


def _read(path: str, kind: type[_T]) -> _T | None:
    """Read a record, or return None if it is missing or invalid. Raise AgentGuardError if its format is newer."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        if (version := msgspec.json.decode(content, type=Versioned).version) > FORMAT:
            raise NewerFormatError(path, version, FORMAT)
        return msgspec.json.decode(content, type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
