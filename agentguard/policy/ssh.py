"""Which repositories a task may fetch from and push to over SSH."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple
from urllib.parse import unquote

from agentguard.policy import globs
from agentguard.policy.hosts import Target, canonical_host

Service = Literal["git-upload-pack", "git-receive-pack"]

# Neither a user nor a host may look like an option, or mean anything to the shell of a ProxyCommand.
_USER = r"(?:(?P<user>\w[\w.+@-]{0,127})@)?"
_HOST = r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>\w[\w.-]*))"
_URL = re.compile(rf"(?:git\+ssh|ssh\+git|ssh)://{_USER}{_HOST}(?::(?P<port>[0-9]{{0,5}}))?(?P<path>/.*)", re.ASCII)
_SCP = re.compile(rf"{_USER}{_HOST}:(?P<path>(?!//|:).+)", re.ASCII)
_DESTINATION = re.compile(rf"{_USER}(?:(?P<v6>[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)|(?P<name>\w[\w.-]*))", re.ASCII)
# What a wildcard may stand for. A server's wrapper may be less careful with a path than git is.
_PLAIN_NAME = re.compile(r"(?!\.git$|.*\.\.)\.?\w[\w.+%@ -]*")
_MAX_PATH = 1024


class SshRepository(NamedTuple):
    """A repository as git names it to ssh. The host may be an alias from the user's ssh config."""

    user: str  # empty, and the port None, if that is left to ssh
    host: str
    port: int | None
    path: str

    def __str__(self) -> str:
        place = f"{self.user}@" * bool(self.user) + (f"[{self.host}]" if ":" in self.host else self.host)
        return f"ssh://{place}:{self.port}/{self.path.removeprefix('/')}" if self.port else f"{place}:{self.path}"

    @property
    def destination(self) -> str:
        """Return the argument that tells ssh where to log in."""
        return f"{self.user}@{self.host}" if self.user else self.host

    @property
    def target(self) -> Target:
        """Return the host and port by which `network.deny` and `network.push` know it."""
        return Target(canonical_host(self.host), self.port or 22)


def _checked(match: re.Match[str] | None, port: str | None, path: str) -> SshRepository:
    if not match:
        raise ValueError("write USER@HOST:PATH or ssh://USER@HOST:PORT/PATH, as in git@git.example.com:team/*")
    canonical_host(host := match["v6"] or match["name"])
    if port and not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError("a port is between 1 and 65535")
    if not path.strip("/") or path.startswith("-") or not path.isprintable() or len(path) > _MAX_PATH:
        raise ValueError("name a repository's path after the host")
    return SshRepository(match["user"] or "", host, int(port) if port else None, path)


def parse_url(url: str) -> SshRepository:
    """Parse an address in one of git's forms for SSH. Raises ValueError."""
    if match := _URL.fullmatch(url):
        path = unquote(match["path"])
        return _checked(match, match["port"], path[1:] if path.startswith("/~") else path)
    match = _SCP.fullmatch(url)
    return _checked(match, None, match["path"] if match else "")


def parse_destination(destination: str, port: str | None, path: str) -> SshRepository:
    """Parse what git gives ssh. Raises ValueError."""
    return _checked(_DESTINATION.fullmatch(destination), port, path)


def check_pattern(text: str) -> None:
    globs.check(parse_url(text).path)


def _bare(path: str) -> str:
    return path.strip("/").removesuffix(".git")


def _covers(pattern: str, path: str) -> bool:
    written, names = pattern.split("/"), path.split("/")
    fixed = next(index for index, name in enumerate(written) if "*" in name)
    return globs.matches(pattern, path) and all(map(_PLAIN_NAME.fullmatch, names[fixed:]))


def find(asked: SshRepository, remotes: Iterable[str], patterns: Iterable[str]) -> SshRepository | None:
    """Return the repository to connect to, if it is one of the remotes or a pattern of `network.ssh` covers it.

    The result is spelled as the user wrote it, so that a task chooses nothing but what a wildcard stands for.
    """
    known = [*((parse_url(url), False) for url in remotes), *((parse_url(url), "*" in url) for url in patterns)]
    for named, has_wildcard in sorted(known, key=lambda one: one[0] != asked):
        if (named.user, named.target) != (asked.user, asked.target):
            continue
        if not has_wildcard and _bare(named.path) == _bare(asked.path):
            return named
        if has_wildcard and _covers(_bare(named.path), _bare(asked.path)):
            return named._replace(path="/" * named.path.startswith("/") + asked.path.strip("/"))
    return None
