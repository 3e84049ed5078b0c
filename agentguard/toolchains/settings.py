"""Collects one tool's index settings, replacing each credential with a placeholder."""

import base64
import hashlib
import json
import math
import netrc
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote, unquote, urlsplit

import msgspec

from agentguard.credentials.injection import HEADERS
from agentguard.credentials.secrets import Secret
from agentguard.credentials.sources import Source
from agentguard.policy.hosts import Target, canonical_host
from agentguard.protocol.left_out import LeftOut
from agentguard.toolchains.host_env import HostEnv, UnusableSettingError

Kind = Literal["python", "npm", "cargo", "conda", "go", "maven", "ruby"]

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError)  # from a setting of the wrong form

_PORTS = {"http": 80, "https": 443}
_PRINTABLE = re.compile(r"[!-~]+")
_HOLDS_CREDENTIAL = re.compile(r"://[^/\s]*@|token|_auth|password|BUNDLE_\S+__", re.IGNORECASE)
_HOST_IN_PATH = re.compile(r"@[\w-]+\.[\w.-]+(:[0-9]+)?(/|$)")


@dataclass(frozen=True)
class PackageIndex:
    """A package index's address."""

    kind: Kind
    target: Target
    tls: bool
    path: str  # ends in a slash
    authorization: str | None = field(default=None, compare=False)  # the header, with a placeholder


def locate(kind: Kind, url: str, authorization: str | None = None) -> PackageIndex:
    """Parse an index's URL. Raises ValueError, whose text may quote the URL."""
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not _PRINTABLE.fullmatch(url) or "\\" in parts.netloc:
        raise ValueError("not a web address")
    target = Target(canonical_host(parts.hostname or ""), parts.port or _PORTS[parts.scheme])
    return PackageIndex(kind, target, parts.scheme == "https", parts.path.rstrip("/") + "/", authorization)


def basic(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode()).decode()


def is_true(text: str) -> bool:
    """Parse a boolean as pip and uv do."""
    return text.lower() in ("1", "y", "yes", "t", "true", "on")


def parse_toml(path: str, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise UnusableSettingError(f"{path} is not valid TOML") from None


def parse_yaml(path: str, text: str) -> dict[str, Any]:
    try:
        return dict(msgspec.yaml.decode(text) or {})
    except (msgspec.DecodeError, RecursionError):
        raise UnusableSettingError(f"{path} is not valid YAML") from None


def toml_table(header: str, values: Mapping[str, object]) -> str:
    """Format a TOML table by way of JSON, since a TOML writer would add 30 ms to a start.

    Strings, booleans and flat lists are the same in both.
    """
    lines = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
    return f"{header}\n{lines}" if lines else ""


class _Configured(Source):
    """A value from a tool's settings, whose files stay hidden even where `filesystem.read` covers them."""

    lasts = math.inf

    def __init__(self, value: str, files: tuple[str, ...]) -> None:
        self._value, self.files = value, files

    def read(self) -> str:
        return self._value


class IndexSettings:
    """One tool's indexes, secrets and CA files, and its config files for the sandbox."""

    # In place of an index that is left out, so that the tool fails and does not turn to its default one.
    unreachable = "https://left-out.invalid/"

    def __init__(
        self, tool: str, kind: Kind, outside: HostEnv, placeholders: Mapping[str, str], *, is_used: bool = False
    ) -> None:
        self.tool = tool
        self.is_used = is_used  # by the repository
        self.kind = kind
        self.outside = outside
        self.uses_default = True
        self.indexes: list[PackageIndex] = []
        self.files: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.left_out: list[LeftOut] = []
        self.netrc: dict[str, str] = {}  # lines, by host
        self.secrets: dict[str, tuple[Secret, Target]] = {}
        self.ca_files: list[str] = []
        self.notices: list[str] = []
        self._placeholders = placeholders
        self._netrc_files: set[str] = set()

    def notice(self, text: str) -> None:
        self.notices.append(f"{self.tool}: {text}")

    def leave_out(self, what: str, why: str, fix: str) -> None:
        self.left_out.append(LeftOut(f"{self.tool}'s {what}", why, fix))

    def add_secret(self, index: PackageIndex, role: str, value: str) -> str | None:
        """Register a credential as a secret, and return its placeholder, or None if it cannot be used."""
        if not index.tls:
            self.notice(f"the credential for {index.target} is left out, because that index has no TLS.")
            return None
        if not value.isprintable():
            self.notice(f"the credential for {index.target} is left out, because it has a control character.")
            return None
        # The name is the same at a resume, so the placeholders in the task's HOME stay good.
        digest = hashlib.sha256(f"{index.target}{index.path} {role}".encode()).hexdigest()
        name = f"{self.tool}_INDEX_{digest[:10]}".upper()
        if name not in self.secrets:
            files = [path for path, text in self.outside.texts.copy().items() if _HOLDS_CREDENTIAL.search(text)]
            source = _Configured(value, (*files, *self._netrc_files))
            self.secrets[name] = Secret(name, value, source, self._placeholders.get(name)), index.target
        return self.secrets[name][0].placeholder

    def login(self, index: PackageIndex, user: str, password: str) -> tuple[str, str] | None:
        """Return a user and password for the sandbox. With no real password, the user's name is the secret."""
        if password not in ("", "x-oauth-basic"):
            placeholder = self.add_secret(index, f"password of {user}", password)
            return (user, placeholder) if placeholder else None
        placeholder = self.add_secret(index, "user", user) if user else None
        return (placeholder, password) if placeholder else None

    def header(self, index: PackageIndex, name: str, value: str) -> str | None:
        """Return the value for the sandbox of a header that carries a credential, or None if it cannot be used."""
        if name.lower().encode() not in HEADERS:
            why = "the proxy adds a credential only to the usual headers"
            self.leave_out(f"header {name}", why, "give the index a user and a password instead")
            return None
        scheme, _, rest = value.rpartition(" ")
        if scheme.lower() == "basic":
            login = self.login(index, *base64.b64decode(rest).decode().partition(":")[::2])
            return login and f"Basic {basic(*login)}"
        placeholder = self.add_secret(index, name, rest)
        return placeholder and f"{scheme} {placeholder}".lstrip()

    def authorize(self, url: str, login: tuple[str, str]) -> None:
        """Have the proxy read an index's pages with this login."""
        self.indexes.append(locate(self.kind, url, f"Basic {basic(*login)}"))

    def add(self, url: str, *, user: str = "", password: str = "", authorization: str | None = None) -> str | None:
        """Register an index, and return its URL for the sandbox, or None if it cannot be used from there."""
        if "://" not in url or url.startswith("file:"):
            if url.startswith("file:") and self.is_used:
                self.leave_out(
                    "index in a directory", "only http and https indexes are brought", "serve it on localhost"
                )
            return None
        try:
            index, parts = locate(self.kind, url), urlsplit(url)
        except ValueError:
            self.notice("an index is left out, because its URL is not a valid http or https one.")
            return None
        # Either may be a credential, or the rest of a password with an unescaped character.
        if parts.query or parts.fragment or _HOST_IN_PATH.search(parts.path):
            self.notice("an index is left out, because its URL has a query or an unescaped password.")
            return None
        login = self.login(index, user or unquote(parts.username or ""), password or unquote(parts.password or ""))
        prefix = f"{quote(login[0], safe='')}:{quote(login[1], safe='')}@" if login else ""
        if not login and self.kind in ("python", "conda", "go"):
            login = self._from_netrc(index)
        self.indexes.append(locate(self.kind, url, f"Basic {basic(*login)}" if login else authorization))
        return f"{parts.scheme}://{prefix}{parts.netloc.rpartition('@')[2]}{parts.path}"

    def _from_netrc(self, index: PackageIndex) -> tuple[str, str] | None:
        path = self.outside.path("NETRC") or f"{self.outside.home}/.netrc"
        if not os.path.isfile(path) or not self.outside.is_outside_repo(path):
            return None
        try:
            entry = netrc.netrc(path).hosts.get(index.target.host)
        except (OSError, ValueError, netrc.NetrcParseError):
            self.notice(f"{path} cannot be read as a netrc file, so its passwords are left out.")
            return None
        if not entry or not _PRINTABLE.fullmatch(entry[0] or "-"):
            return None
        self._netrc_files.add(path)
        if login := self.login(index, entry[0], entry[2] or ""):
            user, password = (word or '""' for word in login)
            self.netrc[index.target.host] = f"machine {index.target.host} login {user} password {password}\n"
        return login
