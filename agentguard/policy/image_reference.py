"""Parses the references of images, by Docker's grammar and with its defaults."""

import re
from typing import NamedTuple

DOCKER_HUB = "docker.io"
NONE = "none"  # for a flag, which cannot be empty
DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::([0-9]{{1,5}}))?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_LOCAL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MAX_NAME = 255


class Reference(NamedTuple):
    """Where an image is in a registry. It has a tag, or else a digest."""

    registry: str  # HOST[:PORT]
    repository: str
    tag: str = ""
    digest: str = ""

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Parse `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, or raise ValueError. A digest overrules a tag."""
        if "://" in text:
            raise ValueError("write it without a scheme, as in ghcr.io/me/tools:1.2")
        name, at, digest = text.partition("@")
        if at and not DIGEST.fullmatch(digest):
            raise ValueError("a digest is sha256: and 64 hexadecimal digits, in lower case")
        tag = "latest"
        if ":" in name.rpartition("/")[2]:
            name, _, tag = name.rpartition(":")
        if not _TAG.fullmatch(tag):
            raise ValueError("a tag has up to 128 letters, digits, dots, dashes and underscores")
        if len(name) > _MAX_NAME:
            raise ValueError(f"a repository's name has up to {_MAX_NAME} characters")
        registry, slash, repository = name.partition("/")
        if not slash or not (re.search(r"[.:A-Z]", registry) or registry == "localhost"):
            registry, repository = DOCKER_HUB, name
        if not (match := _REGISTRY.fullmatch(registry)) or not 0 < int(match[1] or 1) < 65536:
            raise ValueError("a registry is written HOST or HOST:PORT")
        if not all(map(_COMPONENT.fullmatch, repository.split("/"))):
            raise ValueError("a repository's name has small letters and digits, with . _ - or / between them")
        registry = DOCKER_HUB if registry.lower() == f"index.{DOCKER_HUB}" else registry.lower()
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, "" if digest else tag, digest)

    def __str__(self) -> str:
        """Return the short form that Docker prints, which parses to the same reference."""
        name = f"{self.registry}/{self.repository}"
        ending = f"@{self.digest}" if self.digest else f":{self.tag}"
        for short in (self.repository.removeprefix("library/"), self.repository):
            if self.registry == DOCKER_HUB and Reference.parse(short + ending) == self:
                return short + ending
        return name + ending


def is_local_name(text: str) -> bool:
    """Tell whether `--name` can give an image this name."""
    return bool(_LOCAL_NAME.fullmatch(text))


def check(text: str) -> None:
    """Raise ValueError unless the text can name an image: by a local name, a reference or its digest. "" is none."""
    if text and not is_local_name(text) and not DIGEST.fullmatch(text):
        Reference.parse(text)
